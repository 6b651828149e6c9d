"""The jobs that a submission has set going again because they come after one that it reruns."""

from collections import defaultdict
from contextlib import suppress

from asyncrunner import JobRecord, UnknownJob
from asyncrunner.cli.remote import each_job
from asyncrunner.model.after import keys_in, keys_of
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.state import LIVE_STATES, State


async def rerun_dependants(jobs: JobSource, own: dict[str, State], after: int) -> dict[str, State]:
    """Those that are not among its `own`. `after` is the last event before it."""
    if not (rerun := await _rerun_since(jobs, after)):
        return {}
    found = {job.name: job for job in await _records(jobs, [name for name in rerun if name not in own])}
    # One that had not finished is begun anew as well, without an event to show it.
    waiting_on: dict[str, list[JobRecord]] = defaultdict(list)
    async for job in each_job(jobs, state=LIVE_STATES):
        for key in keys_in(job.job.after or ()) if job.name not in own else ():
            waiting_on[key].append(job)
    causes = await _records(jobs, rerun) if waiting_on else []
    while causes:
        job = causes.pop()
        for key in keys_of(job.name, job.tool, job.job.array):
            causes += (dependants := waiting_on.pop(key, []))
            found |= {each.name: each for each in dependants}
    return {name: job.state for name, job in found.items() if job.job.after}


async def _rerun_since(jobs: JobSource, after: int) -> list[str]:
    names, last = [], await jobs.last_event_id()
    if 0 < after < last:
        async for event in jobs.events(after):
            if event.state == "waiting" and event.attempt and not event.cause:
                names.append(event.name)
            if event.id >= last:
                break
    return names


async def _records(jobs: JobSource, names: list[str]) -> list[JobRecord]:
    records = []
    for name in names:
        with suppress(UnknownJob):  # pruned meanwhile
            records.append(await jobs.get(name))
    return records
