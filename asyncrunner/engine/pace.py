"""Keeping work on many jobs from blocking the event loop."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

JOBS_PER_TURN = 500


class Pace:
    """All workers share one allowance for each turn of the loop. It counts jobs, so that runs can be repeated."""

    def __init__(self) -> None:
        self._spent = 0
        self.bursts = 0  # under way. Each is about to make more jobs ready

    async def take(self, jobs: int) -> None:
        """Before working on that many. More than the allowance get a turn to themselves."""
        while self._spent and self._spent + jobs > JOBS_PER_TURN:
            await asyncio.sleep(0)
        if jobs and not self._spent:
            asyncio.get_running_loop().call_soon(self._renew)
        self._spent += jobs

    async def take_some(self, jobs: int) -> int:
        """As many of them as one turn allows."""
        await self.take(some := min(jobs, JOBS_PER_TURN))
        return some

    async def each(self, items: Sequence[T], work: Callable[[T], object]) -> None:
        """A burst. Dispatchers wait for its end, so that their batches are full."""
        self.bursts += 1
        try:
            for start in range(0, len(items), JOBS_PER_TURN):
                await self.take(len(some := items[start : start + JOBS_PER_TURN]))
                for item in some:
                    work(item)
        finally:
            self.bursts -= 1

    def _renew(self) -> None:
        self._spent = 0
