"""The lines of a queue's files: the runner's orders, and each supervisor's journal."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, TypeVar

from msgspec import DecodeError, Struct, json

T = TypeVar("T")

Verdict = Literal["memory", "walltime", "cancelled", "interrupted", "suspect"]


class _Order(Struct, frozen=True, tag=str.lower):
    key: str  # a batch's, or a supervisor's name


class Run(_Order, frozen=True):
    """Run this batch. A limit or a room of 0 means no limit."""

    size: int
    needs: tuple[int, int]  # cores and MiB that each attempt takes
    memory_mb: int
    walltime_s: int
    room: tuple[int, int]  # of a local supervisor. A bundle knows its own


class Withdraw(_Order, frozen=True):
    """These attempts are not to start."""

    indices: list[int]
    stops: bool  # also stop those that have started


class Finished(_Order, frozen=True):
    """The batch's claims are about to be removed, so a claim that succeeds from now on is void."""


class Dismiss(_Order, frozen=True):
    """The scheduler says that this bundle is gone. If it runs on, on a node that is out of touch, it must stop."""


Order = Run | Withdraw | Finished | Dismiss


class _Entry(Struct, frozen=True, array_like=True, tag=str.lower, gc=False):
    pass


class Opened(_Entry, frozen=True):
    node: str
    scheduler_id: str | None


class Started(_Entry, frozen=True):
    key: str
    index: int
    time: float
    shell: int  # its process id, which is also that of its session


class Unstarted(_Entry, frozen=True):
    """The attempt was claimed, but no command has run. Without a `why`, it had been withdrawn."""

    key: str
    index: int
    why: str | None


class Ended(_Entry, frozen=True):
    """All the attempt's processes are gone."""

    key: str
    index: int
    time: float
    status: int
    verdict: Verdict | None
    peak_mb: int
    cpu_s: float
    notes: str | None  # the text of its exit record, and of its codes. None is unreadable
    codes: str | None
    has_no_stderr: bool


class Late(_Entry, frozen=True):
    """The bundle has too little time left for some attempt, so another bundle is needed."""


class Closed(_Entry, frozen=True):
    """The supervisor will claim no more attempts."""


Entry = Opened | Started | Unstarted | Ended | Late | Closed

ORDERS: json.Decoder[Order] = json.Decoder(Order)
ENTRIES: json.Decoder[Entry] = json.Decoder(Entry)


def encode(orders: list[Order]) -> bytes:
    """Starts with a newline, in case a full disk has cut the last line short."""
    return b"\n" + json.Encoder().encode_lines(orders)


def decode(decoder: json.Decoder[T], lines: bytes) -> Iterator[T]:
    for line in lines.split(b"\n"):
        with suppress(DecodeError):
            yield decoder.decode(line)
