"""The search for literals in plain Python: for where the extension could not be built, and to test it against."""

import os
import re
from collections.abc import Iterable

CHUNK = 64 * 1024
_CONTEXT, _NEAR, _MOST_SEEN = 400, 32, 2048  # as in lines.c
LINE_BREAKS = bytes.maketrans(b"\r\0", b"\n\n")
_NUMBER = re.compile(rb"(?!(?<= )0)[0-9a-f]+")


class SeenLines:
    """As `asyncrunner._scan.SeenLines`."""

    def __init__(self) -> None:
        self._seen: set[int] = set()

    def is_new(self, text: bytes, place: int, literal: int) -> bool:
        before = text[max(0, place - _CONTEXT) : place].rpartition(b"\n")[2]
        after = text[place : place + _CONTEXT].partition(b"\n")[0]
        line = before + after if max(len(before), len(after)) < _CONTEXT else before[-_NEAR:] + after[:_NEAR]
        if (fingerprint := hash((_NUMBER.sub(b"1", line), literal))) in self._seen:
            return False
        if len(self._seen) < _MOST_SEEN:
            self._seen.add(fingerprint)
        return True


class Literals:
    """As `asyncrunner._scan.Literals`."""

    def __init__(self, literals: Iterable[bytes]) -> None:
        self._literals = [literal.lower() for literal in literals]

    def last_hits(
        self, source: bytes | int, low: int, high: int, seen: SeenLines | None = None
    ) -> tuple[int, list[tuple[int, int]]]:
        hits: list[tuple[int, int]] = []
        while high > low and not hits:
            start = max(low, high - CHUNK)
            first, stop = max(0, start - _CONTEXT), high + _CONTEXT
            text = source[first:stop] if isinstance(source, bytes) else os.pread(source, stop - first, first)
            lowered = text.lower()
            for index, literal in enumerate(self._literals):
                place = lowered.find(literal, start - first)
                while 0 <= place < high - first:
                    hits.append((first + place, index))
                    place = lowered.find(literal, place + 1)
            hits.sort(reverse=True)
            if seen:
                text = text.translate(LINE_BREAKS)
                hits = [(offset, index) for offset, index in hits if seen.is_new(text, offset - first, index)]
            high = start
        return high, hits
