"""An attempt whose supervisor has been killed, known only by its files and its processes. Every call here blocks."""

import errno
import os
import socket
import stat
from collections.abc import Callable
from contextlib import suppress

import psutil
from msgspec.structs import replace

from asyncrunner.backends.shell import script
from asyncrunner.backends.shell.exit_record import MAX_RECORD, ExitRecord, parse_record, unproved
from asyncrunner.backends.supervised import verdict
from asyncrunner.backends.supervised.messages import Verdict
from asyncrunner.backends.supervised.script import BEGUN
from asyncrunner.model.outcome import Outcome
from asyncrunner.model.state import Batch

# Errors that a command can cause by deleting, locking or replacing its files. Any other error is the machine's.
HARMED = (errno.ENOENT, errno.EACCES, errno.EPERM, errno.EISDIR, errno.ENOTDIR, errno.ELOOP, errno.ENXIO)
VANISHED = "its processes are gone and recorded no exit, as after a restart of the machine or the loss of its folder"


class UnsupervisedAttempt:
    """It is running until its processes are gone, so that no successor overlaps with it."""

    def __init__(self, batch: Batch, index: int, is_in_its_session: Callable[[psutil.Process], bool]) -> None:
        self._batch = batch
        self._index = index
        self._is_in_its_session = is_in_its_session
        self._last_found: list[psutil.Process] = []

    def outcome(self, started: bool) -> Outcome | None:
        """None while the attempt runs. `started` is whether it is known to have started."""
        if not any(map(_is_alive, self._last_found)):  # a search reads every process on the machine
            self._last_found = self._processes()
        record = self.record()
        if self._last_found:
            if record.status is not None:
                self.kill()  # what the command left behind, as the supervisor would
            return None
        if record.status is None:
            return verdict.lost(VANISHED, started or record.started_at is not None)
        stopped: Verdict | None = "cancelled" if record.signalled else None
        outcome = verdict.of_end(self._batch.request, stopped, record.status, None, record)
        outcome = replace(outcome, started_at=record.started_at, ended_at=record.ended_at, node=socket.gethostname())
        has_its_beginning = record.started_at is not None or (self.read("exit") or "").startswith(BEGUN)
        is_proved = not self._batch.has_pipelines or (record.is_whole and has_its_beginning)
        return outcome if is_proved else unproved(outcome)

    def kill(self) -> None:
        for process in self._processes():
            with suppress(psutil.Error):
                process.kill()

    def record(self) -> ExitRecord:
        codes = self.read("codes")
        could_be_noted = codes or os.access(self._batch.folder, os.W_OK)
        return parse_record(self.read("exit"), codes if could_be_noted else None)

    def read(self, suffix: str) -> str | None:
        """Empty if it does not exist, and None if it cannot be read."""
        path = f"{self._batch.folder}/{self._index}.{suffix}"
        try:
            status = os.stat(path)
            if not stat.S_ISREG(status.st_mode) or status.st_size >= MAX_RECORD:
                return None
            with open(path, errors="replace") as file:
                return file.read(MAX_RECORD)
        except OSError as error:
            if error.errno not in HARMED:
                raise
            return "" if isinstance(error, FileNotFoundError) else None

    def _processes(self) -> list[psutil.Process]:
        codes_file = f"/{self._batch.key}/{self._index}.codes"
        found = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                # A process that has left the session is recognised by its environment.
                is_ours = self._is_in_its_session(process) or (
                    process.environ().get("ASYNCRUNNER_EXIT_CODES_FILE", "").endswith(codes_file)
                )
                found += [process] if is_ours and _is_alive(process) else []
        return found


def runs_script_of(batch: Batch, process: psutil.Process) -> bool:
    return any(word.endswith(f"/{batch.key}/{script.SCRIPT_FILE}") for word in process.cmdline())


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
