"""Timing the calls to a scheduler, wherever they are made, for whichever task has asked to hear of them."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

listener: ContextVar[Callable[[float], None] | None] = ContextVar("listener", default=None)  # of seconds


@contextmanager
def timed_call() -> Iterator[None]:
    began = time.monotonic()
    try:
        yield
    finally:
        if hear := listener.get():
            hear(time.monotonic() - began)
