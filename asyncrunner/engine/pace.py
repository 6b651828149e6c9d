"""Keeping work on many jobs from blocking the event loop."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

JOBS_PER_TURN = 500


class Pace:
    """All stages share one allowance for each turn of the loop. It counts jobs, so that runs can be repeated."""

    def __init__(self) -> None:
        self._spent = 0
        self.bursts = 0  # under way

    async def take(self, jobs: int) -> None:
        """Before working on that many. More than the allowance get a turn to themselves."""
        while self._spent and self._spent + jobs > JOBS_PER_TURN:
            await asyncio.sleep(0)
        if jobs and not self._spent:
            asyncio.get_running_loop().call_soon(self._renew)
        self._spent += jobs

    async def slices(self, items: Sequence[T]) -> AsyncIterator[Sequence[T]]:
        for start in range(0, len(items), JOBS_PER_TURN):
            some = items[start : start + JOBS_PER_TURN]
            await self.take(len(some))
            yield some

    @contextmanager
    def burst(self) -> Iterator[None]:
        """Work that is about to make more jobs ready. Batches wait a moment for its end, so as to be full."""
        self.bursts += 1
        try:
            yield
        finally:
            self.bursts -= 1

    def _renew(self) -> None:
        self._spent = 0
