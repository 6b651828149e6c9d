"""Timing and logging the calls to a scheduler, wherever they are made."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from msgspec import Struct

from asyncrunner.model.clock import Clock

log = logging.getLogger("asyncrunner")

LONGEST_SHOWN = 2000  # characters. A command may list thousands of ids

listener: ContextVar[Callable[[float], None] | None] = ContextVar("listener", default=None)  # gets each call's seconds


class Call(Struct):
    """Whoever makes the call fills in how it ended."""

    status: str = "no answer"


@contextmanager
def timed_call(clock: Clock, shown: str | None = None) -> Iterator[Call]:
    """`shown` is logged, so it must have nothing of a job's variables."""
    began, call = clock.monotonic(), Call()
    try:
        yield call
    finally:
        seconds = clock.monotonic() - began
        if hear := listener.get():
            hear(seconds)
        if shown:
            cut = " ..." if len(shown) > LONGEST_SHOWN else ""
            log.debug("%s%s (%s, %.3f s)", shown[:LONGEST_SHOWN], cut, call.status, seconds)
