"""What the sizes in a message say: that a request had overflowed, or that a need was more than the supply."""

import re
from collections.abc import Iterator

ABSURD = 64 * 2**40  # bytes, which no machine has

_NUMBER = r"(?<![\w.-])(-?\d+(?:,\d{3})*(?:\.\d+)?(?:e\+?\d\d?)?)(?!\d|[.,]\d|x)"
_UNIT = r"(?:([kmgtpe])(?:ilo|ega|iga|era)?(?:i?b|i?bytes?|i|(words?|w))?|bytes?|b)\b"
_SIZE = re.compile(rf"{_NUMBER}(?: ?({_UNIT})|\b)", re.I)
_NEED = r"alloc|request|requir|need|reserv|tried|trying|asked|wanted|estimated|demand|(?<!_)\bsize\b|mmap"
_SUPPLY = r"avail|free|\bonly\b|\bhave\b|\bhas\b|limit|\bmax|total|capacity|left\b|remain|provided|allowed|\bgiven\b"
_ROLE = re.compile(rf"(?P<need>{_NEED})|{_SUPPLY}", re.I)
# As in `12 GB of memory are required`.
_ROLE_BEHIND = re.compile(rf"\)? (?:(?!but |and |while )[a-z]+ ){{0,5}}?(?:(?P<need>{_NEED})|{_SUPPLY})", re.I)
_CLAUSE_END = re.compile(r"[a-z]*\s*(?:$|[,.;)\n]| but | and | while | for | to | on | by )")
_AMOUNT_BEFORE = re.compile(
    r"\b(?:size|requested|allocate|allocating|allocation of|allocate memory|[mc]?alloc)[ :=(]+$", re.I
)
_OF_A_REQUEST = re.compile(r"alloc|mmap|mem\w* request|request\w* (?:mem|size)", re.I)
_UNLIMITED = re.compile(r"-1\b|limit", re.I)
_MAY_BE_ABSURD = re.compile(r"[ =(]-\d|\d(?:\d{10}|,\d{3},|e\+?\d| ?[tpe](?:i?b|era)|\d{2}[\d,.]{2,12} ?[mg])", re.I)


def has_overflowed(line: str, around: str) -> bool:
    """Whether the size requested in `line` is negative or absurd. `around` counts only if `line` names no size."""
    if not _MAY_BE_ABSURD.search(f"{line}\n{around}"):
        return False
    requests = [size for size, is_need in _sizes(line) if is_need]
    others = (each for each in around.split("\n") if _OF_A_REQUEST.search(each) and not _UNLIMITED.search(each))
    requests = requests or [size for each in others for size, is_need in _sizes(each) if is_need]
    return any(not 0 <= size <= ABSURD for size in requests)


def shows_shortage(text: str) -> bool:
    """Whether the text names a size that is needed, and a smaller one that is available."""
    sizes = list(_sizes(text))
    needs, supplies = ([size for size, is_need in sizes if is_need == role] for role in (True, False))
    return bool(needs and supplies) and max(needs) > min(supplies) >= 0


def _sizes(text: str) -> Iterator[tuple[float, bool]]:
    """In bytes, and whether each is a need or a supply. Those that are neither are left out."""
    end = 0
    for match in _SIZE.finditer(text):
        number, unit, prefix, words = match.groups()
        before = text[max(end, match.start() - 80) : match.start()].rpartition("\n")[2]
        size = float(number.replace(",", ""))
        if not unit and not (_AMOUNT_BEFORE.search(before) and abs(size) > 1000):  # a smaller one may be an error code
            continue
        end, role = match.end(), _ROLE_BEHIND.match(text, match.end())
        roles_before = list(_ROLE.finditer(before))
        if roles_before and not (role and _CLAUSE_END.match(text, role.end())):
            role = roles_before[-1]
        if role:
            power = "kmgtpe".index(prefix.lower()) + 1 if prefix else 0
            yield size * 1024**power * (8 if words else 1), bool(role["need"])
