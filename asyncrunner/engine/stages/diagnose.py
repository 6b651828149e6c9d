"""Diagnoses one backend's ended attempts. It works apart from the monitor, so that reading logs delays no poll."""

import heapq
import itertools
import time
from collections.abc import Sequence

from asyncrunner.backends.base import Backend, LogFile
from asyncrunner.diagnosis import weighing
from asyncrunner.diagnosis.scanner import Clues
from asyncrunner.engine.live_jobs import Board
from asyncrunner.engine.worker import Health, Worker
from asyncrunner.model.outcome import Diagnosis
from asyncrunner.model.records import batch_file
from asyncrunner.model.state import JobState
from asyncrunner.policy import lifecycle

JOBS_AT_ONCE = 64
LOOKS_AGAIN = (1, 2, 4, 8, 15, 30)  # seconds. NFS may go on denying a new file for a minute


class Diagnoser(Worker):
    def __init__(self, backend: Backend, board: Board, health: Health) -> None:
        super().__init__(health)
        self._backend = backend
        self._board = board
        self._unread: list[tuple[float, int, int, JobState]] = []  # a heap: when, order, looks so far
        self._order = itertools.count()

    def add(self, job: JobState) -> None:
        if _logs_to_read(job):
            heapq.heappush(self._unread, (0, next(self._order), 0, job))
            self.wake()
        else:
            self._board.apply(job, lifecycle.diagnosed, diagnosis_of(job, {}))

    async def turn(self) -> float | None:
        current: list[tuple[float, int, int, JobState]] = []
        while self._unread and len(current) < JOBS_AT_ONCE and self._unread[0][0] - time.time() < 0.001:
            current.append(heapq.heappop(self._unread))
        if not current:
            return min(self._unread[0][0] - time.time(), max(LOOKS_AGAIN)) if self._unread else None
        try:
            read = await read_logs(self._backend, [job for *_, job in current])
        except BaseException:
            for entry in current:
                heapq.heappush(self._unread, entry)
            raise
        for (_, order, looks, job), clues in zip(current, read, strict=True):
            if looks < len(LOOKS_AGAIN) and _may_be_late(job, clues):
                heapq.heappush(self._unread, (time.time() + LOOKS_AGAIN[looks], order, looks + 1, job))
            else:
                self._board.apply(job, lifecycle.diagnosed, diagnosis_of(job, clues))
        return 0


async def read_logs(backend: Backend, jobs: Sequence[JobState]) -> list[dict[str, Clues]]:
    """For each job, by the name that evidence gives the log."""
    wanted = [_logs_to_read(job) for job in jobs]
    files = [file for logs in wanted for file in logs.values()]
    found = {position: each async for position, each in backend.logs.inspect(files)}
    clues = (found[position] for position in range(len(files)))
    return [{name: next(clues) for name in logs} for logs in wanted]


def diagnosis_of(job: JobState, clues: dict[str, Clues]) -> Diagnosis:
    assert job.attempt.outcome
    return weighing.diagnose(job.attempt.outcome, clues, job.attempt.placement.destination, job.spec.pipefail)


def _may_be_late(job: JobState, clues: dict[str, Clues]) -> bool:
    """A command that ran to its own end has a standard error, unless that is a Pod's."""
    outcome, files = job.attempt.outcome, job.attempt.files
    assert outcome and files
    if outcome.cause or job.adopted or job.cancelling or files.merged or any(each.finding for each in clues.values()):
        return False
    return clues["stderr"].is_missing and not any(each.last_line for each in clues.values())


def _logs_to_read(job: JobState) -> dict[str, LogFile]:
    attempt, files, destination = job.attempt, job.attempt.files, job.attempt.placement.destination
    assert attempt.outcome and files
    authority = weighing.authority_needed(attempt.outcome, destination)
    if authority is None or (job.cancelling and attempt.outcome.cause in ("cancelled", "lost")):
        return {}
    paths = {"stderr": files.stderr} if files.stderr else {}
    if not job.adopted:
        # The scheduler writes here even if the command's own stream goes elsewhere.
        paths["job log" if paths or files.merged else "stderr"] = batch_file(files.folder, attempt.index, "err")
    if files.scans_stdout:
        paths["stdout"] = files.stdout or batch_file(files.folder, attempt.index, "out")
    started = batch_file(files.folder, attempt.index, "start")
    logs = {name: LogFile(path, authority, destination.hints.markers) for name, path in paths.items()}
    return logs | {
        path: LogFile(path, authority, destination.hints.markers, not_older_than=started) for path in files.scan
    }
