"""The folder itself: who runs on it, and what its file system can be trusted with."""

import fcntl
import os
import re
import socket
import time
from contextlib import suppress
from pathlib import Path

import psutil

from asyncrunner.model.errors import StateError

_NETWORK_TYPES = ("nfs", "lustre", "gpfs", "beegfs", "cifs", "smb", "ceph", "panfs", "afs", "wekafs", "fuse.", "9p")
_LOCKS_STAY_LOCAL = {
    "nolock",
    "local_lock=all",
    "local_lock=flock",
    "local_lock=posix",
    "localflock",
    "noflock",
    "nobrl",
}
_UNKNOWN = "?"  # as a location: an earlier release has used the folder, and noted none
USE_LOCAL_DISK = "keep the state on a local disk, as with `--state /var/tmp/$USER/asyncrunner`"


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.database = self.path / "state.sqlite"
        self._pointer = self.path / "database"
        self._lock_file = self.path / "runner.lock"
        self._lock: int | None = None
        self._locations: list[str] = []  # where runners have found the folder, in order. Known once it is claimed

    def database_url(self) -> str | None:
        """If its jobs are in PostgreSQL."""
        try:
            url = self._pointer.read_text(errors="replace").strip()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise StateError(f"cannot use the state in {self.path} ({error.strerror}); be its owner") from None
        if not re.fullmatch(r"postgres[\w+]*://.*", url):
            raise StateError(f"{self._pointer} is damaged; write the database's URL in it, or give another `--state`")
        return url

    def point_to(self, url: str) -> None:
        """So that commands find the jobs without the config. It is private, since it may have a password."""
        draft = self._pointer.with_suffix(".new")
        with open(draft, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            print(url, file=file, flush=True)
            os.fsync(file.fileno())
        draft.replace(self._pointer)

    def is_on_network(self) -> bool:
        """Raises StateError where two hosts could each believe that they have the lock."""
        path = self.path.resolve()
        mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
        mount = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
        if mount is None or not mount.fstype.startswith(_NETWORK_TYPES):
            return False
        if options := _LOCKS_STAY_LOCAL.intersection(mount.opts.split(",")):
            raise StateError(
                f"{self.path} is on {mount.fstype} mounted with {min(options)}, where a lock does not keep out "
                f"a runner on another host; {USE_LOCAL_DISK}"
            )
        return True

    def claim(self) -> None:
        """Become its one runner. The kernel drops the lock however the process ends."""
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = os.open(self._lock_file, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise StateError(f"cannot use {self.path} for state ({error.strerror}); give another `--state`") from None
        try:
            for _ in range(10):  # because `runner()` holds the lock for an instant
                if self._try_lock(lock, fcntl.LOCK_EX):
                    break
                time.sleep(0.05)
            else:
                raise Taken(
                    f"another runner ({self._holder()}) is using {self.path}; "
                    "hand it jobs with `asyncrunner submit`, stop it, or give this one another `--state`"
                )
            os.ftruncate(lock, 0)
            os.write(lock, f"process {os.getpid()} on {socket.gethostname()}".encode())
        except BaseException:
            os.close(lock)
            raise
        self._lock = lock
        self._note_location()

    def _note_location(self) -> None:
        file, here = self.path / "locations", str(self.path.resolve())
        try:
            self._locations = os.fsdecode(file.read_bytes()).split("\0")
        except OSError:
            self._locations = [_UNKNOWN] if self.database.exists() or self._pointer.exists() else []
        if self._locations[-1:] != [here]:
            self._locations.append(here)
            with suppress(OSError):  # a full disk is reported by the store
                file.write_bytes(os.fsencode("\0".join(self._locations)))

    def has_moved_with(self, old: str, new: str) -> bool:
        """Whether the folder `old` has become `new`, by a rename that took this one along."""
        if os.path.isdir(old):
            return False
        *earlier, here = self._locations
        if _UNKNOWN in earlier and os.path.dirname(here) == new and not Path(old).is_relative_to(new):
            return True
        return any(os.path.relpath(old, each) == os.path.relpath(new, here) for each in earlier if each != _UNKNOWN)

    def release(self) -> None:
        if self._lock is not None:
            fcntl.flock(self._lock, fcntl.LOCK_UN)  # closing would not do, if the program has forked since
            os.close(self._lock)
            self._lock = None

    def lacks_its_lock(self) -> bool:
        return not self._lock_file.exists()

    def runner(self) -> str | None:
        """In words, the process that runs on this folder."""
        try:
            with open(self._lock_file, "rb") as lock:
                return None if self._try_lock(lock.fileno(), fcntl.LOCK_SH) else self._holder()
        except FileNotFoundError:
            return None

    def _holder(self) -> str:
        return self._lock_file.read_text(errors="replace") or "just starting"

    def _try_lock(self, fd: int, kind: int) -> bool:
        try:
            fcntl.flock(fd, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            raise StateError(f"cannot lock {self.path} ({error.strerror}); {USE_LOCAL_DISK}") from None
        return True


class Taken(StateError):
    pass
