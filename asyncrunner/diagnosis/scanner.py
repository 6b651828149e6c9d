"""Finds the most telling line in the end of a log."""

import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from functools import lru_cache
from itertools import chain, islice

from msgspec import Struct
from msgspec.structs import replace

from asyncrunner.diagnosis import search
from asyncrunner.diagnosis.catalogue import CUT, Authority, Family, Line, built_in
from asyncrunner.diagnosis.plain_search import LINE_BREAKS
from asyncrunner.diagnosis.search import Literals, SeenLines
from asyncrunner.model.errors import InputError
from asyncrunner.model.outcome import Cause, Certainty
from asyncrunner.model.placement import Markers

TAIL = 16 * 2**20
ENDING = 4096  # bytes in which short, everyday words are looked for too
FAR = 32 * 1024  # bytes of further output, after which a message is more likely to have been survived
MOST_JUDGED = 250  # different lines before the ending. Beyond them, only the scheduler's are looked for
CONTEXT = 400  # bytes on each side of a hit
_STACK_TRACE = 16 * 1024  # bytes from the end, within which even a long stack trace has its exception
_CUT = CUT.encode()
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_CHAINED = re.compile("above exception|^caused by", re.I | re.M)


class Finding(Struct, frozen=True):
    """A line of a log, and the cause of failure that it shows."""

    cause: Cause
    certainty: Certainty
    line: str


class Weight(IntEnum):
    """How telling a finding is, from least to most."""

    EARLY = 0  # a program's message, with much output after it
    TRANSIENT = 1  # ranks low, since a process also reports this when its peer has died of something else
    HINT = 2  # probable
    MESSAGE = 3  # a program's, and certain
    LAST_WORD = 4  # probable, but it tells what ended a process, so whatever came before was survived
    SITE = 5
    SCHEDULER = 6
    VERDICT = 7


class Clues(Struct, frozen=True):
    """What one log shows."""

    finding: Finding | None = None
    weight: Weight = Weight.HINT
    authority: Authority = Authority.PROGRAM
    last_line: str = ""
    ending: bytes = b""  # in which to look for an error line
    is_missing: bool = False
    why_unread: str | None = None  # then the log, or the part that was not read, may show anything

    @property
    def is_settled(self) -> bool:
        """Whether no earlier line from a program could outrank the finding."""
        return self.finding is not None and self.finding.certainty == "certain" and self.weight >= Weight.MESSAGE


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


def inspect_excerpts(excerpts: Sequence[bytes], tail: bytes, at_least: Authority, markers: Markers) -> Clues:
    """For a log of which only the end is here, and the text around its earlier hits.

    The excerpts come last first. Each has CONTEXT bytes before its hit, and twice as many from there on.
    """
    data = b"".join([b"\n", *reversed(excerpts), tail])  # so that the first does not pass for the log's start
    far_hits = [1 + (3 * place + 1) * CONTEXT for place in reversed(range(len(excerpts)))]
    return _Log(data, len(data), far_hits).inspect(at_least, markers)


def weightiest(found: Iterable[Clues]) -> Clues | None:
    """The first of the clues that weigh most. If that is only probable, a certain one with its cause is preferred."""
    listed = sorted(found, key=lambda clues: -clues.weight)
    for clues in listed:
        best = listed[0].finding
        if best and clues.finding and (clues.finding.cause, clues.finding.certainty) == (best.cause, "certain"):
            return clues
    return listed[0] if listed else None


class _Log:
    """One search, of an open file or of bytes."""

    def __init__(self, source: int | bytes, size: int, far_hits: Sequence[int] | None = None) -> None:
        self._source = source
        self._far_hits = far_hits
        self._size = size
        self._low = max(0, size - TAIL)
        self._end = b""  # kept, since most of the lines that are judged are in it
        self._end = self._read(size - _STACK_TRACE, size)
        self._last_lines = clean(self._end[-CONTEXT:]).rstrip().rsplit("\n", 4)[-4:]
        self._found: dict[tuple[Weight, Cause], Clues] = {}  # the latest line of each kind

    def inspect(self, at_least: Authority, markers: Markers) -> Clues:
        self._search_for_scheduler(self._search_for_all() if at_least is Authority.PROGRAM else self._size, at_least)
        found = list(self._found.values())
        if markers and at_least is Authority.PROGRAM:
            found += self._search_for_markers(markers)
        return replace(weightiest(found) or Clues(), last_line=self._last_lines[-1], ending=self._end)

    def _search_for_all(self) -> int:
        """Searches backwards until no program's line can change the result. Returns the offset reached."""
        catalogue, seen, budget = built_in(), SeenLines(), MOST_JUDGED
        ending, far = max(self._low, self._size - ENDING), max(self._low, self._size - FAR)
        hits = chain(
            self._hits(catalogue.all_words, ending, self._size, seen),
            self._hits(catalogue.literals, far, ending, seen),
            self._hits(catalogue.long_literals, self._low, far, seen),
        )
        for offset, _, line in self._lines(hits):
            budget -= offset < ending
            if (self._judge(offset, line, Authority.PROGRAM) and self._is_settled) or not budget:
                return offset
        return self._low

    def _search_for_scheduler(self, high: int, at_least: Authority) -> None:
        hits = self._hits(built_in().scheduler_literals, self._low, high, SeenLines())
        if not self._has(Weight.VERDICT):
            for offset, _, line in self._lines(hits):
                if self._judge(offset, line, max(at_least, Authority.SCHEDULER)) and self._has(Weight.VERDICT):
                    break

    def _hits(self, literals: Literals, low: int, high: int, seen: SeenLines) -> Iterator[tuple[int, int]]:
        if self._far_hits is None:
            return search.hits(literals, self._source, low, high, seen)
        ranges = [(max(low, self._size - FAR), high), *((at, at + 1) for at in self._far_hits if low <= at < high)]
        return chain.from_iterable(search.hits(literals, self._source, *each, seen) for each in ranges)

    def _has(self, weight: Weight) -> bool:
        return any(each is weight for each, _ in self._found)

    @property
    def _is_settled(self) -> bool:
        return (weightiest(self._found.values()) or Clues()).is_settled

    def _judge(self, offset: int, line: Line, at_least: Authority) -> bool:
        """Records the line if it shows a cause, and returns whether it does."""
        catalogue = built_in()
        fitting = catalogue.fitting(sentence := catalogue.sentence(line), line)
        if not (judged := fitting and catalogue.judge(line, fitting)) or judged[0].speaker < at_least:
            return False
        family, cause = judged
        if weighed := self._weigh(family, cause, offset, line):
            certainty, weight = weighed
            finding = Finding(cause, certainty, sentence.strip())
            self._found.setdefault((weight, cause), Clues(finding, weight, family.speaker))
        return bool(weighed)

    def _weigh(self, family: Family, cause: Cause, offset: int, line: Line) -> tuple[Certainty, Weight] | None:
        is_far, certainty, last_lines = self._size - offset > FAR, family.certainty, self._last_lines
        if family.speaker is not Authority.PROGRAM and certainty == "certain":
            # A verdict may still stand far from the end: LSF writes it above the output.
            near, far = (
                (Weight.VERDICT, Weight.SCHEDULER) if family.authority == "verdict" else (Weight.SCHEDULER, Weight.HINT)
            )
            return certainty, far if is_far else near
        later = last_lines[last_lines.index(line.text) + 1 :] if line.text in last_lines else last_lines
        # The program went on to die of something else. Near the end, this message may still be the root cause.
        if any(map(built_in().is_unrelated_ending, later)) and not _CHAINED.search(line.below):
            return None if is_far or cause == "transient" else ("probable", Weight.HINT)
        if cause == "transient":
            return None if is_far else (certainty, Weight.TRANSIENT)
        if is_far:
            return certainty, Weight.EARLY
        if certainty == "probable":
            is_last = all(kind == (Weight.HINT, cause) or kind[0] is Weight.TRANSIENT for kind in self._found)
            return certainty, Weight.LAST_WORD if family.final and is_last else Weight.HINT
        return certainty, Weight.MESSAGE

    def _search_for_markers(self, markers: Markers) -> list[Clues]:
        hits = self._hits(_literals(markers), self._low, self._size, SeenLines())
        for _, index, line in islice(self._lines(hits), MOST_JUDGED):
            marker, cause = markers[index]
            family = Family((marker,), cause, despite_warning=True)  # a site may well mean a warning
            start = (data := line.text.encode()).lower().rfind(word := marker.encode().lower())
            is_meant = start < 0 or built_in().is_meant(family, data, start, start + len(word))
            if is_meant and built_in().judge(line, [family]):
                return [Clues(Finding(cause, "certain", line.text.strip()), Weight.SITE)]
        return []

    def _lines(self, hits: Iterator[tuple[int, int]]) -> Iterator[tuple[int, int, Line]]:
        """Each line once. A very long one comes in pieces."""
        covered = self._size
        for offset, index in hits:
            if offset < covered:
                middle, raw = min(offset, CONTEXT), self._read(offset - CONTEXT, offset + 2 * CONTEXT)
                text = raw.translate(LINE_BREAKS)
                start, end = text.rfind(b"\n", 0, middle) + 1, text.find(b"\n", middle, middle + CONTEXT)
                has_start, has_end = start > 0 or offset <= CONTEXT, end >= 0 or offset + CONTEXT >= self._size
                covered = offset - (middle - start if has_start else CONTEXT // 2)
                own = _CUT * (not has_start) + text[start : middle + CONTEXT if end < 0 else end] + _CUT * (not has_end)
                before, below = clean(raw[:start])[:-1], clean(raw[middle:]).partition("\n")[2]
                yield offset, index, Line(clean(own), before, below)

    def _read(self, start: int, stop: int) -> bytes:
        start, end_offset = max(0, start), self._size - len(self._end)
        if self._end and start >= end_offset:
            return self._end[start - end_offset : stop - end_offset]
        source = self._source
        return source[start:stop] if isinstance(source, bytes) else os.pread(source, max(0, stop - start), start)


@lru_cache(maxsize=64)
def _literals(markers: Markers) -> Literals:
    return Literals(text.encode() for text, _ in markers)


def clean(data: bytes) -> str:
    """As text, with plain line breaks and no colours."""
    text = data.replace(b"\r\n", b"\n").translate(LINE_BREAKS).decode(errors="replace")
    return _COLOUR.sub("", text) if "\x1b" in text else text
