"""Keeping work on many jobs from blocking the event loop."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

JOBS_PER_TURN = 500


class Pace:
    """Limits the jobs that all stages handle in one turn of the loop. Counting jobs, not time, is deterministic."""

    def __init__(self) -> None:
        self._spent = 0
        self.bursts = 0  # under way

    async def take(self, jobs: int) -> None:
        """Await this before handling that many jobs. More than JOBS_PER_TURN get a turn to themselves."""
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
        """Marks work that is about to make more jobs ready. The batch stage waits briefly, to fill its batches."""
        self.bursts += 1
        try:
            yield
        finally:
            self.bursts -= 1

    def _renew(self) -> None:
        self._spent = 0
