"""One local attempt, known only through its files, so that any runner can pick it up. Every call here blocks."""

import errno
import fcntl
import os
import shutil
import socket
import stat
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Literal

import msgspec
import psutil

from asyncrunner.backends.base import Ended, Running
from asyncrunner.backends.shell import script
from asyncrunner.backends.shell.exit_record import MAX_RECORD, ExitRecord, parse_record, unproved
from asyncrunner.model.outcome import Evidence, Outcome
from asyncrunner.model.state import Batch
from asyncrunner.model.units import format_duration, format_size

_SUPERVISOR = str(Path(__file__).with_name("supervisor.py"))
# A shell starts the supervisor and exits, which leaves it no child of ours.
_DETACHED = ("/bin/sh", "-c", '"$@" &', "sh")
# What a command can bring about, by deleting, closing or replacing its files. Any other error is the machine's.
_HARMED = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.EISDIR, errno.ENOTDIR, errno.ELOOP, errno.ENXIO)


class _Result(msgspec.Struct):
    """What the supervisor writes at the end."""

    cause: Literal["memory", "walltime", "cancelled"] | None = None
    status: int | None = None
    peak_mb: int | None = None
    cpu_s: float | None = None
    started_at: float | None = None
    ended_at: float | None = None


class LocalAttempt:
    """Its command may have done anything to those files, and then its processes show whether it still runs."""

    def __init__(self, batch: Batch, index: int) -> None:
        self._batch = batch
        self._index = index
        self._files = f"{batch.folder}/{index}"
        self._last_orphans: list[psutil.Process] = []
        self.in_use = threading.Lock()  # by the thread that looks at it, which may hang
        self.is_to_be_cancelled = False
        self.is_shown = False  # as running

    def start(self) -> None:
        """Does nothing if it was started before. The supervisor is born holding the lock, so there is no gap."""
        request = self._batch.request
        with ExitStack() as files:
            try:
                lock, errors = (files.enter_context(open(f"{self._files}.{each}", "ab")) for each in ("lock", "err"))
            except OSError as error:
                self._raise_if_outage(error)
                return  # a poll will find it lost
            if not _try_lock(lock.fileno()) or os.fstat(lock.fileno()).st_size:
                return
            limits = map(str, (request.memory_mb or 0, request.walltime_s or 0))
            shell = shutil.which("bash") or "/bin/sh"
            command = (shell, f"{self._batch.folder}/{script.SCRIPT_FILE}", str(self._index))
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
        try:
            Path(f"{self._files}.cancel").touch()
        except OSError:  # as on a full disk
            supervisor_hears = False
        else:
            supervisor_hears = self._is_supervised()
        if not supervisor_hears and not self._read("result"):
            self._kill_orphans()

    def observe(self) -> Running | Ended:
        if self.is_to_be_cancelled:
            self.is_to_be_cancelled = False
            self.cancel()
        if not self._is_supervised():
            with suppress(msgspec.DecodeError):
                return Ended(self._outcome(msgspec.json.decode(self._read("result") or "", type=_Result)))
            if not self._orphans():
                return Ended(self._unsupervised_outcome())
            if self._record().status is not None:
                self._kill_orphans()  # as the supervisor would, what the command leaves behind
        return Running(node=socket.gethostname())

    def _is_supervised(self) -> bool:
        try:
            with open(f"{self._files}.lock", "r+b", buffering=0) as lock:  # a FIFO cannot be buffered
                return not _try_lock(lock.fileno())
        except OSError as error:
            self._raise_if_outage(error)
            return False

    def _raise_if_outage(self, error: OSError) -> None:
        """It is no job's doing if the workdir is closed to us too."""
        if error.errno not in _HARMED:
            raise error
        with suppress(FileNotFoundError):
            os.stat(f"{os.path.dirname(self._batch.folder)}/.")

    def _orphans(self) -> list[psutil.Process]:
        """The processes that run on if the supervisor was killed."""
        if not any(map(_is_alive, self._last_orphans)):  # a search reads every process on the machine
            self._last_orphans = self._find_orphans()
        return self._last_orphans

    def _find_orphans(self) -> list[psutil.Process]:
        """By what they inherit, and not by the script's id alone, which may have gone to another process."""
        started = (self._read("lock") or "").split()
        script_file, codes_file = f"/{self._batch.key}/{script.SCRIPT_FILE}", f"/{self._batch.key}/{self._index}.codes"

        def is_ours(process: psutil.Process) -> bool:
            group, session = str(os.getpgid(process.pid)), str(os.getsid(process.pid))
            if started[1:] == [group, session]:
                return True
            *_, script_word, index = "", "", *process.cmdline()
            if script_word.endswith(script_file) and index == str(self._index):  # the script, or its supervisor
                return True
            return process.environ().get("ASYNCRUNNER_EXIT_CODES_FILE", "").endswith(codes_file)  # one that detached

        found = []
        for process in psutil.process_iter() if started or self._batch.released else ():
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
        outcome = Outcome(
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
            cpu_s=result.cpu_s,
        )
        # Only the record tells of a SIGTERM too.
        is_proved = record.is_whole if self._batch.has_pipelines else record.status is not None
        return outcome if is_proved else unproved(outcome)

    def _unsupervised_outcome(self) -> Outcome:
        record = self._record()
        if record.status is not None:
            return self._outcome(_Result(status=record.status, started_at=record.started_at, ended_at=record.ended_at))
        why = "its processes are gone and recorded no exit, as after a restart of the machine or the loss of its folder"
        started = record.started_at is not None or self.is_shown
        return Outcome(cause="lost", evidence=(Evidence("supervisor", why),), started=started)

    def _record(self) -> ExitRecord:
        codes = self._read("codes")
        could_be_noted = codes or os.access(self._batch.folder, os.W_OK)
        return parse_record(self._read("exit"), codes if could_be_noted else None)

    def _read(self, suffix: str) -> str | None:
        """Empty if it does not exist, and None if it cannot be read."""
        path = f"{self._files}.{suffix}"
        try:
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode) or status.st_size >= MAX_RECORD:
                return None
            with open(path, errors="replace") as file:
                return file.read(MAX_RECORD)
        except OSError as error:
            if error.errno not in _HARMED:
                raise
            return "" if isinstance(error, FileNotFoundError) else None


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
