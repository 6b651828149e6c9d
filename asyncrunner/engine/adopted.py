"""Jobs that were submitted by other means. Each becomes a job with one attempt, and is never resubmitted."""

import re
from collections.abc import Iterable

from asyncrunner.backends.base import Backend, Ended, Foreign, ForeignJob, Observation, Queued, Unreachable
from asyncrunner.backends.tracker import Tracker
from asyncrunner.model.clock import Clock
from asyncrunner.model.errors import InputError, UnknownJob
from asyncrunner.model.outcome import Evidence, Outcome
from asyncrunner.model.placement import Placement, ResolvedDestination
from asyncrunner.model.spec import Job
from asyncrunner.model.state import AttemptState, Files, JobState, Step
from asyncrunner.policy import lifecycle

Ids = str | int | Iterable[str | int]

LOST = 60  # seconds for which the scheduler must answer without knowing a job
MAY_COME_BACK = 30  # seconds: such jobs usually have the scheduler's own restarts on
REMOVAL_POLL = 1
_COMMA = re.compile(r",(?![^\[]*\])")  # but not within `12_[1,3]`
_VANISHED = Ended(Outcome(cause="lost", evidence=(Evidence("scheduler", "it no longer knows the job"),)))


async def find(name: str, backend: Backend, ids: Ids, now: float) -> list[tuple[JobState, Observation]]:
    """Each as a job that has just been adopted, with what was seen of it."""
    if backend.foreign is None:
        raise InputError(f"the backend {name!r} has no jobs but asyncrunner's own; name a scheduler")
    listed = [
        part.strip() for each in ([ids] if isinstance(ids, str | int) else ids) for part in _COMMA.split(str(each))
    ]
    found = await backend.foreign.look_up(listed) if listed else {}
    for each in listed:
        if not found.get(each):
            raise UnknownJob(each, f"{name} knows no job {each}; check the id, though an old job may be forgotten")
    placement = Placement(ResolvedDestination(name=name, backend=name, rules=(), max_attempts=1))
    distinct = {job.id: job for each in listed for job in found[each]}
    return [(_as_ours(job, placement, now), job.seen) for job in distinct.values()]


def _as_ours(job: ForeignJob, placement: Placement, now: float) -> JobState:
    name = f"{placement.destination.backend}-{job.id}"
    attempt = AttemptState(
        number=1,
        placement=placement,
        request=job.request,
        own_files=_files(job),
        own_id=job.id,
        queued_at=job.submitted_at,
    )
    spec = Job(name=name, command=job.command, labels={"name": job.name} if job.name else {})
    return lifecycle.adopted(name, spec, attempt, now)


def _files(job: ForeignJob) -> Files:
    return Files(folder="", cwd="", stdout=job.stdout, stderr=job.stderr)


class AdoptedAttempts:
    """Gives the poll stage the same observations of these as a backend gives of its batches."""

    def __init__(self, foreign: Foreign, clock: Clock) -> None:
        self._foreign = foreign
        self._clock = clock
        self._jobs: dict[str, JobState] = {}  # by the scheduler's id
        self._doubts: Tracker[str] = Tracker(clock)
        self._next_poll = 0.0

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def wait(self) -> float:
        """Seconds until the next poll."""
        return self._next_poll - self._clock.monotonic()

    def add(self, job: JobState) -> None:
        assert job.attempt.external_id
        self._jobs[job.attempt.external_id] = job
        self._next_poll = 0

    async def poll(self) -> list[tuple[JobState, Observation]]:
        ids, changes = list(self._jobs), []
        self._next_poll = self._clock.monotonic() + self._foreign.poll_interval
        try:
            found = await self._foreign.look_up(ids)
        except Unreachable:
            self._doubts.restart()
            raise
        for each in ids:
            job = self._jobs[each]
            theirs = next((other for other in found.get(each, ()) if other.id == each), None)
            seen, patience = _judged(job, theirs)
            if isinstance(seen, Ended):
                if job.step is Step.WATCH and self._doubts.waited(each) < patience:
                    continue
                del self._jobs[each]
            self._doubts.forget(each)
            changes.append((job, seen))
        return changes

    async def remove_cancelled(self) -> None:
        doomed = [each for each, job in self._jobs.items() if job.step is Step.REMOVE]
        if doomed:
            self._next_poll = min(self._next_poll, self._clock.monotonic() + REMOVAL_POLL)
            await self._foreign.cancel(doomed)


def _judged(job: JobState, theirs: ForeignJob | None) -> tuple[Observation, float]:
    """What was seen, and for how many seconds an end must be seen before it is believed."""
    if theirs is None:
        return _VANISHED, LOST
    if theirs.stderr:  # a log's name may have the node's in it
        job.attempt.own_files = _files(theirs)
    if not isinstance(theirs.seen, Ended):
        return theirs.seen, 0
    outcome = theirs.seen.outcome
    if theirs.may_go_on:
        return Queued(next((evidence.text for evidence in outcome.evidence), None)), 0
    return theirs.seen, MAY_COME_BACK if outcome.cause in ("preempted", "node_failure") else 0
