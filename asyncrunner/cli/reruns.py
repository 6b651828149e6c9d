"""The jobs that a submission has restarted, because they were edited or because they come after a rerun job."""

from collections import defaultdict
from contextlib import suppress

import click

from asyncrunner import Event, JobRecord, UnknownJob
from asyncrunner.handover.place import each_job
from asyncrunner.model.after import keys_in, keys_of
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.printable import printable
from asyncrunner.model.state import LIVE_STATES, RUNNING_IT, State

_NAMED = 5


async def rerun_dependants(jobs: JobSource, own: dict[str, State], rerun: list[str]) -> dict[str, State]:
    """The states of the jobs that restart because they come after one in `rerun`, except those in `own`."""
    if not rerun:
        return {}
    found = {job.name: job for job in await _records(jobs, [name for name in rerun if name not in own])}
    # An unfinished dependant restarts too, but no event shows that.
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


async def reruns_since(jobs: JobSource, after: int) -> list[Event]:
    """`after` is the last event before the submission."""
    reruns, last = [], await jobs.last_event_id()
    if 0 < after < last:
        async for event in jobs.events(after):
            if event.state == "waiting" and (event.attempt or RUNNING_IT in (event.reason or "")) and not event.cause:
                reruns.append(event)
            if event.id >= last:
                break
    return reruns


async def say_what_has_changed(jobs: JobSource, reruns: list[Event], to_stderr: bool) -> None:
    changed = [(each.name, each.reason or "") for each in reruns if RUNNING_IT in (each.reason or "")]
    display_names = await jobs.display_names(name for name, _ in changed[:_NAMED])
    for name, reason in changed[:_NAMED]:
        click.echo(printable(f"{display_names[name]} {reason.removeprefix('it ')}"), err=to_stderr)
    if changed[_NAMED:]:
        click.echo(f"... and {len(changed) - _NAMED:,} more", err=to_stderr)


async def _records(jobs: JobSource, names: list[str]) -> list[JobRecord]:
    records = []
    for name in names:
        with suppress(UnknownJob):  # pruned meanwhile
            records.append(await jobs.get(name))
    return records
