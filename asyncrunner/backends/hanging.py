"""Running work that may hang, as on a dead mount."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor, Future
from contextlib import ExitStack, asynccontextmanager
from typing import Any, TypeVar

T = TypeVar("T")


class _Daemons(Executor):
    """A new thread for each call. A pool's threads would be used up by hung calls, and waited for at exit."""

    def __init__(self, name: str) -> None:
        self._name = name

    def submit(self, work: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        result: Future[T] = Future()
        result.set_running_or_notify_cancel()

        def run() -> None:
            try:
                result.set_result(work(*arguments, **options))
            except BaseException as error:
                result.set_exception(error)

        threading.Thread(target=run, name=self._name, daemon=True).start()
        return result


async def in_a_thread(work: Callable[[], T], seconds: float | None, name: str = "asyncrunner-files") -> T:
    """Raises TimeoutError after that long, and leaves the thread behind."""
    async with asyncio.timeout(seconds):
        return await asyncio.get_running_loop().run_in_executor(_Daemons(name), work)


class Turns:
    """A semaphore whose places are freed after `seconds`, even if their holders still work."""

    def __init__(self, at_once: int, seconds: float) -> None:
        self._places = asyncio.Semaphore(at_once)
        self._seconds = seconds

    @asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        await self._places.acquire()
        with ExitStack() as place:
            place.callback(self._places.release)
            place.callback(asyncio.get_running_loop().call_later(self._seconds, place.close).cancel)
            yield
