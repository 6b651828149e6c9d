"""Finds the most telling line in the end of a log."""

import os
import re
import stat
from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import lru_cache
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from asyncrunner.diagnosis import search
from asyncrunner.diagnosis.catalogue import CUT, Authority, Family, Line, built_in
from asyncrunner.diagnosis.search import Literals
from asyncrunner.model.errors import InputError
from asyncrunner.model.outcome import Cause, Certainty
from asyncrunner.model.placement import Markers

TAIL = 16 * 2**20
ENDING = 4096  # bytes in which short, everyday words are looked for too
FAR = 32 * 1024  # bytes of further output, after which a message is more likely to have been survived
MOST_JUDGED = 2000  # different lines, which bounds the time that a log can take
LINES_BEYOND_A_FINDING = 200  # with a literal in them. What could outrank a finding is written near the end
_CONTEXT = 400  # bytes on each side of a hit
_STACK_TRACE = 16 * 1024  # bytes, within which a long one has its exception
_REMEMBERED = 256
_CUT = CUT.encode()
# Lines that differ only in such numbers mean the same. The others are in some pattern.
_NUMBER = re.compile(rb"(?<!\d)(?!(?:0|9|1[2349]|2[18]|34|10[24]|122|137|35072)(?!\d))\d+")
_STAMP = re.compile(rb"\d\d[-:/]\d\d[-:/]\d\d[\d.,]*")
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_BREAKS = bytes.maketrans(b"\r\0", b"\n\n")
_CHAINED = re.compile("above exception|^caused by", re.I | re.M)


class Finding(Struct, frozen=True):
    """A line of a log, and the cause of failure that it shows."""

    cause: Cause
    certainty: Certainty
    line: str


class Weight(IntEnum):
    """How telling a finding is, from least to most."""

    EARLY = 0  # a program's, with much output after it
    HINT = 1  # probable
    MESSAGE = 2  # a program's, and certain
    LAST_WORD = 3  # probable, but it tells what ended a process, so whatever came before was survived
    SITE = 4
    SCHEDULER = 5
    VERDICT = 6


class Clues(Struct, frozen=True):
    """What one log shows."""

    finding: Finding | None = None
    weight: Weight = Weight.HINT
    authority: Authority = Authority.PROGRAM
    last_line: str = ""
    ending: bytes = b""  # in which to look for an error line
    is_missing: bool = False
    timed_out: bool = False  # so it may show anything


def scan_file(path: str | os.PathLike[str]) -> Finding | None:
    """The cause of failure that the last 16 MiB of a log show, if any. Raises InputError if it cannot be read."""
    try:
        return inspect_file(path).finding
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}", file=os.fsdecode(path)) from None


def inspect_file(path: str | os.PathLike[str], at_least: Authority = Authority.PROGRAM, markers: Markers = ()) -> Clues:
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # opening a FIFO would wait for a writer
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(0, "it is not a regular file")
        return _Log(fd, status.st_size).inspect(at_least, markers)
    finally:
        os.close(fd)


def inspect_bytes(data: bytes, at_least: Authority = Authority.PROGRAM, markers: Markers = ()) -> Clues:
    return _Log(data, len(data)).inspect(at_least, markers)


def weightiest(found: Iterable[Clues]) -> Clues | None:
    """The first of those that weigh most. If that is only probable, a certain one that agrees says it better."""
    listed = sorted(found, key=lambda clues: -clues.weight)
    for clues in listed:
        best = listed[0].finding
        if best and clues.finding and (clues.finding.cause, clues.finding.certainty) == (best.cause, "certain"):
            return clues
    return listed[0] if listed else None


class _Log:
    """One search, of an open file or of bytes."""

    def __init__(self, source: int | bytes, size: int) -> None:
        self._source = source
        self._size = size
        self._low = max(0, size - TAIL)

    def inspect(self, at_least: Authority, markers: Markers) -> Clues:
        ending = self._read(self._size - _STACK_TRACE, self._size)
        *_, last_line = last_lines = clean(ending[-_CONTEXT:].rstrip()).split("\n")[-4:]
        found = self._built_in(at_least, last_lines)
        if markers and at_least is Authority.PROGRAM:
            found += self._site_s_own(markers)
        return replace(weightiest(found) or Clues(), last_line=last_line, ending=ending)

    def _built_in(self, at_least: Authority, last_lines: list[str]) -> list[Clues]:
        """The latest line of each kind."""
        catalogue, ending, far = built_in(), max(self._low, self._size - ENDING), max(self._low, self._size - FAR)
        found: dict[tuple[Weight, Cause], Clues] = {}

        def hits() -> Iterator[tuple[int, int]]:
            yield from search.hits(catalogue.literals, self._source, ending, self._size)
            yield from search.hits(catalogue.long_literals, self._source, far, ending)
            # From so far back, only a verdict can outrank a certain message.
            is_settled = max((weight for weight, _ in found), default=None) is Weight.MESSAGE
            literals = catalogue.verdict_literals if is_settled else catalogue.long_literals
            yield from search.hits(literals, self._source, self._low, far)

        harmless: set[bytes] = set()  # so that a line that is repeated without end is judged once
        patience, budget = LINES_BEYOND_A_FINDING, MOST_JUDGED
        for offset, _, raw in self._lines(hits()):
            if not budget or (found and not (patience := patience - 1)):
                break
            if (gist := _NUMBER.sub(b"1", _STAMP.sub(b"", raw))) in harmless:
                continue
            budget -= 1
            if not (fitting := catalogue.fitting(text := clean(raw))):
                if len(harmless) == _REMEMBERED:
                    harmless.clear()
                harmless.add(gist)
            elif (judged := catalogue.judge(self._around(offset, text), fitting)) and judged[0].speaker >= at_least:
                family, cause = judged
                is_last = all(kind == (Weight.HINT, cause) for kind in found)
                if weighed := self._weigh(family, offset, text, is_last, last_lines):
                    certainty, weight = weighed
                    found.setdefault(
                        (weight, cause), Clues(Finding(cause, certainty, text.strip()), weight, family.speaker)
                    )
                    if weight is Weight.VERDICT:
                        break
        return list(found.values())

    def _weigh(
        self, family: Family, offset: int, text: str, is_last: bool, last_lines: list[str]
    ) -> tuple[Certainty, Weight] | None:
        is_far, certainty = self._size - offset > FAR, family.certainty
        if family.speaker is not Authority.PROGRAM and certainty == "certain":
            # A verdict may still stand far from the end: LSF writes it above the output.
            near, far = (
                (Weight.VERDICT, Weight.SCHEDULER) if family.authority == "verdict" else (Weight.SCHEDULER, Weight.HINT)
            )
            return certainty, far if is_far else near
        later = last_lines[last_lines.index(text) + 1 :] if text in last_lines else last_lines
        # The program went on to die of something else. Near the end, that may yet be of a missing result.
        if any(map(built_in().is_unrelated_ending, later)) and not _CHAINED.search(self._around(offset, text).below):
            return None if is_far else ("probable", Weight.HINT)
        if is_far:
            return certainty, Weight.EARLY
        if certainty == "probable":
            return certainty, Weight.LAST_WORD if family.final and is_last else Weight.HINT
        return certainty, Weight.MESSAGE

    def _site_s_own(self, markers: Markers) -> list[Clues]:
        hits = search.hits(_literals(markers), self._source, self._low, self._size)
        for offset, index, raw in islice(self._lines(hits), MOST_JUDGED):
            (marker, cause), text = markers[index], clean(raw)
            family = Family((marker,), cause, despite_warning=True)  # a site may well mean a warning
            start = (data := text.encode()).lower().rfind(word := marker.encode().lower())
            is_meant = start < 0 or built_in().is_meant(family, data, start, start + len(word))
            if is_meant and built_in().judge(self._around(offset, text), [family]):
                return [Clues(Finding(cause, "certain", text.strip()), Weight.SITE)]
        return []

    def _lines(self, hits: Iterator[tuple[int, int]]) -> Iterator[tuple[int, int, bytes]]:
        """Each line once. A very long one comes in pieces."""
        covered = self._size
        for offset, index in hits:
            if offset < covered:
                middle, text = min(offset, _CONTEXT), self._read(offset - _CONTEXT, offset + _CONTEXT)
                start, end = text.rfind(b"\n", 0, middle) + 1, text.find(b"\n", middle)
                has_start, has_end = start > 0 or offset <= _CONTEXT, end >= 0 or offset + _CONTEXT >= self._size
                covered = offset - (middle - start if has_start else _CONTEXT // 2)
                yield (
                    offset,
                    index,
                    _CUT * (not has_start) + text[start : end if end >= 0 else None] + _CUT * (not has_end),
                )

    def _around(self, offset: int, text: str) -> Line:
        above = self._read(offset - _CONTEXT, offset).rpartition(b"\n")[0].rstrip().rpartition(b"\n")[2]
        return Line(text, clean(above), clean(self._read(offset, offset + 2 * _CONTEXT).partition(b"\n")[2]))

    def _read(self, start: int, stop: int) -> bytes:
        start = max(0, start)
        if isinstance(self._source, bytes):
            return self._source[start:stop].translate(_BREAKS)
        return os.pread(self._source, max(0, stop - start), start).translate(_BREAKS)


@lru_cache(maxsize=64)
def _literals(markers: Markers) -> Literals:
    return Literals(text.encode() for text, _ in markers)


def clean(data: bytes) -> str:
    text = data.decode(errors="replace")
    return _COLOUR.sub("", text) if "\x1b" in text else text
