"""Reading the event log's text. Bodies vary by version, so each fact is searched for and may be absent."""

import re
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from enum import IntEnum
from operator import mul

from msgspec import Struct

from asyncrunner.model.resources import Resources

_END = b"\n...\n"
_HEADER = re.compile(rb"^(\d{3}) \((\d+)\.(\d+)\.\d+\) (\S+[ T]\d\d:\S+) ", re.M)
_DATE = re.compile(r"(?:(\d{4})-)?(\d\d)[-/](\d\d)[ T](\d\d):(\d\d):(\d\d(?:\.\d+)?)(Z?)")
_CPU_TIME = r"(\d{1,9}) (\d\d):(\d\d):(\d\d)"  # days first
LAST_KNOWN_EVENT = 46


class Kind(IntEnum):
    """The numbers of the events that we read."""

    SUBMITTED = 0
    EXECUTING = 1
    EVICTED = 4
    TERMINATED = 5
    SIZE = 6
    SHADOW_FAILED = 7
    ABORTED = 9
    HELD = 12
    RELEASED = 13
    REMOTE_ERROR = 21
    RECONNECTION_FAILED = 24


class Event(Struct, frozen=True, gc=False):
    """One entry of the log."""

    kind: int
    cluster: str
    proc: int
    stamp: str
    body: str
    end: int  # the offset just after it

    def time(self, utc_offset: int, now: float) -> float | None:
        """A stamp may lack its zone, which is the submit host's, and even its year."""
        if not (match := _DATE.fullmatch(self.stamp)):
            return None
        this_year, (month, day, hour, minute) = time.gmtime(now).tm_year, map(int, match.groups()[1:5])
        for year in [int(match[1])] if match[1] else [this_year + 1, this_year, this_year - 1]:
            try:
                moment = datetime(year, month, day, hour, minute, tzinfo=UTC).timestamp() + float(match[6])
            except ValueError:
                continue
            if match[1] or moment < now + 86400:
                return moment - (0 if match[7] else utc_offset)
        return None

    @property
    def reason(self) -> str:
        """The first line below the heading."""
        lines = (line.strip() for line in self.body.split("\n")[1:])
        return next((line for line in lines if line), "")

    @property
    def codes(self) -> tuple[int, int]:
        match = re.search(r"\bCode (-?\d+) Subcode (-?\d+)\s*$", self.body, re.M)
        return (int(match[1]), int(match[2])) if match else (0, 0)

    @property
    def exit_code(self) -> int | None:
        match = re.search(r"termination \((return value|signal) (\d+)\)", self.body)
        return match and int(match[2]) + (128 if match[1] == "signal" else 0)

    @property
    def node(self) -> str | None:
        match = re.search(r"SlotName: \S*@(\S+)", self.body) or re.search(r"[?&]alias=([^&>]+)", self.body)
        match = match or re.search(r"on host: <?([^:?>\s]+)", self.body)
        return match and match[1]

    @property
    def memory_used(self) -> int:
        """MiB, or 0. In the table, a row with only two numbers has no usage."""
        match = re.search(r"(\d+) +- +MemoryUsage|Memory \(MB\) +: +(\d+) +\d+ +\d+", self.body)
        return int(match[1] or match[2]) if match else 0

    @property
    def cpu_s(self) -> int:
        """CPU seconds of the run that this event ends, or 0."""
        match = re.search(rf"Usr {_CPU_TIME}, Sys {_CPU_TIME} +- +Run Remote Usage", self.body)
        return sum(map(mul, map(int, match.groups()), (86400, 3600, 60, 1) * 2)) if match else 0

    @property
    def granted(self) -> Resources | None:
        """The slot's size, which is the real limit."""
        cores, memory, disk = (
            re.search(rf"^\s*{name}(?: = |(?: \(.B\))? +:.* )(\d+) *$", self.body, re.M)
            for name in ("Cpus", "Memory", "Disk")
        )
        return memory and Resources(
            cores=cores and int(cores[1]), memory_mb=int(memory[1]), disk_mb=disk and -(-int(disk[1]) // 1024)
        )


def whole_part(data: bytes) -> int:
    """The length of the complete events in `data`. The rest is still being written."""
    end = data.rfind(_END)
    return 0 if end < 0 else end + len(_END)


def parse(data: bytes, offset: int) -> Iterator[Event]:
    """The whole events in what was read from `offset`, which may be in the middle of one."""
    *blocks, _ = data.split(_END)
    for block in blocks:
        offset += len(block) + len(_END)
        # The last heading: a writer that died may have left half an event before it.
        for match in list(_HEADER.finditer(block))[-1:]:
            body = block[match.end() :].decode(errors="replace")
            yield Event(
                int(match[1]), str(int(match[2])), int(match[3]), match[4].decode(errors="replace"), body, offset
            )
