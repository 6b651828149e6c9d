"""Reads the catalogue in messages/, and judges a line by it. docs/reference/diagnosis.md has the format."""

import re
import tomllib
from collections.abc import Callable
from enum import IntEnum
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from asyncrunner.diagnosis import amounts, search
from asyncrunner.diagnosis.search import FAST_LITERAL, Literals
from asyncrunner.model.outcome import Cause, Certainty

CUT = "…"  # where a piece of a long line ends
_MARGIN, _SENTENCE, _PLACES_TRIED = 100, 200, 3
_SENTENCE_END = re.compile(r".*[a-z)][.!?] +", re.S)
_LINE_PREFIX = re.compile(r"\W*(\w+\])?[\w ]*[:|*#!>\]]")  # which a program puts before each line of a message
_FULL_LINE = 60  # characters, from which a line that ends in a word may have been wrapped
_WRAPS = 2  # lines on each side, over which a sentence is followed


class Authority(IntEnum):
    """Who wrote a line, from least to most telling."""

    PROGRAM = 0
    SCHEDULER = 1
    VERDICT = 2  # the scheduler, saying why it ended the job


class Family(Struct, frozen=True, forbid_unknown_fields=True):
    """Messages that mean the same: the words to search for, and what a line that has them must fit."""

    literals: tuple[str, ...] = ()
    cause: Cause | None = None
    certainty: Certainty = "certain"
    authority: Literal["program", "scheduler", "verdict"] = "program"
    pattern: str | None = None
    unless: str | None = None
    unless_preceded_by: str | None = None
    unless_followed_by: str | None = None
    everyday_words: tuple[str, ...] = ()
    compares: bool = False
    final: bool = False
    despite_warning: bool = False
    despite_advice: bool = False
    despite_recovery: bool = False

    @property
    def speaker(self) -> Authority:
        return Authority[self.authority.upper()]


class Line(Struct, frozen=True):
    """A line of a log, with the nearby text before and below it."""

    text: str
    before: str = ""
    below: str = ""

    @property
    def above(self) -> str:
        return self.before.rstrip().rpartition("\n")[2]

    @property
    def next_lines(self) -> str:
        return "\n".join(self.below.lstrip().split("\n", 2)[:2])


class Catalogue:
    """All the families, arranged for searching and for judging the lines that are found."""

    def __init__(self, families: list[Family], context: dict[str, Any]) -> None:
        self.families = families
        self._context = {name: "|".join(value) if isinstance(value, list) else value for name, value in context.items()}
        self._users: dict[bytes, list[int]] = {}  # for each word, the positions of the families that have it
        for position, family in enumerate(families):
            for word in (*family.literals, *family.everyday_words):
                self._users.setdefault(word.encode().lower(), []).append(position)
        self._fitting = lru_cache(maxsize=64)(self._find_fitting)  # jobs that fail together mostly say the same
        self.words = list(self._users)
        # A transient fault far from the end of a log was survived, so it is not searched for there.
        self.long_words = self._literals_of(lambda family: family.cause != "transient", FAST_LITERAL)
        self.scheduler_words = self._literals_of(lambda family: family.authority != "program", FAST_LITERAL)
        self.all_words, self.literals = Literals(self.words), Literals(self._literals_of(lambda _: True, 0))
        self.long_literals, self.scheduler_literals = Literals(self.long_words), Literals(self.scheduler_words)

    def _literals_of(self, is_wanted: Callable[[Family], bool], shortest: int) -> list[bytes]:
        words = (text.encode().lower() for family in self.families if is_wanted(family) for text in family.literals)
        return [word for word in dict.fromkeys(words) if len(word) >= shortest]

    def sentence(self, line: Line) -> str:
        """The line's text, joined to its neighbours if its sentence wraps."""
        text = first = last = line.text
        for above in reversed(line.before.rsplit("\n", _WRAPS)[-_WRAPS:]):
            if (rest := self._continuation(above, first)) is None:
                break
            text, first = f"{above.rstrip()} {rest}{text[len(first) :]}", above.rstrip()
        for below in line.below.split("\n", _WRAPS)[:_WRAPS]:
            if (rest := self._continuation(last, below)) is None:
                break
            text, last = f"{text.rstrip()} {rest}", below
        return text

    def _continuation(self, line: str, following: str) -> str | None:
        if not (following and (line[-1:].islower() or line.endswith((" ", ",")))):
            return None
        prefix = _LINE_PREFIX.match(following) if line[0] == following[0] else None
        rest = following.removeprefix(prefix[0] if prefix and line.startswith(prefix[0]) else "").lstrip()
        return (
            rest
            if self._is("continuing", rest) and (len(line) >= _FULL_LINE or self._is("unfinished", line[-12:]))
            else None
        )

    def fitting(self, sentence: str, line: Line) -> list[Family]:
        """The families that the sentence of a line fits, in their order."""
        is_fatal_warning = self._is("warning", sentence) and self._is("crash", line.next_lines)
        return self._fitting(sentence, line.text, is_fatal_warning)

    def _find_fitting(self, sentence: str, line: str, is_fatal_warning: bool) -> list[Family]:
        data, texts = sentence.encode(), {sentence, line}
        # Near a cut, a message has lost its context. The neighbouring piece has it whole.
        low, high = _MARGIN * sentence.startswith(CUT), len(data) - _MARGIN * sentence.endswith(CUT)
        places: dict[int, list[tuple[int, int]]] = {}
        for start, index in search.hits(self.all_words, data, low, max(low, high)):
            end = start + len(word := self.words[index])
            if not self._is("after", data[end : end + _MARGIN].decode(errors="ignore")):
                for position in self._users[word]:
                    places.setdefault(position, []).append((start, end))
        fitting = []
        for position in sorted(places):
            family = self.families[position]
            if family.pattern and not any(_finds(family.pattern, text) for text in texts):
                continue
            if _finds(family.unless, sentence):
                continue
            if family.cause is None:
                break
            if is_fatal_warning and family.authority == "program" and not family.despite_warning:
                family = replace(family, despite_warning=True, certainty="probable")
            if any(self.is_meant(family, data, *place) for place in places[position][:_PLACES_TRIED]):
                fitting.append(family)
        return [] if fitting and line != sentence and self._is("quoted", line) else fitting

    def is_meant(self, family: Family, line: bytes, start: int, end: int) -> bool:
        """Whether the words at that place report a failure, rather than quote, warn or advise."""
        text, before, after = (part.decode(errors="ignore") for part in (line, line[:start], line[end:]))
        if family.authority != "program":
            return not self._is("quoted", text)
        sentence = _SENTENCE_END.sub("", before, 1) if ". " in before else before
        return not (
            self._is("after", after)
            or (not family.despite_warning and self._is("warning", before))
            or (not family.despite_advice and self._is("before", sentence[-_SENTENCE:]))
            or self._has_recovered(family, after)
            or self._is("quoted", text)
            or self._is("bookkeeping", text)
        )

    def judge(self, line: Line, fitting: list[Family]) -> tuple[Family, Cause] | None:
        """The first family in `fitting` that the neighbouring lines do not rule out, and its cause."""
        for family in () if self._is_source(line) else fitting:
            assert family.cause
            if _finds(family.unless_preceded_by, line.above) or _finds(family.unless_followed_by, line.below):
                break
            if family.authority != "program":
                return family, family.cause
            if family.compares and not amounts.shows_shortage(f"{line.above}\n{line.text}\n{line.next_lines}"):
                continue
            if family.cause in ("memory", "gpu_memory") and not family.final and _has_overflowed(line):
                break
            if not self._has_recovered(family, line.below.lstrip().partition("\n")[0], "next_recovery"):
                is_of_gpu = family.cause == "memory" and not family.final and self._is_of_gpu(line)
                return family, "gpu_memory" if is_of_gpu else family.cause
        return None

    def is_unrelated_ending(self, line: str) -> bool:
        return self._is("unrelated_ending", line)

    def _has_recovered(self, family: Family, sequel: str, by: str = "recovery") -> bool:
        return not family.despite_recovery and self._is(by, sequel) and not self._is("no_recovery", sequel)

    def _is_source(self, line: Line) -> bool:
        return line.text[:1].isspace() and self._is("above_source", line.above)

    def _is_of_gpu(self, line: Line) -> bool:
        is_on_device = self._is("device", line.text) or self._is("above_device", line.above)
        if not is_on_device and self._is("of_any_memory", line.text) and self._is("below_device", line.next_lines):
            is_on_device = not self._is("host", line.next_lines)
        return is_on_device and not self._is("host", line.text)

    def _is(self, name: str, text: str) -> bool:
        return _finds(self._context[name], text)


def _has_overflowed(line: Line) -> bool:
    return amounts.has_overflowed(line.text, f"{line.before}\n{line.below}")


def _finds(pattern: str | None, text: str) -> bool:
    return pattern is not None and _compiled(pattern).search(text) is not None


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    """Compiled on first use, since most scans need few of the patterns."""
    return re.compile(pattern, re.I)


@cache
def built_in() -> Catalogue:
    def read(name: str) -> dict[str, Any]:
        return tomllib.loads((files(__package__) / "messages" / f"{name}.toml").read_text("utf-8"))

    names = ("schedulers", "programs", "general", "translations", "transient")
    families = [family for name in names for family in read(name)["family"]]
    for family in families:
        if "{literals}" in family.get("pattern", ""):
            family["pattern"] = family["pattern"].replace("{literals}", "|".join(map(re.escape, family["literals"])))
    return Catalogue(msgspec.convert(families, list[Family]), read("context"))
