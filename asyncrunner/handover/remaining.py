"""Cheap, repeated checks of whether some jobs are finished or blocked."""

from collections.abc import Container
from contextlib import suppress

from asyncrunner import BackendHealth, UnknownJob
from asyncrunner.handover.place import each_job
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.state import LIVE_STATES


async def count_live(jobs: JobSource) -> int:
    counts = await jobs.counts()
    return sum(counts[state] for state in LIVE_STATES)


def problem_of(backend: BackendHealth) -> str:
    return f"backend {backend.name}: {backend.problem}"


class Remaining:
    """Watches the jobs with these names, or all jobs if there are no names."""

    def __init__(self, names: Container[str] | None = None) -> None:
        self._names = names
        self._going_on: str | None = None  # a job last seen in progress. Checking it first saves a search

    async def is_over(self, jobs: JobSource) -> bool:
        return await self._waiting_for(jobs, ()) is not None

    async def blocking_backends(self, jobs: JobSource) -> list[BackendHealth]:
        """The broken backends, if every remaining job waits for one of them to be repaired."""
        broken = {health.name: health for health in await jobs.backends() if health.needs_repair}
        needed = await self._waiting_for(jobs, broken) if broken else None
        return [health for name, health in broken.items() if name in (needed or ())]

    async def _waiting_for(self, jobs: JobSource, broken: Container[str | None]) -> set[str | None] | None:
        """The broken backends that live jobs need, or None if some job can still make progress."""
        if self._going_on:
            with suppress(UnknownJob):
                job = await jobs.get(self._going_on)
                if job.state in LIVE_STATES and job.backend not in broken:
                    return None
        needed = set()
        async for job in each_job(jobs, oldest_first=False, state=LIVE_STATES):
            if self._names is None or job.name in self._names:
                if job.backend not in broken:
                    self._going_on = job.name
                    return None
                needed.add(job.backend)
        return needed
