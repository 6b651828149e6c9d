"""Summing up some jobs, of which there may be a million."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Mapping
from typing import Any, Self

from msgspec.structs import replace

from asyncrunner import FailureGroup, Job, JobRecord, UnknownJob
from asyncrunner.cli import accounts, groups, naming
from asyncrunner.cli.common import LISTED
from asyncrunner.cli.text import plural, print_hints, print_json, print_lines, tally
from asyncrunner.handover.place import Place, each_job
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.packed import PackedList
from asyncrunner.model.state import BRAKE_IS_ON, LIVE_STATES, STATES, State

_IN_BRIEF = 10  # jobs that are in no group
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
    """The jobs' records in the order of `states`, which it empties. It reads pages ahead, since `get` is far slower."""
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
        self._summaries = PackedList(dict[str, Any])
        self._attempts = 0
        self._totals: Counter[str] = Counter()
        self._first: dict[str, list[JobRecord]] = defaultdict(list)
        self._groups: list[FailureGroup] = []
        self._wholes: dict[str, int] = {}  # each group's size with other runs' jobs, by its first job of this run
        self._lines: list[str] = []
        self._hints: list[tuple[str, str]] = []

    @classmethod
    async def of(
        cls, jobs: JobSource, states: dict[str, Any], place: Place, first: Mapping[str, JobRecord] = {}
    ) -> Self:
        """Empties `states`.

        A job that was pruned is rebuilt from its state and `first`, or left out if that is None.
        """
        summary = cls()
        if any(state != "succeeded" for state in states.values()):
            own = [(each, [name for name in each.jobs if name in states]) for each in await jobs.failure_groups()]
            summary._wholes = {names[0]: each.count for each, names in own if names}
            kept = (replace(each, count=len(names), jobs=names) for each, names in own if names)
            summary._groups = sorted(kept, key=lambda each: -each.count)
        grouped = {name for each in summary._groups for name in each.jobs}
        async for job in _final_records(jobs, first, states):
            summary._add(job, job.name in grouped)
        await summary._put_in_words(jobs, place)
        return summary

    @property
    def is_success(self) -> bool:
        return self.counts["succeeded"] == self.counts.total()

    def show(self, as_json: bool) -> None:
        if as_json:
            print_json({"counts": dict(self.counts), "jobs": iter(self._summaries), "groups": self._groups})
        else:
            print_lines(iter(self._lines))
            print_hints(self._hints)

    def _add(self, job: JobRecord, is_in_a_group: bool) -> None:
        self.counts[job.state] += 1
        self._summaries.append(accounts.summary(job))
        self._attempts += len(job.attempts)
        kinds = {
            "any": True,
            "troubled": job.state != "succeeded" and job.state not in LIVE_STATES and not is_in_a_group,
            "warned": job.state == "succeeded" and job.reason,
            "resubmitted": len(job.attempts) > 1,
            "braked": job.state == "paused" and (job.reason or "").startswith(BRAKE_IS_ON),
        }
        for kind in filter(kinds.get, kinds):
            self._totals[kind] += 1
            if self._totals[kind] <= _IN_BRIEF:
                self._first[kind].append(job)

    async def _put_in_words(self, jobs: JobSource, place: Place) -> None:
        first, total, warned = self._first, self._totals["any"], self._totals["warned"]
        listing, troubled = accounts.Listing(jobs), (first["troubled"] + first["warned"])[:_IN_BRIEF]
        await listing.add(troubled)
        listed = list(listing.lines())
        if unlisted := self._totals["troubled"] + warned - len(troubled):
            listed.append(f"... and {unlisted:,} more: {place.command_line('status', '--all')}")
        warnings = f" There {'is' if warned == 1 else 'are'} {plural(warned, 'warning')}." if warned else ""
        totals = (
            f"{plural(total, 'job')}, {plural(self._attempts, 'attempt')}: {tally(self.counts) or 'none'}.{warnings}"
        )
        for section in (listed, await groups.lines(jobs, self._groups, place, groups.IN_BRIEF), [totals]):
            self._lines += ["", *section] if section else []
        telling = [each.jobs[0] for each in self._groups[:1]] or [job.name for job in troubled or first["resubmitted"]]
        for name in telling[:1]:
            self._hints.append(("What happened", place.command_line("explain", await naming.to_type(jobs, name))))
        if total == 1 and any(attempt.started_at for attempt in first["any"][0].attempts):
            self._hints.append(
                ("Its output", place.command_line("logs", await naming.to_type(jobs, first["any"][0].name)))
            )
        if tools := dict.fromkeys(job.tool or "" for job in first["braked"]):
            self._hints += [
                ("Once it is mended", place.command_line("retry", options=["--tool", tool])) for tool in tools
            ]
        else:
            self._hints += await groups.hints(jobs, self._groups, place, wholes=self._wholes)
