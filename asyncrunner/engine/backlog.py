"""A queue of waiting jobs, of which only the front is in memory."""

from array import array
from collections import deque
from collections.abc import AsyncIterator, Iterable, Sequence

from asyncrunner.engine.live_jobs import LiveJobs
from asyncrunner.model.state import LIVE_STATES, WAITING, JobState
from asyncrunner.store.store import Store

PAGE = 500  # jobs read from the store at once


async def load(live: LiveJobs, store: Store, ids: Sequence[int]) -> list[JobState]:
    """The jobs with these ids that are live, from memory where possible. The caller holds `live.loading`."""
    found = (live.jobs.get(job.name, job) for job in await store.jobs_numbered(ids))
    return [job for job in found if job.state in LIVE_STATES]


class Backlog:
    """Each job that waits for a slot is in at least one backlog, or in `LiveJobs.news`.

    A job that is cancelled or changed stays in its queue, and may join another. So no queue is ever searched, and
    whoever takes a job checks that it still belongs.
    """

    def __init__(self, live: LiveJobs, store: Store, ids: Iterable[int] = ()) -> None:
        self._live = live
        self._store = store
        self._front: deque[JobState] = deque()
        self._rest = array("q", ids)

    def __len__(self) -> int:
        return len(self._front) + len(self._rest)

    def add(self, job: JobState, needed_soon: int = 0) -> None:
        """The first `needed_soon` jobs and one more page stay in memory. Of later jobs only the id is kept."""
        if self._rest or len(self._front) >= needed_soon + PAGE:
            self._rest.append(job.id)
            self._live.leave_in_store(job)
        else:
            self._front.append(job)

    def add_in_memory(self, job: JobState) -> None:
        """The job goes ahead of those that are left in the store."""
        self._front.append(job)

    def swap_with(self, other: "Backlog") -> None:
        self._front, other._front, self._rest, other._rest = other._front, self._front, other._rest, self._rest

    async def take(self, most: int) -> list[JobState]:
        """The jobs are charged to this turn of the event loop, so handle them before the next `await`."""
        if self._rest and not self._front:
            await self._read_page()
        await self._live.pace.take(min(most, len(self._front), PAGE))
        in_memory, taken = self._live.jobs, [self._front.popleft() for _ in range(min(most, len(self._front), PAGE))]
        return [job for job in taken if in_memory.get(job.name) is job]

    async def first(self, count: int) -> AsyncIterator[list[JobState]]:
        """Takes the first `count` jobs, a page at a time. Jobs that are added meanwhile stay."""
        while count > 0 and self:
            if not self._front:
                count -= await self._read_page()
            else:
                count -= (most := min(count, len(self._front), PAGE))
                yield await self.take(most)

    async def _read_page(self) -> int:
        """Returns how many of the page's jobs no longer wait."""
        async with self._live.loading:
            front, rest = self._front, self._rest  # which may be swapped away meanwhile
            ids, before = rest[:PAGE], len(front)
            for job in await load(self._live, self._store, ids):
                if job.step in WAITING and job.handler == self._store.handler:  # else another handler has it now
                    self._live.jobs[job.name] = job
                    front.append(job)
            del rest[: len(ids)]
        return len(ids) - (len(front) - before)
