"""What a rescue needs to know beforehand. Nothing here changes anything."""

import os
from collections import defaultdict
from collections.abc import Iterable

from asyncrunner.api.diagnose import diagnosed, scheduler_of
from asyncrunner.config.config import Config, routing_of
from asyncrunner.config.destinations import Static
from asyncrunner.config.jobs import check_jobs
from asyncrunner.engine import adopted
from asyncrunner.model.clock import Clock
from asyncrunner.model.errors import InputError
from asyncrunner.model.records import JobRecord, Submission
from asyncrunner.model.spec import Job
from asyncrunner.model.state import JobState
from asyncrunner.policy import chains, lifecycle


async def submissions(
    backend: str, ids: adopted.Ids, config: Config | str | os.PathLike[str] | None = None
) -> dict[str, Submission]:
    """Return how these jobs were submitted, by the id of each job or array task.

    The arguments are as for `diagnose`.
    """
    async with scheduler_of(routing_of(config), backend) as (name, scheduler):
        rescue, jobs = adopted.rescue_of(name, scheduler), await adopted.look_up(name, scheduler, ids)
        return {job.id: each for job, each in zip(jobs, await rescue.submissions(jobs), strict=True)}


async def dry_run_rescue(jobs: Iterable[Job], config: Config | str | os.PathLike[str] | None = None) -> list[JobRecord]:
    """Return the record that each job would have once the rules had judged the failed job that it `rescues`.

    Nothing is submitted or stored. Raises UnknownJob.
    """
    routing, now = routing_of(config), Clock().now()
    by_backend: dict[str, list[JobState]] = defaultdict(list)
    checked = check_jobs(jobs, routing)
    for position, (name, spec) in enumerate(checked):
        if not (spec.rescues and spec.backend):
            raise InputError("it needs `rescues` and `backend`; give the failed job's id and its backend", position)
        destination = next(each for each in routing.route(spec) if isinstance(each, Static))
        job = lifecycle.admitted(name, spec, "", now)
        lifecycle.judged(job, now, chains.Verdict("start"))
        lifecycle.placed(job, now, routing.placement(destination, (), spec))
        by_backend[destination.backend].append(job)
    records: dict[str, JobRecord] = {}
    for backend, placed in by_backend.items():
        async with scheduler_of(routing, backend) as (_, scheduler):
            ids = [str(job.spec.rescues) for job in placed]
            found = {each.id: each for each in await adopted.look_up(backend, scheduler, ids)}
            for job, each in zip(placed, ids, strict=True):
                if each not in found:
                    raise InputError(f"{each!r} is not one job's id as `diagnose` gives it", "rescues")
                adopted.note_details(job.attempt, found[each])
            seen = [(job, found[each].seen) for job, each in zip(placed, ids, strict=True)]
            records |= {record.name: record for record in await diagnosed(scheduler, seen)}
    return [records[name] for name, _ in checked]
