"""The state folder: its runner's lock, and whether its file system can be trusted with locks."""

import fcntl
import json
import os
import re
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from asyncrunner.model import folder_files
from asyncrunner.model.errors import StateError
from asyncrunner.model.folder_files import ConfigUse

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
_UNKNOWN = "?"  # in `locations`: an earlier release used the folder, and did not record where it was
_TRIES_FOR_LOCK = 10  # because `runner()` holds the lock for an instant
_MAKING_WAY_S = 120
USE_LOCAL_DISK = "keep the state on a local disk, as with `--state /var/tmp/$USER/asyncrunner`"


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.database = self.path / folder_files.SQLITE
        self._pointer = self.path / folder_files.DATABASE_URL
        self._lock_file = self.path / folder_files.RUNNER_LOCK
        self._lock: int | None = None
        self._locations: list[str] = []  # each path that the folder has had, in order. Set by `claim`

    def database_url(self) -> str | None:
        """The URL, if the folder's jobs are in PostgreSQL."""
        try:
            url = self._pointer.read_text(errors="replace").strip()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise StateError(f"cannot use the state in {self.path} ({error.strerror}); run this as its owner") from None
        if not re.fullmatch(r"postgres[\w+]*://.*", url):
            raise StateError(f"{self._pointer} is damaged; write the database's URL in it, or give another `--state`")
        return url

    def point_to(self, url: str) -> None:
        """Records the URL, so that commands need no config. The file is private, since the URL may have a password."""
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

    def claim(self, *, takes_over: bool = False) -> None:
        """Takes the runner's lock, with `takes_over` from a background runner. It is freed however the process ends."""
        folder_files.make_state_folder(self.path)
        try:
            lock = os.open(self._lock_file, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise folder_files.unusable_for_state(self.path, error) from None
        try:
            self._wait_for(lock, takes_over)
            os.ftruncate(lock, 0)
            os.write(lock, folder_files.this_process().encode())
        except BaseException:
            os.close(lock)
            raise
        self._lock = lock
        self._note_location()

    def _wait_for(self, lock: int, takes_over: bool) -> None:
        for _ in range(_TRIES_FOR_LOCK):
            if self._try_lock(lock, fcntl.LOCK_EX):
                return
            if takes_over and self._has_background_runner() and self._take_over(lock):
                return
            time.sleep(0.05)
        if self._has_background_runner():
            raise Taken(
                f"a background runner ({self._holder()}) is using {self.path}; wait for its jobs, or end that "
                "process with `kill`, which leaves them running"
            )
        raise Taken(
            f"another runner ({self._holder()}) is using {self.path}; "
            "hand it jobs with `asyncrunner submit`, stop it, or give this one another `--state`"
        )

    def _take_over(self, lock: int) -> bool:
        """Asks the background runner for the lock. False if another process got it first."""
        deadline = time.monotonic() + _MAKING_WAY_S
        with open(self.path / folder_files.TAKEOVER_LOCK, "ab") as wish:
            while not (is_ours := self._try_lock(lock, fcntl.LOCK_EX)) and self._has_background_runner():
                if time.monotonic() > deadline:
                    raise Taken(f"the background runner ({self._holder()}) does not let go of {self.path}; kill it")
                self._try_lock(wish.fileno(), fcntl.LOCK_EX)
                time.sleep(0.02)
            fcntl.flock(wish, fcntl.LOCK_UN)
        return is_ours

    def _has_background_runner(self) -> bool:
        holder = self._holder_of(self.path / folder_files.BACKGROUND_LOCK)
        return holder != folder_files.this_process() and holder == self._holder()

    def note_config(self, use: ConfigUse, now: float) -> None:
        """Records the config in use, so that no later command resumes a job under a different one."""
        file = self.path / folder_files.CONFIGS
        try:
            uses = msgspec.convert(json.loads(file.read_bytes()), list[ConfigUse])
        except (OSError, ValueError):
            uses = []
        since = uses.pop().since if uses and uses[-1].path == use.path else now
        uses.append(ConfigUse(use.path, use.modified_ns, since))
        with suppress(OSError):  # a full disk is reported by the store
            (draft := file.with_suffix(".new")).write_text(json.dumps(list(map(msgspec.structs.asdict, uses))))
            draft.replace(file)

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
        """Whether the folder `old` was renamed to `new`, and the state folder moved with it."""
        if os.path.isdir(old):
            return False
        *earlier, here = self._locations
        if _UNKNOWN in earlier and os.path.dirname(here) == new and not Path(old).is_relative_to(new):
            return True
        return any(os.path.relpath(old, each) == os.path.relpath(new, here) for each in earlier if each != _UNKNOWN)

    def release(self) -> None:
        if self._lock is not None:
            with suppress(OSError):
                os.ftruncate(self._lock, 0)  # or the next runner would briefly be shown under our name
            fcntl.flock(self._lock, fcntl.LOCK_UN)  # closing would not do, if the program has forked since
            os.close(self._lock)
            self._lock = None

    def lacks_its_lock(self) -> bool:
        return not self._lock_file.exists()

    def runner(self) -> str | None:
        """In words, the process that runs on this folder."""
        return self._holder_of(self._lock_file)

    def _holder_of(self, file: Path) -> str | None:
        try:
            with open(file, errors="replace") as lock:
                return None if self._try_lock(lock.fileno(), fcntl.LOCK_SH) else lock.read() or "just starting"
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
