"""One local attempt, known only through its files, so that any runner can pick it up. Every call here blocks."""

import fcntl
import os
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal

import msgspec
import psutil

from asyncrunner.backends.base import Ended, Running
from asyncrunner.backends.shell import script
from asyncrunner.backends.shell.exit_record import MAX_RECORD, ExitRecord, parse_record
from asyncrunner.model.outcome import Evidence, Outcome
from asyncrunner.model.state import Batch
from asyncrunner.model.units import format_duration, format_size

_SUPERVISOR = str(Path(__file__).with_name("supervisor.py"))
# A shell starts the supervisor and exits, which leaves it no child of ours.
_DETACHED = ("/bin/sh", "-c", '"$@" &', "sh")


class _Result(msgspec.Struct):
    cause: Literal["memory", "walltime", "cancelled"] | None = None
    status: int | None = None
    peak_mb: int | None = None
    started_at: float | None = None
    ended_at: float | None = None


class LocalAttempt:
    def __init__(self, batch: Batch, index: int) -> None:
        self._batch = batch
        self._index = index
        self._files = f"{batch.folder}/{index}"
        self._last_orphans: list[psutil.Process] = []

    def start(self) -> None:
        """Does nothing if it was started before. The supervisor is born holding the lock, so there is no gap."""
        request = self._batch.request
        with open(f"{self._files}.lock", "ab") as lock, open(f"{self._files}.err", "ab") as errors:
            if not _try_lock(lock.fileno()) or os.fstat(lock.fileno()).st_size:
                return
            limits = map(str, (request.memory_mb or 0, request.walltime_s or 0))
            command = (
                shutil.which("bash") or "/bin/sh",
                f"{self._batch.folder}/{script.SCRIPT_FILE}",
                str(self._index),
            )
            subprocess.run(
                [*_DETACHED, sys.executable, "-I", _SUPERVISOR, str(lock.fileno()), self._files, *limits, *command],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                cwd="/",
                pass_fds=[lock.fileno()],
                start_new_session=True,
                check=True,
            )

    def cancel(self) -> None:
        with suppress(FileNotFoundError):
            Path(f"{self._files}.cancel").touch()
        if not self._is_supervised() and not self._read("result"):
            self._kill_orphans()

    def observe(self) -> Running | Ended:
        if not self._is_supervised():
            with suppress(msgspec.DecodeError):
                return Ended(self._outcome(msgspec.json.decode(self._read("result"), type=_Result)))
            if not self._orphans():
                return Ended(self._unsupervised_outcome())
            if self._record().status is not None:
                self._kill_orphans()  # as the supervisor would, what the command leaves behind
        return Running(node=socket.gethostname())

    def _is_supervised(self) -> bool:
        try:
            with open(f"{self._files}.lock", "r+b") as lock:
                return not _try_lock(lock.fileno())
        except FileNotFoundError:
            return False

    def _orphans(self) -> list[psutil.Process]:
        """The processes that run on if the supervisor was killed."""
        if not any(map(_is_alive, self._last_orphans)):  # a search reads every process on the machine
            self._last_orphans = self._find_orphans()
        return self._last_orphans

    def _find_orphans(self) -> list[psutil.Process]:
        """By what they inherit, and not by the script's id alone, which may have gone to another process."""
        started = self._read("lock").split()
        script_file, codes_file = f"/{self._batch.key}/{script.SCRIPT_FILE}", f"/{self._batch.key}/{self._index}.codes"

        def is_ours(process: psutil.Process) -> bool:
            group, session = str(os.getpgid(process.pid)), str(os.getsid(process.pid))
            if started[1:] == [group, session]:
                return True
            if started[1:2] == [group] and any(word.endswith(script_file) for word in process.cmdline()):
                return True
            return process.environ().get("ASYNCRUNNER_EXIT_CODES_FILE", "").endswith(codes_file)  # one that detached

        found = []
        for process in psutil.process_iter() if started else ():
            with suppress(OSError, psutil.Error):
                found += [process] if is_ours(process) and _is_alive(process) else []
        return found

    def _kill_orphans(self) -> None:
        for process in self._find_orphans():
            with suppress(psutil.Error):
                process.kill()

    def _outcome(self, result: _Result) -> Outcome:
        request, record = self._batch.request, self._record()
        texts = {
            "memory": f"killed at {format_size(result.peak_mb or 0)}, over its {format_size(request.memory_mb or 0)}",
            "walltime": f"stopped at its time limit of {format_duration(request.walltime_s or 0)}",
            "cancelled": "it was sent SIGTERM",
        }
        cause = result.cause or ("cancelled" if record.signalled else None)
        return Outcome(
            cause=cause,
            evidence=(Evidence("supervisor", texts[cause]),) if cause else record.evidence,
            exit_code=result.status,
            reported_codes=record.codes,
            pipeline_codes=record.pipeline_codes,
            started=result.started_at is not None,
            started_at=result.started_at,
            ended_at=result.ended_at,
            node=socket.gethostname() if result.started_at else None,
            peak_memory_mb=result.peak_mb,
        )

    def _unsupervised_outcome(self) -> Outcome:
        record = self._record()
        if record.status is not None:
            return self._outcome(_Result(status=record.status, started_at=record.started_at, ended_at=record.ended_at))
        why = "its processes are gone and recorded no exit, as after a restart of the machine"
        return Outcome(cause="lost", evidence=(Evidence("supervisor", why),), started=record.started_at is not None)

    def _record(self) -> ExitRecord:
        return parse_record(self._read("exit"), self._read("codes"))

    def _read(self, suffix: str) -> str:
        path = f"{self._files}.{suffix}"
        if not os.path.isfile(path):
            return ""
        with open(path, errors="replace") as file:
            return file.read(MAX_RECORD)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
