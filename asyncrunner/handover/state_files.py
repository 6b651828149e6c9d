"""The locks and small files through which commands and the background runner coordinate.

Each claim is a held lock, so that it ends when its process is killed.
"""

import asyncio
import fcntl
import json
import logging
import os
import socket
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from asyncrunner import StateError
from asyncrunner.model import folder_files
from asyncrunner.sidecar import socket_file

T = TypeVar("T")

UNSIGNED = "just starting"
_SILENT_WAIT_S = 10


class Lock:
    def __init__(self, path: Path, *, is_handed_down: bool = False) -> None:
        """With `is_handed_down`, a child process that inherited the lock keeps it when this one releases it."""
        self.path = path
        self.fd: int | None = None  # while it is ours
        self._is_handed_down = is_handed_down

    def holder(self) -> str | None:
        """Who holds the lock, as in `process 12 on login1`, or None if it is free."""
        with _using(self.path), suppress(FileNotFoundError), open(self.path, errors="replace") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return file.read() or UNSIGNED
        return None

    def try_to_take(self) -> bool:
        if self.fd is None:
            with _using(self.path):
                fd = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
                try:
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    os.close(fd)
                    return False
            self.fd = fd
            self.sign(folder_files.this_process())
        return True

    def sign(self, text: str) -> None:
        assert self.fd is not None
        with suppress(OSError):  # a full disk is reported by the store
            os.ftruncate(self.fd, 0)
            os.pwrite(self.fd, text.encode(), 0)

    def release(self) -> None:
        if self.fd is not None:
            if not self._is_handed_down:  # closing would not do, if the program has forked since
                fcntl.flock(self.fd, fcntl.LOCK_UN)
            os.close(self.fd)
            self.fd = None

    def is_in_place(self) -> bool:
        with suppress(OSError):
            return self.fd is not None and os.path.samestat(os.fstat(self.fd), self.path.stat())
        return False

    async def take(self) -> None:
        tell_at: float | None = time.monotonic() + _SILENT_WAIT_S
        while not self.try_to_take():
            if tell_at and time.monotonic() > tell_at and (holder := self.holder()):
                logging.getLogger("asyncrunner").warning("waiting for %s, which holds %s", holder, self.path)
                tell_at = None
            await asyncio.sleep(0.02)

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        await self.take()
        try:
            yield
        finally:
            self.release()


class StateFiles:
    def __init__(self, state: str) -> None:
        self.state = state  # as it was typed
        self.path = Path(os.path.abspath(os.path.expanduser(state)))
        self.log = self.path / "background.log"
        self.runner = Lock(self.path / folder_files.RUNNER_LOCK)
        self.background = Lock(self.path / folder_files.BACKGROUND_LOCK, is_handed_down=True)
        self.takeover = Lock(self.path / folder_files.TAKEOVER_LOCK)
        # The turn lock: held to hand jobs over and to start or end a runner, so no job arrives as its runner leaves.
        self.turn = Lock(self.path / "turn.lock")

    def make(self) -> None:
        folder_files.make_state_folder(self.path)

    def is_used(self) -> bool:
        return os.path.lexists(self.path / folder_files.SQLITE) or self.is_on_postgres()

    def is_on_postgres(self) -> bool:
        return os.path.exists(self.path / folder_files.DATABASE_URL)

    def is_run_in_background(self) -> bool:
        runner = self.runner.holder()
        return runner is not None and runner == self.background.holder()

    def is_run_elsewhere(self) -> bool:
        _, is_named, host = (self.runner.holder() or "").partition(" on ")
        return bool(is_named) and host != socket.gethostname()

    def is_listening(self) -> bool:
        with suppress(OSError), socket_file.address_of(socket_file.path_in(self.path)) as address:
            with socket.socket(socket.AF_UNIX) as probe:
                probe.settimeout(1)
                probe.connect(address)
            return True
        return False


def read(path: Path, kind: type[T]) -> T | None:
    """Uses `json` and not msgspec's parser, since paths and variables need not be UTF-8."""
    with _using(path), suppress(FileNotFoundError, ValueError):
        return msgspec.convert(json.loads(path.read_bytes()), kind)
    return None


def write(path: Path, value: object) -> None:
    """Only the owner can read the file, since an environment may have secrets."""
    draft = path.with_suffix(f".{os.getpid()}.new")
    with _using(path):
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with open(draft, "w", opener=private) as file:
            print(json.dumps(value, default=msgspec.structs.asdict), file=file, flush=True)
            os.fsync(file.fileno())
        draft.replace(path)


def private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


@contextmanager
def _using(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StateError(f"cannot use {path} ({error.strerror}); mend that, or give another `--state`") from None
