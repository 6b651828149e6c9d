"""Holds the jobs that have an `after`, until their predecessors let them start."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

from asyncrunner.engine.backlog import PAGE, Backlog
from asyncrunner.engine.live_jobs import LiveJobs
from asyncrunner.engine.worker import Worker
from asyncrunner.model.after import keys_in, keys_of, parse_entry
from asyncrunner.model.portions import portions
from asyncrunner.model.state import JobState, State, Step
from asyncrunner.policy import chains, lifecycle
from asyncrunner.store import chains as queries
from asyncrunner.store.store import Store

K = TypeVar("K")

LOOK_S = 1  # between looks at predecessors that other handlers may have

After = tuple[str, ...]
Alarm = tuple[str, State]  # a key, and a state that pauses a group if any job of that key is in it


class _Group:
    """The jobs that have the same `after`."""

    def __init__(self, after: After, jobs: Backlog) -> None:
        self.after = after
        self.keys = keys_in(after)
        self.jobs = jobs
        self.awaited: str | None = None  # a predecessor that was live at the last look

    @property
    def alarms(self) -> set[Alarm]:
        return {(key, state) for need, key in map(parse_entry, self.after) for state in chains.pausing_states(need)}


class AfterStage(Worker):
    """Asks the store about a group only when a predecessor pauses it, or when its awaited predecessor ends or pauses.

    The awaited predecessor is among the newest, so a job that comes after 100,000 others is checked only a few times.
    """

    def __init__(self, live: LiveJobs, store: Store) -> None:
        super().__init__(live)
        self._store = store
        self._groups: dict[After, _Group] = {}
        self._by_alarm: dict[Alarm, set[_Group]] = defaultdict(set)
        self._by_awaited: dict[str, set[_Group]] = defaultdict(set)
        self._gone_during_look: set[str] | None = None
        self._due: dict[_Group, None] = {}
        self._next_look = 0.0

    def take(self, jobs: Iterable[JobState]) -> None:
        for job in jobs:
            after = tuple(job.spec.after or ())
            if (group := self._groups.get(after)) is None:
                group = self._groups[after] = _Group(after, Backlog(self._live, self._store))
                for alarm in group.alarms:
                    self._by_alarm[alarm].add(group)
            group.jobs.add(job)
            self._note_due(group)

    def note_gone(self, jobs: Iterable[JobState]) -> None:
        """Takes jobs that have ended or paused, or have left their tool or array."""
        for job in jobs if self._groups else ():
            if self._gone_during_look is not None:
                self._gone_during_look.add(job.name)
            for group in self._by_awaited.get(job.name, ()):
                self._note_due(group)
            for key in keys_of(job.name, job.tool, job.array):
                for group in self._by_alarm.get((key, job.state), ()):
                    self._note_due(group)

    def _note_due(self, group: _Group) -> None:
        self._due[group] = None
        self.wake()

    async def turn(self) -> float | None:
        start = self._clock.monotonic()
        if is_polling := self._store.handler is not None and start >= self._next_look:
            self._due |= dict.fromkeys(self._groups.values())
        with self._live.pace.burst():
            for groups in portions(list(self._due), PAGE):
                async with self._live.judging_chains:
                    await self._look_at(groups)
        if is_polling:  # so that polling takes at most a tenth of the time
            self._next_look = start + max(LOOK_S, 10 * (self._clock.monotonic() - start))
        return self._next_look - self._clock.monotonic() if self._store.handler and self._groups else None

    async def _look_at(self, groups: tuple[_Group, ...]) -> None:
        # A job that joins a group from now on may have predecessors that this look does not show.
        sizes = {group: len(group.jobs) for group in groups}
        for group in groups:
            if group.awaited:
                _unlist(self._by_awaited, group.awaited, group)
            group.awaited = None
            del self._due[group]
        self._gone_during_look = set()
        try:
            members = await self._store.ask(queries.members, {key for group in groups for key in group.keys})
            for group in groups:
                verdict = chains.judge(group.after, members)
                if verdict.action == "wait":
                    group.awaited = verdict.text
                    self._by_awaited[group.awaited].add(group)
                    if group.awaited in self._gone_during_look:
                        self._note_due(group)
                else:
                    await self._pass_on(group, sizes[group], verdict)
        except Exception:
            self._due |= {group: None for group in groups if group.jobs}
            raise
        finally:
            self._gone_during_look = None

    async def _pass_on(self, group: _Group, count: int, verdict: chains.Verdict) -> None:
        def judge(job: JobState) -> None:
            if job.step is Step.AFTER and tuple(job.spec.after or ()) == group.after:
                self._live.apply(job, lifecycle.judged, verdict)

        async for jobs in group.jobs.first(count):
            self._live.for_each(jobs, judge)
        if not group.jobs:
            del self._groups[group.after]
            for alarm in group.alarms:
                _unlist(self._by_alarm, alarm, group)
            self._due.pop(group, None)


def _unlist(index: dict[K, set[_Group]], key: K, group: _Group) -> None:
    index[key].remove(group)
    if not index[key]:
        del index[key]
