"""One event loop for the process, on a thread of its own."""

import asyncio
import concurrent.futures.thread  # noqa: F401 (its exit handler must be older than ours)
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_loops: dict[int, asyncio.AbstractEventLoop] = {}  # by process, since a fork takes no thread along
_starting = threading.Lock()


def shared_loop() -> asyncio.AbstractEventLoop:
    with _starting:
        if os.getpid() not in _loops:
            _loops[os.getpid()] = loop = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="asyncrunner", daemon=True).start()
        return _loops[os.getpid()]


def start(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(coroutine, shared_loop())


def run(coroutine: Coroutine[Any, Any, T], timeout: float | None = None) -> T:
    """Runs the coroutine on the shared loop and waits for it. Ctrl-C or the timeout cancels it."""
    future = start(coroutine)
    try:
        return future.result(timeout)
    finally:
        future.cancel()


def at_exit(handler: Callable[[], None]) -> None:
    """Runs earlier than `atexit` handlers, by which time the thread pool that the loop needs accepts no work."""
    threading._register_atexit(handler)  # type: ignore[attr-defined]
