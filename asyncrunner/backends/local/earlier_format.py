"""Attempts that a runner of state format 4 or earlier has left in flight. Each has a supervisor of its own.

Such a supervisor locks the file `lock`, writes in it once it has started the command, obeys the file `cancel`, and
leaves the file `result`. Every call here blocks.
"""

import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
import psutil

from asyncrunner.backends.base import Ended, Running
from asyncrunner.backends.local.processes import is_locked
from asyncrunner.backends.local.unsupervised import UnsupervisedAttempt, runs_script_of
from asyncrunner.backends.shell.exit_record import unproved
from asyncrunner.backends.supervised import verdict
from asyncrunner.model.outcome import Outcome
from asyncrunner.model.state import Batch


class _Result(msgspec.Struct):
    cause: Literal["memory", "walltime", "cancelled"] | None = None
    status: int | None = None
    peak_mb: int | None = None
    cpu_s: float | None = None
    started_at: float | None = None
    ended_at: float | None = None


class EarlierAttempt:
    def __init__(self, batch: Batch, index: int) -> None:
        self._batch = batch
        self._index = index
        self._alone = UnsupervisedAttempt(batch, index, self._is_in_its_session)
        self._lock_words: list[str] = []
        self.is_to_be_cancelled = False
        self.is_shown = False  # as running

    def observe(self) -> Running | Ended:
        files, running = f"{self._batch.folder}/{self._index}", Running(node=socket.gethostname())
        self._lock_words = (self._alone.read("lock") or "").split()
        if is_locked(f"{files}.lock"):
            if self.is_to_be_cancelled:
                Path(f"{files}.cancel").touch()
            return running
        with suppress(msgspec.DecodeError):
            return Ended(self._outcome(msgspec.json.decode(self._alone.read("result") or "", type=_Result)))
        if self.is_to_be_cancelled:
            self._alone.kill()
        elif not (self._batch.released or self._lock_words or self._alone.read("exit")):
            return Ended(verdict.never_started("rejected", "an earlier runner had not started it."), True)
        outcome = self._alone.outcome(self.is_shown)
        return Ended(outcome) if outcome else running

    def _is_in_its_session(self, process: psutil.Process) -> bool:
        if self._lock_words[1:] == [str(os.getpgid(process.pid)), str(os.getsid(process.pid))]:
            return True
        return runs_script_of(self._batch, process) and process.cmdline()[-1] == str(self._index)

    def _outcome(self, result: _Result) -> Outcome:
        record = self._alone.record()
        stopped = result.cause or ("cancelled" if record.signalled else None)
        outcome = msgspec.structs.replace(
            verdict.of_end(self._batch.request, stopped, result.status, result.peak_mb, record),
            started=result.started_at is not None,
            started_at=result.started_at,
            ended_at=result.ended_at,
            node=socket.gethostname() if result.started_at else None,
            cpu_s=result.cpu_s,
        )
        # Only the record tells of a SIGTERM too.
        is_proved = record.is_whole if self._batch.has_pipelines else record.status is not None
        return outcome if is_proved else unproved(outcome)
