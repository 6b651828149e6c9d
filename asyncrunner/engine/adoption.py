"""Jobs that were submitted by other means: diagnosed once, or adopted and watched. They are never resubmitted."""

import os
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from asyncrunner import backends
from asyncrunner.backends.base import Backend, Ended, Foreign, ForeignJob, Queued, Running
from asyncrunner.config.config import Config, routing_of
from asyncrunner.engine.live_jobs import Board
from asyncrunner.engine.stages.diagnose import JOBS_AT_ONCE, diagnosis_of, read_logs
from asyncrunner.engine.worker import Health, Worker
from asyncrunner.model.clock import Clock
from asyncrunner.model.errors import InputError, UnknownJob
from asyncrunner.model.outcome import Evidence, Outcome
from asyncrunner.model.placement import Placement, ResolvedDestination
from asyncrunner.model.records import JobRecord, record_of
from asyncrunner.model.spec import Job
from asyncrunner.model.state import AttemptState, Files, JobState, Step
from asyncrunner.policy import lifecycle

Ids = str | int | Iterable[str | int]

LOST = 60  # seconds for which the scheduler must answer without knowing a job
MAY_COME_BACK = 30  # seconds: such jobs usually have the scheduler's own restarts on
REMOVAL_POLL = 1
_COMMA = re.compile(r",(?![^\[]*\])")  # but not within `12_[1,3]`


async def diagnose(backend: str, ids: Ids, config: Config | str | os.PathLike[str] | None = None) -> list[JobRecord]:
    """What became of these jobs of a scheduler, and why. It changes nothing, and needs no state folder.

    `backend` is a name in the config, or a type. An array's id gives a record for each member. Raises UnknownJob.
    """
    name, settings = routing_of(config).backend(backend)
    scheduler = backends.create(settings, Path(), Clock())
    try:
        jobs = []
        for job, foreign_job in await find(name, scheduler, ids):
            match foreign_job.seen:
                case Queued(reason, restarts):
                    lifecycle.queued(job, time.time(), reason, restarts)
                case Running(since, node, restarts):
                    lifecycle.running(job, time.time(), since, node, restarts)
                case Ended(outcome):
                    lifecycle.ended(job, time.time(), outcome)
            jobs.append(job)
        ended = [job for job in jobs if job.step is Step.DIAGNOSE]
        for start in range(0, len(ended), JOBS_AT_ONCE):
            some = ended[start : start + JOBS_AT_ONCE]
            for job, clues in zip(some, await read_logs(scheduler, some), strict=True):
                lifecycle.diagnosed(job, time.time(), diagnosis_of(job, clues))
        return [record_of(job) for job in jobs]
    finally:
        await scheduler.close()


async def find(name: str, backend: Backend, ids: Ids) -> list[tuple[JobState, ForeignJob]]:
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
    foreign_jobs = {foreign_job.id: foreign_job for each in listed for foreign_job in found[each]}
    return [(_as_job(foreign_job, placement), foreign_job) for foreign_job in foreign_jobs.values()]


def _as_job(foreign_job: ForeignJob, placement: Placement) -> JobState:
    name = f"{placement.destination.backend}-{foreign_job.id}"
    attempt = AttemptState(
        number=1,
        placement=placement,
        request=foreign_job.request,
        files=_files(foreign_job),
        external_id=foreign_job.id,
        queued_at=foreign_job.submitted_at,
    )
    spec = Job(name=name, command=foreign_job.command, labels={"name": foreign_job.name} if foreign_job.name else {})
    return lifecycle.adopted(name, spec, attempt, time.time())


def _files(foreign_job: ForeignJob) -> Files:
    return Files(folder="", cwd="", stdout=foreign_job.stdout, stderr=foreign_job.stderr)


class Adopter(Worker):
    """Polls one backend for all its adopted jobs at once."""

    def __init__(self, foreign: Foreign, sampling_s: Callable[[], float], board: Board, health: Health) -> None:
        super().__init__(health)
        self._sampling_s = sampling_s
        self._foreign = foreign
        self._board = board
        self._jobs: dict[str, JobState] = {}
        self._shown: dict[str, Queued | Running] = {}
        self._in_doubt_since: dict[str, float] = {}

    def add(self, job: JobState) -> None:
        assert job.attempt.external_id
        self._jobs[job.attempt.external_id] = job
        self.wake()

    async def turn(self) -> float | None:
        if not (ids := list(self._jobs)):
            return None
        doubts, self._in_doubt_since = self._in_doubt_since, {}  # time without an answer proves nothing
        found = await self._foreign.look_up(ids)
        for each in ids:
            foreign_job = next((foreign_job for foreign_job in found.get(each, ()) if foreign_job.id == each), None)
            self._apply(each, foreign_job, doubts.get(each, time.time()))
        if doomed := [each for each, job in self._jobs.items() if job.step is Step.REMOVE and found.get(each)]:
            await self._foreign.cancel(doomed)
            return min(REMOVAL_POLL, self._foreign.poll_interval)
        return self._foreign.poll_interval

    def _apply(self, each: str, foreign_job: ForeignJob | None, since: float) -> None:
        job = self._jobs[each]
        vanished = Outcome(cause="lost", evidence=(Evidence("scheduler", "it no longer knows the job"),))
        seen = foreign_job.seen if foreign_job else Ended(vanished)
        if foreign_job and foreign_job.stderr:  # a log's name may have the node's in it
            job.attempt.files = _files(foreign_job)
        if foreign_job and foreign_job.may_go_on and isinstance(seen, Ended):
            seen = Queued(next((evidence.text for evidence in seen.outcome.evidence), None))
        if isinstance(seen, Ended):
            may_come_back = seen.outcome.cause in ("preempted", "node_failure")
            patience = LOST if foreign_job is None else MAY_COME_BACK if may_come_back else 0
            if job.step is Step.WATCH and time.time() - since < patience:
                self._in_doubt_since[each] = since
                return
            del self._jobs[each]
            self._shown.pop(each, None)
            self._board.apply(job, lifecycle.ended, seen.outcome, self._sampling_s())
        elif seen != self._shown.get(each):
            self._shown[each] = seen
            if isinstance(seen, Queued):
                self._board.apply(job, lifecycle.queued, seen.reason, seen.restarts)
            else:
                self._board.apply(job, lifecycle.running, seen.since, seen.node, seen.restarts)
