"""Reads the catalogue in messages/, and judges a line by it. docs/diagnosis.md describes the format."""

import re
import tomllib
from enum import IntEnum
from functools import cache
from importlib.resources import files
from typing import Any, Literal

import msgspec
from msgspec import Struct

from asyncrunner.diagnosis import search
from asyncrunner.diagnosis.search import FAST_LITERAL, Literals
from asyncrunner.model.outcome import Cause, Certainty

CUT = "…"  # where a piece of a long line ends
_MARGIN, _SENTENCE, _PLACES_TRIED = 100, 200, 3
_SENTENCE_END = re.compile(r".*[a-z)][.!?] +", re.S)


class Authority(IntEnum):
    """Who wrote a line, from least to most telling."""

    PROGRAM = 0
    SCHEDULER = 1
    VERDICT = 2  # the scheduler, saying why it ended the job


class Family(Struct, frozen=True, forbid_unknown_fields=True):
    """Messages that mean the same: the words to search for, and what a line that has them must fit."""

    literals: tuple[str, ...]
    cause: Cause | None = None
    certainty: Certainty = "certain"
    authority: Literal["program", "scheduler", "verdict"] = "program"
    pattern: str | None = None
    unless: str | None = None
    unless_preceded_by: str | None = None
    unless_followed_by: str | None = None
    final: bool = False
    despite_warning: bool = False
    despite_advice: bool = False
    despite_recovery: bool = False

    @property
    def speaker(self) -> Authority:
        return Authority[self.authority.upper()]


class Line(Struct, frozen=True):
    """With what stands around it, as far as that is near."""

    text: str
    above: str = ""
    below: str = ""


class Catalogue:
    """All the families, arranged for searching and for judging the lines that are found."""

    def __init__(self, families: list[Family], context: dict[str, Any]) -> None:
        self.families = families
        self._context = {name: "|".join(value) if isinstance(value, list) else value for name, value in context.items()}
        self._users: dict[bytes, list[int]] = {}  # of each literal
        for position, family in enumerate(families):
            for literal in family.literals:
                self._users.setdefault(literal.lower().encode(), []).append(position)
        self.words = list(self._users)
        self.long_words = [word for word in self.words if len(word) >= FAST_LITERAL]
        self.literals, self.long_literals = Literals(self.words), Literals(self.long_words)
        self.verdict_literals = Literals(
            word for word in self.long_words if any(families[user].authority == "verdict" for user in self._users[word])
        )

    def fitting(self, text: str) -> list[Family]:
        """The families that a line fits if taken alone, in their order."""
        data = text.encode()
        # Near a cut, a message has lost its context. The neighbouring piece has it whole.
        low, high = _MARGIN * text.startswith(CUT), len(data) - _MARGIN * text.endswith(CUT)
        places: dict[int, list[tuple[int, int]]] = {}
        for start, index in search.hits(self.literals, data, low, max(low, high)):
            for position in self._users[word := self.words[index]]:
                places.setdefault(position, []).append((start, start + len(word)))
        fitting = []
        for position in sorted(places):
            family = self.families[position]
            if (family.pattern and not _finds(family.pattern, text)) or _finds(family.unless, text):
                continue
            if family.cause is None:
                break
            if any(self.is_meant(family, data, *place) for place in places[position][:_PLACES_TRIED]):
                fitting.append(family)
        return fitting

    def is_meant(self, family: Family, line: bytes, start: int, end: int) -> bool:
        """Whether the message at that place is its writer's account of a failure, as far as the line shows."""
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
        """The first of those that its neighbours do not speak against."""
        for family in () if self._is_source(line) else fitting:
            assert family.cause
            if _finds(family.unless_preceded_by, line.above) or _finds(family.unless_followed_by, line.below):
                break
            if family.authority != "program":
                return family, family.cause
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
        return is_on_device and not self._is("host", line.text)

    def _is(self, name: str, text: str) -> bool:
        return _finds(self._context[name], text)


def _finds(pattern: str | None, text: str) -> bool:
    return pattern is not None and _compiled(pattern).search(text) is not None


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    """On first use: most scans need few of them."""
    return re.compile(pattern, re.I)


@cache
def built_in() -> Catalogue:
    def read(name: str) -> dict[str, Any]:
        return tomllib.loads((files(__package__) / "messages" / f"{name}.toml").read_text("utf-8"))

    families = [family for name in ("schedulers", "programs", "general") for family in read(name)["family"]]
    return Catalogue(msgspec.convert(families, list[Family]), read("context"))
