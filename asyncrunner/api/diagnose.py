"""What became of a scheduler's jobs that were submitted by other means."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from asyncrunner import backends
from asyncrunner.api import logins
from asyncrunner.backends.base import Backend, Observation
from asyncrunner.config.config import Config, routing_of
from asyncrunner.config.routing import Routing
from asyncrunner.engine import adopted
from asyncrunner.engine.live_jobs import LiveJobs, NoJournal
from asyncrunner.engine.stages.diagnose import JOBS_AT_ONCE, diagnosis_of, read_logs
from asyncrunner.engine.stages.poll import apply_observation
from asyncrunner.model.clock import Clock
from asyncrunner.model.portions import portions
from asyncrunner.model.records import JobRecord, record_of
from asyncrunner.model.state import JobState, Step
from asyncrunner.policy import lifecycle


async def diagnose(
    backend: str, ids: adopted.Ids, config: Config | str | os.PathLike[str] | None = None
) -> list[JobRecord]:
    """Say how jobs that were submitted without asyncrunner ended, and why.

    For example, `await diagnose("slurm", 12345)`. `backend` is a type, or a backend's name in the config. An array's id
    gives a record for each task. It changes nothing, and needs no state folder.

    Raises UnknownJob for an id that the scheduler does not know.
    """
    async with scheduler_of(routing_of(config), backend) as (name, scheduler):
        return await diagnosed(scheduler, await adopted.find(name, scheduler, ids, Clock().now()))


async def diagnose_since(
    backend: str, since: float, config: Config | str | os.PathLike[str] | None = None
) -> list[JobRecord]:
    """Like `diagnose`, for all your jobs that had not ended by `since`, in seconds since the epoch.

    Jobs that asyncrunner submitted are left out.
    """
    async with scheduler_of(routing_of(config), backend) as (name, scheduler):
        found = await adopted.rescue_of(name, scheduler).recent(since, now := Clock().now())
        return await diagnosed(scheduler, adopted.as_adopted(name, found, now))


@asynccontextmanager
async def scheduler_of(routing: Routing, backend: str) -> AsyncIterator[tuple[str, Backend]]:
    name, settings = routing.backend(backend)
    await logins.offer({name: settings})
    scheduler = backends.create(settings, Path(), Clock())
    try:
        yield name, scheduler
    finally:
        await scheduler.close()


async def diagnosed(scheduler: Backend, found: Sequence[tuple[JobState, Observation]]) -> list[JobRecord]:
    live = LiveJobs(NoJournal(), Clock())
    for job, seen in found:
        apply_observation(live, job, seen, sampling_s=0)
    for ended in portions((job for job, _ in found if job.step is Step.DIAGNOSE), JOBS_AT_ONCE):
        async for job, clues in read_logs(scheduler, ended):
            live.apply(job, lifecycle.diagnosed, diagnosis_of(scheduler, job, clues))
    return [record_of(job) for job, _ in found]
