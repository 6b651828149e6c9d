"""Reading attempts' logs on this machine, and searching them. Each log has a time limit of its own."""

import asyncio
import errno
import math
import os
import threading
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any, TypeVar

import aiofiles
import aiofiles.os

from asyncrunner.backends.base import LogFile, Shrunk, Unreachable, cancel_all
from asyncrunner.backends.hanging import Turns, in_a_thread
from asyncrunner.diagnosis import scanner
from asyncrunner.diagnosis.scanner import Clues

FIRST_LOOK = 64 * 1024
TIME_LIMIT = 30  # seconds
QUICK_HERE = 0.5  # seconds for which logs that are read together wait for one another
MOST_HUNG = 256  # threads under one mount. Many more would use up the user's limit on processes
TOO_SLOW = Clues(why_unread="it could not be read in time")

T = TypeVar("T")


async def as_they_are_read(reads: Iterable[Coroutine[Any, Any, Clues]]) -> AsyncGenerator[tuple[int, Clues], None]:
    """With their positions. A read may raise TimeoutError."""

    async def numbered(position: int, read: Awaitable[Clues]) -> tuple[int, Clues]:
        try:
            return position, await read
        except TimeoutError:
            return position, TOO_SLOW

    begun = list(map(asyncio.create_task, reads))
    tasks = [asyncio.create_task(numbered(*each)) for each in enumerate(begun)]
    try:
        for task in asyncio.as_completed(tasks):
            yield await task
    finally:
        await cancel_all([*begun, *tasks])


class Searches:
    """Runs searches on threads. Small logs take turns apart from large ones, so they never wait for those."""

    def __init__(self) -> None:
        self._small, self._large = Turns(4, 0.1), Turns(2, 2)

    async def run(self, search: Callable[[], T], is_large: bool = False) -> T:
        """Raises TimeoutError."""
        async with (self._large if is_large else self._small).take():
            return await in_a_thread(search, TIME_LIMIT)

    async def of_text(self, file: LogFile, text: bytes) -> Clues:
        return await self.run(lambda: scanner.inspect_bytes(text, file.at_least, file.markers), len(text) > FIRST_LOOK)


class LocalLogs:
    """Logs on this machine."""

    def __init__(self, workdir: Path | None = None) -> None:
        """With a `workdir`, a batch's log is also looked for there: the folder above it may have been renamed."""
        self._workdir = workdir
        self._searches = Searches()
        self._together = Turns(1, QUICK_HERE)
        self._threads: dict[tuple[str, ...], set[int]] = defaultdict(set)  # by the start of their logs' paths

    async def inspect(self, logs: Sequence[LogFile]) -> AsyncGenerator[tuple[int, Clues], None]:
        """One thread for all of them is twice as quick. Those that it has not done in time get a thread each."""
        left = deque(logs)
        found: list[Clues | None] = []

        def search_all() -> None:
            with suppress(IndexError):
                while True:
                    found.append(self._search(left.popleft(), math.inf))

        with suppress(TimeoutError):
            async with self._together.take():
                await in_a_thread(search_all, QUICK_HERE)
        left.clear()
        done = len(found)
        for position in range(done):
            yield position, found[position] or Clues()
        async with aclosing(as_they_are_read(map(self.inspect_one, logs[done:]))) as results:
            async for position, clues in results:
                yield done + position, clues

    async def inspect_one(self, file: LogFile) -> Clues:
        """Raises TimeoutError."""
        clues = await self._searches.run(lambda: self._search(file, FIRST_LOOK))
        return clues or await self._searches.run(lambda: self._search(file, math.inf), is_large=True) or Clues()

    def _search(self, file: LogFile, largest: float) -> Clues | None:
        threads = self._threads[Path(file.path).parts[:3]]
        if len(threads) >= MOST_HUNG:
            raise TimeoutError
        threads.add(threading.get_ident())
        try:
            return _inspect_here(file, self._moved(file.path), largest)
        finally:
            threads.discard(threading.get_ident())

    async def find(self, path: str) -> str | None:
        """Where it is now, if it is a file."""
        try:
            return await in_a_thread(lambda: next(filter(os.path.isfile, [self._moved(path)]), None), TIME_LIMIT)
        except TimeoutError:
            raise Unreachable(f"{path} could not be read in time; is its file server down?") from None

    def _moved(self, path: str) -> str:
        if not self._workdir or os.path.exists(path):
            return path
        moved = self._workdir.joinpath(*Path(path).parts[-2:])
        return str(moved) if os.path.exists(moved) else path

    async def read(self, path: str, offset: int) -> AsyncIterator[bytes]:
        found = await self.find(path)
        if found is None:
            raise FileNotFoundError(path)
        async with aiofiles.open(found, "rb") as file:
            if await file.seek(0, os.SEEK_END) < offset:
                raise Shrunk
            await file.seek(offset)
            while chunk := await file.read(2**18):
                yield chunk

    async def size(self, path: str) -> int:
        found = await self.find(path)
        if found is None:
            raise FileNotFoundError(path)
        return await aiofiles.os.path.getsize(found)


def _inspect_here(file: LogFile, path: str, largest: float) -> Clues | None:
    """None if it is larger than that."""
    try:
        if file.not_older_than and os.path.getmtime(path) < os.path.getmtime(file.not_older_than):
            return Clues()
        is_too_large = largest < math.inf and os.path.getsize(path) > largest
        return None if is_too_large else scanner.inspect_file(path, file.at_least, file.markers)
    except OSError as error:
        return Clues(is_missing=error.errno in (errno.ENOENT, errno.ESTALE, errno.EIO))
