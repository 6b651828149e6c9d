"""The values of the options that asyncrunner obeys itself, read as sbatch reads them."""

import re
from collections.abc import Mapping
from datetime import datetime, timedelta

from msgspec import Struct

from asyncrunner.model.errors import InputError
from asyncrunner.model.units import format_duration, parse_size

MOST_TASKS = 100_000

_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?", re.ASCII)
_SPAN = re.compile(r"(\d{1,9})(?:-(\d{1,9})(?::([1-9]\d{0,8}))?)?", re.ASCII)
_SLURM_ID = re.compile(r"\d+(_(\d+|\*))?(\+\d+)?", re.ASCII)
_PLACEHOLDER = re.compile(r"%(\d*)(.?)", re.S)
_FROM_NOW = re.compile(r"now\+(\d{1,9}) *(?:(second|minute|hour|day|week)s?)?", re.ASCII)
_CLOCK = re.compile(r"(\d\d?):([0-5]\d)(?::([0-5]\d))? *([ap]m)?", re.ASCII)
_SECONDS = {None: 1, "second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800}
_HOURS = {"midnight": "0:00", "elevenses": "11:00", "noon": "12:00", "fika": "15:00", "teatime": "16:00"}
_NEEDS = {"afterok": "", "afterany": "ended:", "afternotok": "failed:", "aftercorr": ""}


def walltime(text: str) -> str | None:
    """None for no limit. A bare number is minutes, `5:30` is minutes and seconds, and `2-12` is days and hours."""
    if text.lower() in ("unlimited", "infinite", "-1"):
        return None
    if not (match := _TIME.fullmatch(text)):
        raise InputError(f"{text!r} is not a time to sbatch; write minutes, as in 90, or 1:30:00, or 2-12 with days")
    days, first, second, third = (int(each or 0) for each in match.groups())
    has_hours = match[1] or match[4]
    seconds = ((days * 24 + first) * 60 + second) * 60 + third if has_hours else first * 60 + second
    return format_duration(-(-seconds // 60) * 60) if seconds else None


def moment(text: str, now: datetime) -> str:
    """A time that counts from the call, made absolute. Slurm would count anew for each late task and each retry."""
    word = _HOURS.get(text.lower(), text.lower())
    if match := _FROM_NOW.fullmatch(word):
        return f"uts{int(now.timestamp()) + int(match[1]) * _SECONDS[match[2]]}"  # which holds in any time zone
    if word == "tomorrow":
        return (now + timedelta(days=1)).date().isoformat()
    if not (match := _CLOCK.fullmatch(word)) or int(match[1]) > 23:
        return text
    hour = int(match[1]) % 12 + 12 * (match[4] == "pm") if match[4] else int(match[1])
    then = now.replace(hour=hour, minute=int(match[2]), second=int(match[3] or 0), microsecond=0)
    has_passed = (then.hour, then.minute) <= (now.hour, now.minute)
    return (then + timedelta(days=has_passed)).isoformat()


def size(text: str) -> str | None:
    """None for 0, which is all that the node has. A bare number is MiB."""
    if re.fullmatch(r"0+[KMGT]?B?", text, re.I):
        return None
    parse_size(text := f"{text}M" if text.isdecimal() else text)
    return text


class Array(Struct, frozen=True):
    indices: list[int]
    at_once: int | None

    @classmethod
    def read(cls, text: str) -> "Array":
        spans, _, limit = text.strip("[]").replace("]%", "%").partition("%")
        matches = [_SPAN.fullmatch(span) for span in spans.split(",")]
        ranges = [range(int(m[1]), int(m[2] or m[1]) + 1, int(m[3] or 1)) if m else range(0) for m in matches]
        if not all(ranges) or not re.fullmatch(r"[0-9]{0,9}", limit):
            raise InputError(f"{text!r} is no list of tasks; write it as in 1-20, 1,3,5 or 0-100:10%4")
        if sum(map(len, ranges)) > MOST_TASKS:
            raise InputError(f"it has over {MOST_TASKS:,} tasks; split it, or list them as commands in a file")
        return cls(sorted({index for each in ranges for index in each}), int(limit or 0) or None)

    @property
    def step(self) -> int:
        steps = {later - earlier for earlier, later in zip(self.indices, self.indices[1:], strict=False)}
        return steps.pop() if len(steps) == 1 else 1


class Dependency(Struct):
    after: list[str] = []  # as a job has them
    corresponding: list[str] = []  # arrays, whose task of the same index it comes after
    is_singleton: bool = False
    for_slurm: list[str] = []  # the parts that have Slurm's own ids

    @classmethod
    def read(cls, text: str) -> "Dependency":
        found = cls()
        for part in filter(None, re.split("[,?]", text)):
            kind, *names = part.split(":") if ":" in part or part == "singleton" else ("afterany", part)
            ids = [name for name in names if _SLURM_ID.fullmatch(name)]
            if kind == "aftercorr" and ids:
                raise InputError("Slurm would match tasks by indices that are not yours; use afterok with its id")
            found.for_slurm += [":".join([kind, *ids])] if ids else []
            found.is_singleton |= kind == "singleton"
            if "" in names:
                raise InputError(f"{part!r} lacks a job; was a variable empty?")
            if ours := [name for name in names if name not in ids]:
                if kind not in _NEEDS:
                    raise InputError(f"{kind!r} takes only Slurm's own ids; with names, use {', '.join(_NEEDS)}")
                listed = found.corresponding if kind == "aftercorr" else found.after
                listed += [_NEEDS[kind] + name for name in ours]
        if "?" not in text:
            return found
        if found.after or found.corresponding or found.is_singleton:
            raise InputError("`?` takes only Slurm's own ids; with names, all must hold, so join them with commas")
        return cls(for_slurm=[text])


def log_name(pattern: str, known: Mapping[str, str]) -> str:
    """Fills the placeholders of a log's name from `known`, by letter. %j, %N and %u are left for the node to fill."""

    def filled(match: re.Match[str]) -> str:
        width, letter = match.groups()
        value = known.get(letter)
        if value is None:
            return "%%" if match[0] == "%%" else match[0].replace("%", "%%")
        if value in ("%j", "%N", "%u") and letter != "x":
            return f"%{width}{value[1]}"
        return (value if letter == "x" else value.zfill(min(int(width[:3] or 0), 10))).replace("%", "%%")

    if "\\" in pattern:  # which turns all placeholders off
        return re.sub(r"\\(.?)", r"\1", pattern).replace("%", "%%")
    return _PLACEHOLDER.sub(filled, pattern)


def has_job_id(name: str) -> bool:
    return any(match[2] == "j" for match in _PLACEHOLDER.finditer(name))


def export_parts(text: str) -> list[str]:
    """A value in quotes may have commas. As with sbatch, the quotes stay."""
    return re.findall(r"""(?:"[^"]*"|'[^']*'|[^,])+""", text)


def open_mode(text: str) -> str:
    if text[0].lower() not in "at":
        raise InputError(f"{text!r} is not known; write append or truncate")
    return text[0].lower()
