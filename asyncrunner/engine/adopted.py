"""Jobs that were submitted by other means.

An adopted job has one attempt, and is never resubmitted. A rescued job becomes the first attempt of an ordinary job,
which the rules may resubmit.
"""

import re
from collections.abc import Iterable

from asyncrunner.backends.base import (
    Backend,
    Ended,
    Foreign,
    ForeignJob,
    Observation,
    Over,
    Queued,
    Rescue,
    Unreachable,
)
from asyncrunner.backends.tracker import Tracker
from asyncrunner.engine.live_jobs import LiveJobs
from asyncrunner.model.errors import InputError, UnknownJob
from asyncrunner.model.outcome import Evidence, Outcome
from asyncrunner.model.placement import Placement, ResolvedDestination, digest
from asyncrunner.model.spec import Job
from asyncrunner.model.state import AttemptState, Files, JobState, Step
from asyncrunner.policy import lifecycle

Ids = str | int | Iterable[str | int]

LOST = 60  # seconds for which the scheduler must not know a job before it counts as lost
MAY_COME_BACK = 30  # seconds to wait after a preemption or node failure, since the scheduler may requeue the job
REMOVAL_POLL = 1
_COMMA = re.compile(r",(?![^\[]*\])")  # but not within `12_[1,3]`
_VANISHED = Ended(Outcome(cause="lost", evidence=(Evidence("scheduler", "it no longer knows the job"),)))


async def find(name: str, backend: Backend, ids: Ids, now: float) -> list[tuple[JobState, Observation]]:
    """The jobs with these ids, as newly adopted jobs, each with what the scheduler shows of it."""
    return as_adopted(name, await look_up(name, backend, ids), now)


async def look_up(name: str, backend: Backend, ids: Ids) -> list[ForeignJob]:
    if backend.foreign is None:
        raise InputError(f"the backend {name!r} has no jobs but asyncrunner's own; name a scheduler")
    listed = [
        part.strip() for each in ([ids] if isinstance(ids, str | int) else ids) for part in _COMMA.split(str(each))
    ]
    found = await backend.foreign.look_up(listed) if listed else {}
    for each in listed:
        if not found.get(each):
            raise UnknownJob(each, f"{name} knows no job {each}; check the id, though an old job may be forgotten")
    return list({job.id: job for each in listed for job in found[each]}.values())


def rescue_of(name: str, backend: Backend) -> Rescue:
    if not (backend.foreign and backend.foreign.rescue):
        raise InputError(
            f"only on Slurm and HTCondor can past jobs be listed and rescued, not on {name!r}; "
            "on Kubernetes, give `diagnose` the Jobs' names"
        )
    return backend.foreign.rescue


def as_adopted(name: str, jobs: Iterable[ForeignJob], now: float) -> list[tuple[JobState, Observation]]:
    placement = Placement(ResolvedDestination(name=name, backend=name, rules=(), max_attempts=1))
    return [(_as_ours(job, placement, now), job.seen) for job in jobs]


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
    spec = Job(name=name, command=job.command, cwd=job.folder, labels={"name": job.name} if job.name else {})
    return lifecycle.adopted(name, spec, attempt, now)


def note_details(attempt: AttemptState, theirs: ForeignJob) -> None:
    attempt.queued_at = attempt.queued_at or theirs.submitted_at
    if theirs.stderr or theirs.stdout:  # a log's name may have the node's in it
        attempt.own_files = _files(theirs)


def _files(job: ForeignJob) -> Files:
    return Files(folder="", cwd="", stdout=job.stdout, stderr=job.stderr)


class AdoptedAttempts:
    """Polls adopted and rescued attempts, and reports the same observations as a backend does for its batches."""

    def __init__(self, foreign: Foreign, live: LiveJobs) -> None:
        self._foreign = foreign
        self._live = live
        self._clock = live.clock
        self._jobs: dict[str, JobState] = {}  # by name, since an adopted job may also be rescued
        self._doubts: Tracker[str] = Tracker(live.clock)
        self._next_poll = 0.0

    def __len__(self) -> int:
        return len(self._jobs)

    @property
    def wait(self) -> float:
        """Seconds until the next poll."""
        return self._next_poll - self._clock.monotonic()

    @property
    def doomed(self) -> list[str]:
        return [_id_of(job) for job in self._jobs.values() if job.step is Step.REMOVE]

    def add(self, job: JobState) -> None:
        is_known, self._jobs[job.name] = job.name in self._jobs, job
        self._next_poll = 0 if job.cancelling or not is_known else self._next_poll

    async def poll(self) -> list[tuple[JobState, Observation]]:
        jobs, changes = list(self._jobs.values()), []
        self._next_poll = self._clock.monotonic() + self._foreign.poll_interval
        try:
            found = await self._look_up({_id_of(job) for job in jobs})
            await self._claim([(job, found[_id_of(job)]) for job in jobs if _id_of(job) in found])
        except Unreachable:
            self._doubts.restart()
            raise
        for job in jobs:
            seen, patience = _judged(job, found.get(_id_of(job)))
            if isinstance(seen, Ended):
                if job.step is Step.WATCH and self._doubts.waited(job.name) < patience:
                    continue
                del self._jobs[job.name]
            self._doubts.forget(job.name)
            changes.append((job, seen))
        return changes

    async def remove(self, ids: list[str]) -> None:
        self._next_poll = min(self._next_poll, self._clock.monotonic() + REMOVAL_POLL)
        await self._foreign.cancel(ids)

    async def _look_up(self, ids: set[str]) -> dict[str, ForeignJob]:
        """`rescues` may be any text. A malformed id counts as unknown, and must not fail the look-up of the others."""
        try:
            found = await self._foreign.look_up(ids)
        except InputError:
            return (
                {} if len(ids) == 1 else {key: job for one in ids for key, job in (await self._look_up({one})).items()}
            )
        return {each: job for each in ids for job in found.get(each, ()) if job.id == each}

    async def _claim(self, found: list[tuple[JobState, ForeignJob]]) -> None:
        """Claims each ended attempt, so that a job in another state folder does not rescue it too."""
        due = [(job, theirs) for job, theirs in found if _is_being_rescued(job) and isinstance(theirs.seen, Ended)]
        if due and (rescue := self._foreign.rescue):
            claims = [
                (theirs, digest((job.name, job.submitted_at)), f"{job.name} in {job.origin}") for job, theirs in due
            ]
            for (job, theirs), other in zip(due, await rescue.claim(claims), strict=True):
                if other:
                    self._live.apply(
                        job, lifecycle.forestalled, f"job {theirs.id} has already been rescued, as {other}"
                    )


def _id_of(job: JobState) -> str:
    assert job.attempt.own_id
    return job.attempt.own_id


def _is_being_rescued(job: JobState) -> bool:
    return job.step is Step.WATCH and not (job.adopted or job.cancelling)


def _judged(job: JobState, theirs: ForeignJob | None) -> tuple[Observation, float]:
    """What was seen, and for how many seconds an end must be seen before it is believed."""
    if theirs is None:
        return _VANISHED, LOST
    note_details(job.attempt, theirs)
    if not isinstance(theirs.seen, Ended):
        return theirs.seen, 0
    outcome = theirs.seen.outcome
    if theirs.may_go_on:
        return Queued(next((evidence.text for evidence in outcome.evidence), None)), 0
    if theirs.is_held and not job.adopted and (job.step is Step.REMOVE or not job.cancelling):
        return Over(outcome), 0  # it is removed first, or it could be released and run beside its successor
    return theirs.seen, MAY_COME_BACK if outcome.cause in ("preempted", "node_failure") and not theirs.is_held else 0
