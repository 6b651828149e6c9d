"""Diagnoses one backend's ended attempts. It works apart from the poll stage, so that reading logs delays no poll."""

import asyncio
import heapq
import itertools
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing

from asyncrunner.backends.base import Backend, LogFile, Unreachable
from asyncrunner.backends.supervised import verdict
from asyncrunner.diagnosis import usage, weighing
from asyncrunner.diagnosis.scanner import Clues
from asyncrunner.engine.live_jobs import LiveJobs
from asyncrunner.engine.outages import Outages
from asyncrunner.engine.stages.blame import BlameStage
from asyncrunner.engine.worker import INSTANT, Worker, backoff
from asyncrunner.model.log_files import batch_file
from asyncrunner.model.outcome import Diagnosis
from asyncrunner.model.state import JobState
from asyncrunner.policy import lifecycle

JOBS_PER_READ, JOBS_AT_ONCE = 64, 256  # counted in jobs, so that a few logs that hang leave room for the others
LOOKS_AGAIN = (1, 2, 4, 8, 15, 30)  # seconds between reads of a missing log. NFS may hide a new file for a minute


class DiagnoseStage(Worker):
    """Each job is diagnosed as soon as its own logs are read."""

    def __init__(self, backend: Backend, live: LiveJobs, outages: Outages, blame: BlameStage | None) -> None:
        super().__init__(live, outages)
        self._backend = backend
        self._outages = outages
        self._blame = blame
        self._unread: list[tuple[float, int, int, JobState]] = []  # a heap: when due, order, reads so far, job
        self._order = itertools.count()
        self._failures = 0
        self._being_read = 0

    def take(self, jobs: Iterable[JobState]) -> None:
        self._live.for_each(jobs, self._diagnose_or_queue)

    async def turn(self) -> float | None:
        now = self._clock.monotonic()
        while self._unread and self._being_read <= (0 if self._failures else JOBS_AT_ONCE - JOBS_PER_READ):
            looks: dict[str, tuple[int, JobState]] = {}
            while self._unread and len(looks) < JOBS_PER_READ and self._unread[0][0] - now < INSTANT:
                _, _, so_far, job = heapq.heappop(self._unread)
                looks[job.name] = so_far, job
            if not looks:
                return self._unread[0][0] - now
            self._being_read += len(looks)
            self._spawn(self._read(looks))
        return None

    def _diagnose_or_queue(self, job: JobState) -> None:
        if _logs_to_read(job):
            self._queue(job, 0, 0)
        else:
            self._conclude(job, {})

    def _conclude(self, job: JobState, clues: dict[str, Clues]) -> None:
        diagnosis = diagnosis_of(self._backend, job, clues)
        if self._blame:
            self._blame.take(job, diagnosis)
        else:
            self._live.apply(job, lifecycle.diagnosed, diagnosis)

    def _queue(self, job: JobState, looks: int, due: float) -> None:
        heapq.heappush(self._unread, (due, next(self._order), looks, job))
        self.wake()

    async def _read(self, looks: dict[str, tuple[int, JobState]]) -> None:
        def judge(read: tuple[JobState, dict[str, Clues]]) -> None:
            job, clues = read
            so_far = looks.pop(job.name)[0]
            self._being_read -= 1
            self.wake()
            if so_far < len(LOOKS_AGAIN) and _may_be_late(job, clues):
                self._queue(job, so_far + 1, self._clock.monotonic() + LOOKS_AGAIN[so_far])
            else:
                self._conclude(job, clues)

        try:
            async with aclosing(read_logs(self._backend, [job for _, job in looks.values()])) as results:
                async for read in results:
                    self._live.for_each([read], judge)
        except Unreachable as error:
            self._failures += 1
            self._outages.report(self._backend.logs, error)
            await asyncio.sleep(backoff(self._failures, error))
            for so_far, job in looks.values():
                self._queue(job, so_far, self._clock.monotonic())
        else:
            self._failures = 0
            self._outages.report(self._backend.logs, None)
        finally:
            self._being_read -= len(looks)


async def read_logs(
    backend: Backend, jobs: Sequence[JobState]
) -> AsyncGenerator[tuple[JobState, dict[str, Clues]], None]:
    """Yields each job once all its logs are read, with the clues by log name, such as `stderr`."""
    wanted = [_logs_to_read(job) for job in jobs]
    found: list[dict[str, Clues]] = [{} for _ in jobs]
    for job in (job for job, logs in zip(jobs, wanted, strict=True) if not logs):
        yield job, {}
    places = [(number, name) for number, logs in enumerate(wanted) for name in logs]
    async with aclosing(backend.logs.inspect([wanted[number][name] for number, name in places])) as results:
        async for position, clues in results:
            number, name = places[position]
            found[number][name] = clues
            if len(found[number]) == len(wanted[number]):
                yield jobs[number], {name: found[number][name] for name in wanted[number]}


def diagnosis_of(backend: Backend, job: JobState, clues: dict[str, Clues]) -> Diagnosis:
    attempt = job.attempt
    assert attempt.outcome
    pipefail = job.spec.pipefail if attempt.outcome.pipeline_codes else None
    diagnosis = weighing.diagnose(attempt.outcome, clues, attempt.placement.destination, pipefail)
    if diagnosis.cause is None:
        return diagnosis
    is_supervised = attempt.batch is not None and attempt.batch.queue is not None
    return usage.with_usage(diagnosis, job, clues, verdict.MEASURES if is_supervised else backend.measures)


def _may_be_late(job: JobState, clues: dict[str, Clues]) -> bool:
    """Whether the stderr file is missing though the command exited by itself, as when NFS shows it late."""
    outcome, files = job.attempt.outcome, job.attempt.files
    assert outcome and files
    if outcome.cause or job.attempt.is_foreign or job.cancelling or files.merged or "stderr" not in clues:
        return False
    if any(each.finding for each in clues.values()):
        return False
    return clues["stderr"].is_missing and not any(each.last_line for each in clues.values())


def _logs_to_read(job: JobState) -> dict[str, LogFile]:
    attempt, files, destination = job.attempt, job.attempt.files, job.attempt.placement.destination
    assert attempt.outcome and files
    authority = weighing.authority_needed(attempt.outcome, destination)
    if authority is None or (job.cancelling and attempt.outcome.cause in ("cancelled", "lost")):
        return {}
    paths = {"stderr": files.stderr} if files.stderr else {}
    if not (attempt.is_foreign or attempt.outcome.has_no_stderr):
        # The scheduler writes here even if the command's own stream goes elsewhere.
        paths["job log" if paths or files.merged else "stderr"] = batch_file(files.folder, attempt.index, "err")
    if files.scans_stdout:
        paths["stdout"] = files.stdout or batch_file(files.folder, attempt.index, "out")
    started = batch_file(files.folder, attempt.index, "start")
    logs = {name: LogFile(path, authority, destination.hints.markers) for name, path in paths.items()}
    return logs | {
        path: LogFile(path, authority, destination.hints.markers, not_older_than=started) for path in files.scan
    }
