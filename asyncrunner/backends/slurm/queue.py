"""Finding what has changed in squeue's answer, which may have a million lines.

No line is kept. Each task has a mark instead: the hash of what its line says of it, in 8 bytes. A line is parsed only
when a mark changes.
"""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from io import BytesIO

from msgspec import Struct

from asyncrunner.backends.slurm.options import NAME_PREFIX
from asyncrunner.backends.slurm.output import QueueRow, parse_queue_row, task_indices

Identity = tuple[str, str]  # a batch's key and job id

_ABSENT, _NOT_LOOKED_FOR = 0, -1  # as marks
_OUR_NAME = re.compile(rf"{NAME_PREFIX}([\w-]+)$|/(\d{{8}}-[0-9a-f]{{12}})\|".encode())  # or else our folder


class Lines(Struct):
    """One batch's part of an answer."""

    marks: "array[int]"  # by task
    starts: "array[int]"  # where in the answer each task's line begins, if its mark has changed


class Listing:
    """What the queue last showed of one batch."""

    def __init__(self, size: int) -> None:
        self.marks = array("q", [_NOT_LOOKED_FOR]) * size
        self.without_node: dict[int, QueueRow] = {}  # by mark. They are few, since tasks that wait share a line

    @property
    def is_new(self) -> bool:
        return self.marks[0] == _NOT_LOOKED_FOR

    @property
    def has_any(self) -> bool:
        return not self.is_new and any(self.marks)

    @property
    def is_as_submitted(self) -> bool:
        """Whether every task is still held or has ended, as if the array had never been released."""
        rows = (self.without_node.get(mark) for mark in set(self.marks) if mark != _ABSENT)
        return all(row and (row.is_final or row.reason == "JobHeldUser") for row in rows)

    def tasks_with(self, mark: int) -> list[int]:
        return [index for index, each in enumerate(self.marks) if each == mark]

    def update(self, lines: Lines, answer: bytes) -> Iterator[tuple[int, QueueRow | None]]:
        """Each task that has changed, with its row unless it has left the queue."""
        rows: dict[int, QueueRow | None] = {_ABSENT: None}
        for index, (before, mark) in enumerate(zip(self.marks, lines.marks, strict=True)):
            if mark != before:
                if mark not in rows:
                    start = lines.starts[index]
                    line = answer[start : answer.find(b"\n", start) + 1 or None]
                    rows[mark] = parse_queue_row(line.decode(errors="replace"))
                yield index, rows[mark]
        known, present = self.without_node | rows, set(lines.marks)
        self.without_node = {mark: row for mark, row in known.items() if row and not row.node and mark in present}
        self.marks = lines.marks


def compare(answer: bytes, known: Mapping[Identity, Listing]) -> tuple[dict[Identity, Lines], list[Identity]]:
    """The batches that have changed, and the held jobs that have our name. It runs off the event loop."""
    found: dict[Identity, Lines] = {}
    by_id: dict[bytes, list[tuple[bytes, array[int], Lines]]] = defaultdict(list)
    for (key, job_id), listing in known.items():
        blank = array("q", [_ABSENT]) * len(listing.marks)
        found[key, job_id] = Lines(blank, blank[:])
        by_id[job_id.encode()].append((key.encode(), listing.marks, found[key, job_id]))
    held: dict[Identity, None] = {}
    may_be_held = b"|JobHeld" in answer
    for line in (stream := BytesIO(answer)):
        if len(fields := line.split(b"|", 2)) < 3:
            continue
        label, tasks, rest = fields
        if may_be_held and b"|JobHeld" in rest and label.isdigit() and (name := _OUR_NAME.search(rest)):
            held[(name[1] or name[2]).decode(), label.decode()] = None
        mark = hash(rest)
        for word, before, lines in by_id.get(label, ()):
            index = int(tasks) if tasks.isdigit() else len(before)
            if index < len(before) and before[index] == mark:
                lines.marks[index] = mark
            elif rest.find(word) >= 0:  # in its name and its folder. An id alone may be from a cluster since rebuilt
                start = stream.tell() - len(line)
                if index < len(before) and not rest.startswith(b"REVOKED|"):
                    lines.marks[index], lines.starts[index] = mark, start
                else:
                    _note(lines, tasks, rest, start)
    return {each: lines for each, lines in found.items() if lines.marks != known[each].marks}, list(held)


def _note(lines: Lines, tasks: bytes, rest: bytes, start: int) -> None:
    """Marks all tasks of a line. A REVOKED line yields to others, and its mark is ~hash so that it is always reread."""
    is_revoked = rest.startswith(b"REVOKED|")
    mark, marks = ~hash(rest) if is_revoked else hash(rest), lines.marks
    for index in task_indices(tasks.decode(errors="replace")):
        if index < len(marks) and not (is_revoked and marks[index]):
            marks[index], lines.starts[index] = mark, start
