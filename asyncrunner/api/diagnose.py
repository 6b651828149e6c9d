"""What became of a scheduler's jobs that were submitted by other means."""

import os
from pathlib import Path

from asyncrunner import backends
from asyncrunner.config.config import Config, routing_of
from asyncrunner.engine import adopted
from asyncrunner.engine.live_jobs import LiveJobs, NoJournal
from asyncrunner.engine.stages.diagnose import JOBS_AT_ONCE, diagnosis_of, read_logs
from asyncrunner.engine.stages.poll import apply_observation
from asyncrunner.model.clock import Clock
from asyncrunner.model.portions import portions
from asyncrunner.model.records import JobRecord, record_of
from asyncrunner.model.state import Step
from asyncrunner.policy import lifecycle


async def diagnose(
    backend: str, ids: adopted.Ids, config: Config | str | os.PathLike[str] | None = None
) -> list[JobRecord]:
    """What became of these jobs of a scheduler, and why. It changes nothing, and needs no state folder.

    `backend` is a name in the config, or a type. An array's id gives a record for each member. Raises UnknownJob.
    """
    name, settings = routing_of(config).backend(backend)
    live = LiveJobs(NoJournal(), Clock())
    scheduler = backends.create(settings, Path(), live.clock)
    try:
        found = await adopted.find(name, scheduler, ids, live.clock.now())
        for job, seen in found:
            apply_observation(live, job, seen, sampling_s=0)
        for ended in portions((job for job, _ in found if job.step is Step.DIAGNOSE), JOBS_AT_ONCE):
            async for job, clues in read_logs(scheduler, ended):
                live.apply(job, lifecycle.diagnosed, diagnosis_of(job, clues))
        return [record_of(job) for job, _ in found]
    finally:
        await scheduler.close()
