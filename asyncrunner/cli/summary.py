"""Summing up some jobs, of which there may be a million."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Mapping
from typing import Any, Self

import click
from msgspec.structs import replace

from asyncrunner import Job, JobRecord, UnknownJob
from asyncrunner.cli import accounts
from asyncrunner.cli.common import LISTED
from asyncrunner.cli.remote import Place, each_job
from asyncrunner.cli.text import plural, print_json, tally
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.packed import PackedList
from asyncrunner.model.state import LIVE_STATES, STATES, State

_READ_AHEAD = 20_000  # records
_PRUNED = JobRecord(
    name="",
    tool=None,
    state="succeeded",
    reason=None,
    backend=None,
    handler=None,
    submitted_at=0,
    adopted=False,
    job=Job(command=""),
    attempts=[],
)


async def _final_records(
    jobs: JobSource, first: Mapping[str, JobRecord], states: dict[str, Any]
) -> AsyncIterator[JobRecord]:
    """In the order of `states`, which it empties. That is mostly the order of the pages, which are far quicker."""
    is_most = len(states) > LISTED and 50 * len(states) > sum((await jobs.counts()).values())
    ahead: dict[str, JobRecord] = {}
    stored = each_job(jobs)
    for name in list(states):
        while is_most and name not in ahead and len(ahead) < _READ_AHEAD:
            job = await anext(stored, None)
            if job is None:
                break
            if job.name in states:
                ahead[job.name] = job
        state: State | None = states.pop(name)
        try:
            job = ahead.pop(name) if name in ahead else await jobs.get(name)
        except UnknownJob:  # pruned meanwhile
            if state is None:
                continue
            job = replace(first.get(name, _PRUNED), name=name, state=state, reason=None)
        yield job


class Summary:
    """Sums up jobs one by one, and keeps only the first few of each kind."""

    def __init__(self) -> None:
        self.counts = Counter(dict.fromkeys(STATES, 0))
        self.summaries = PackedList(dict[str, Any])
        self._attempts = 0
        self._totals: Counter[str] = Counter()
        self._first: dict[str, list[JobRecord]] = defaultdict(list)

    @classmethod
    async def of(cls, jobs: JobSource, states: dict[str, Any], first: Mapping[str, JobRecord] = {}) -> Self:
        """It empties `states`. Those, and the `first` records, stand in for jobs that are pruned, unless None."""
        summary = cls()
        async for job in _final_records(jobs, first, states):
            summary._add(job)
        return summary

    @property
    def is_success(self) -> bool:
        return self.counts["succeeded"] == self.counts.total()

    def _add(self, job: JobRecord) -> None:
        self.counts[job.state] += 1
        self.summaries.append(accounts.summary(job))
        self._attempts += len(job.attempts)
        kinds = {
            "any": True,
            "troubled": job.state != "succeeded" and job.state not in LIVE_STATES,
            "warned": job.state == "succeeded" and job.reason,
            "resubmitted": len(job.attempts) > 1,
            "paused": job.state == "paused",
        }
        for kind in filter(kinds.get, kinds):
            self._totals[kind] += 1
            if self._totals[kind] <= LISTED:
                self._first[kind].append(job)

    def show(self, place: Place, as_json: bool) -> None:
        if as_json:
            print_json({"counts": dict(self.counts), "jobs": iter(self.summaries)})
            return
        first, total, warned = self._first, self._totals["any"], self._totals["warned"]
        troubled = (first["troubled"] + first["warned"])[:LISTED]
        if troubled:
            click.echo()
            accounts.Listing(troubled).show()
        unlisted = self._totals["troubled"] + warned - len(troubled)
        if unlisted:
            click.echo(f"... and {unlisted:,} more: {place.command_line('status', '--all')}")
        warnings = f" There {'is' if warned == 1 else 'are'} {plural(warned, 'warning')}." if warned else ""
        states = tally(self.counts) or "none"
        click.echo(f"\n{plural(total, 'job')}, {plural(self._attempts, 'attempt')}: {states}.{warnings}")
        for job in (troubled or first["resubmitted"])[:1]:
            click.echo(f"What happened: {place.command_line('explain', job.name)}")
        if total == 1 and any(attempt.started_at for attempt in first["any"][0].attempts):
            click.echo(f"Its output:    {place.command_line('logs', first['any'][0].name)}")
        for job in first["paused"][:1]:
            click.echo(f"To go on:      {place.command_line('retry', job.name)}")
