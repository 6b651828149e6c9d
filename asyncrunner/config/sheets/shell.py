"""Where in a line of shell each `{` stands, and so how a cell must be quoted there.

This follows bash's quoting and no more of its grammar. Where quotes would not protect a cell, or where it cannot be
sure which quotes are open, it names a risk. Only cells that need no quotes are put in such a place.
"""

import re
from collections.abc import Mapping

from msgspec import Struct

from asyncrunner.model.errors import InputError

IN_ARITHMETIC = "in arithmetic"

_SHELL = r"""(?:(?:^|[\s/\\"'])(?:ba|da|k|z|a)?sh|\$\{?(?:SHELL|BASH)\}?)["']?"""
_GAP = r"(?:\s|\\\n)+"
_OPTIONS = rf"(?:{_GAP}(?:(?:[-+][A-Za-z]*[oO]|--rcfile|--init-file){_GAP}[^-+\s]\S*|[-+]\S+|\d?>\S+))*"
_DASH_C = rf"{_SHELL}{_OPTIONS}{_GAP}-[A-Za-z]*c[A-Za-z]*{_OPTIONS}{_GAP}"
# Each of these three ends where a word begins.
BEFORE_A_SCRIPT = re.compile(rf"{_DASH_C}$")
_BEFORE_INPUT = re.compile(rf"(?:{_SHELL}{_OPTIONS}|(?:^|\s)(?:source|\.)(?:\s+/dev/stdin)?)[\s<]*<\s*$")
_READS_AGAIN = re.compile(
    r"(?:^|[\s/\\])(eval|ssh|su|sg|trap|alias|watch|parallel|tmux|t?csh|fish|--wrap|flock(?=\s.*\s-c\s))(?=[\s=])"
)
# With these, a cell may reach a second shell from anywhere in the line.
_FAR_RISKS = {
    "in a command that pipes text to a shell": re.compile(
        r"(?<!\|)\|&?\s*(?:(?:env|srun|xargs)\s(?:[^|;&\n]*\s)?)?(?:\S*/)?"
        r"(?:(?:ba|da|k|z)?sh|ssh|sbatch|qsub|bsub|parallel)(?![\w./-])"
    ),
    "in a command that runs a variable as shell": re.compile(rf'(?:\beval{_GAP}|{_DASH_C})"?\$\{{?[\w@*]'),
}

_CLOSER = {"$((": "))", "((": "))", "$[": "]", "$(": ")", "(": ")", "${": "}", "$'": "'", "'": "'", '"': '"', "`": "`"}
_RISK = dict.fromkeys(("$((", "((", "$["), IN_ARITHMETIC) | {
    "${": "within ${...}",
    "$'": "within $'...'",
    "`": "between backticks",
}
_OPENER = re.compile("|".join(map(re.escape, _CLOSER)))
_OPENER_IN_QUOTES = re.compile(r"\$\(\(?|\$[\[{]|`")
_HERE_DOCUMENT = re.compile(r"""<<(-?)[ \t]*(?:\\?([\w.-]+)|'([\w. -]+)'|"([\w. -]+)")(?=[\s;&|<>)]|$)""")
_REDIRECTION = re.compile(r"<<<|[<>]&|&>|>\|")
_CASE = re.compile(r"case\s")


class Place(Struct, frozen=True):
    quote: str | None = None  # the open quote: ', " or empty. None where no shell reads the text
    risk: str | None = None  # in words, why quotes would not help
    ends_at: str = ""  # the line that would end its here-document


class _Level(Struct):
    """What an opening quote or bracket has begun."""

    opener: str
    risk: str | None
    command: int  # where the present command began
    word: int


def risk_after(words: str) -> str | None:
    """Why quoting would not protect the word that follows these words, or None if it would."""
    if found := _READS_AGAIN.search(words):
        return f"in what `{found[1]}` hands to a shell"
    return "in the text of a second shell" if BEFORE_A_SCRIPT.search(words) or _BEFORE_INPUT.search(words) else None


def places_in(text: str, holes: Mapping[int, int]) -> dict[int, Place]:
    """The Place of each `{` by its position, except in a comment or after a backslash.

    `holes` maps the start of each placeholder that will be filled to its end.
    """
    return _Reader(text, holes).read()


class _Reader:
    def __init__(self, text: str, holes: Mapping[int, int]) -> None:
        self._text, self._holes = text, holes
        self._levels = [_Level("", None, 0, 0)]
        self._places: dict[int, Place] = {}
        self._documents: list[tuple[str, bool]] = []  # pending here-documents: the end word, and whether <<-
        self._doubt = next((risk for risk, sign in _FAR_RISKS.items() if sign.search(text)), None)

    def read(self) -> dict[int, Place]:
        at = 0
        while at < len(self._text):
            at = self._step(at)
        if self._levels[1:] and not self._doubt:
            raise InputError(f"its {self._levels[-1].opener} is never closed; close it")
        return self._places

    def _step(self, at: int) -> int:
        """Returns the position of the next character to read."""
        text, level = self._text, self._levels[-1]
        if text[at] == "{":
            self._places[at] = Place(level.opener if level.opener in ("'", '"') else "", self._doubt or self._risk(at))
            return self._holes.get(at, at + 1)
        if text[at] == "\\" and level.opener != "'":
            if text.startswith("\\\n", at) and at == level.word:
                level.word += 2
            elif text.startswith("\\\n", at) and text[at - 1] in "$<(":
                self._lose_track("a line that is continued within an operator")
            return at + 2
        if level.opener and text.startswith(closer := _CLOSER[level.opener], at):
            self._levels.pop()
            return at + len(closer)
        if level.opener in ("'", "$'", "`"):
            return at + 1
        if text.startswith("$$", at):
            return at + 2
        if opener := (_OPENER_IN_QUOTES if level.opener == '"' else _OPENER).match(text, at):
            return self._open("(" if level.risk == IN_ARITHMETIC and opener[0] == "((" else opener[0], at)
        is_command = level.opener in ("", "(", "$(") and level.risk != IN_ARITHMETIC
        return self._step_in_command(at) if is_command else at + 1

    def _risk(self, at: int) -> str | None:
        level = self._levels[-1]
        if level.risk or level.opener in ("'", '"'):
            return level.risk
        words = self._text[level.command : level.word]
        return risk_after(words + "--wrap=" * self._text.startswith("--wrap=", level.word, at))

    def _open(self, opener: str, at: int) -> int:
        if opener in ("'", "$'") and self._levels[-1].opener == "${" and self._is_within('"'):
            self._lose_track("""a ' within "${...}\"""")  # on which shells differ
        end = at + len(opener)
        self._levels.append(_Level(opener, _RISK.get(opener) or self._risk(at), end, end))
        return end

    def _step_in_command(self, at: int) -> int:
        text, level = self._text, self._levels[-1]
        if text[at] == "#" and at == level.word:
            return text.find("\n", at) if "\n" in text[at:] else len(text)
        if text.startswith(")#", at - 1) or (at == level.word and _CASE.match(text, at) and self._is_within('"')):
            self._lose_track("`)#`" if text[at] == "#" else 'a `case` within "$(...)"')
        if redirection := _REDIRECTION.match(text, at):
            level.word = redirection.end()
            return level.word
        if document := _HERE_DOCUMENT.match(text, at):
            self._documents.append((document[2] or document[3] or document[4], bool(document[1])))
            return document.end()
        if text.startswith("<<", at):
            raise InputError("the end of its here-document cannot be told; write a plain word after <<, as in <<EOF")
        end = self._skip_documents(at + 1) if text[at] == "\n" else at + 1
        if text[at] in ";&|\n)":
            level.command = end
        if text[at] in ";&|\n) \t<>":
            level.word = end
        return end

    def _skip_documents(self, at: int) -> int:
        while self._documents:
            last_line, is_indented = self._documents.pop(0)
            indent = "\t*" if is_indented else ""
            last = re.compile(rf"^{indent}{re.escape(last_line)}$\n?|\Z", re.M).search(self._text, at)
            assert last
            body = self._text[at : last.start()]
            is_left_open = body.count("(") > body.count(")") or body.count("{") > body.count("}") or body.count("`") % 2
            if is_left_open or body.endswith("\\\n") or (not last[0] and self._levels[1:]):
                self._lose_track("a here-document whose end is unclear")
            for brace in re.compile("{").finditer(self._text, at, last.start()):
                self._places[brace.start()] = Place("'", "in a here-document", last_line)
            at = last.end()
        return at

    def _is_within(self, opener: str) -> bool:
        return any(level.opener == opener for level in self._levels)

    def _lose_track(self, what: str) -> None:
        self._doubt = self._doubt or f"after {what}"
