"""Starting supervisors on this machine, and telling whether they live. Every call here blocks.

A supervisor holds a lock on its journal for as long as it lives.
"""

import fcntl
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from posixpath import dirname

import psutil

from asyncrunner.backends.local.unsupervised import HARMED
from asyncrunner.backends.supervised import supervisor

LOG = "supervisor.log"
# A shell starts the supervisor and exits, which leaves it no child of ours.
_DETACHED = ("/bin/sh", "-c", '"$@" &', "sh")
_CLOSED = b'["closed"]\n'
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")  # of a container


def start(queue: str, name: str, environment: dict[bytes, bytes]) -> None:
    """The supervisor inherits the journal's lock, so it never looks dead while it starts."""
    with open(f"{queue}/{name}.journal", "ab") as journal, open(f"{queue}/{LOG}", "wb") as log:
        fcntl.flock(journal, fcntl.LOCK_EX)
        program = (sys.executable, "-IS", supervisor.__file__)
        status = subprocess.call(
            [*_DETACHED, *program, dirname(dirname(queue)), queue, name, "local", str(journal.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=log,
            cwd="/",
            env=environment,
            pass_fds=[journal.fileno()],
            start_new_session=True,
        )
    if status:
        raise OSError("no process can be started")


def names_in(queue: str) -> list[str]:
    return [path.stem for path in Path(queue).glob("*.journal")]


def is_locked(path: str) -> bool:
    try:
        with open(path, "r+b", buffering=0) as file:  # a FIFO cannot be buffered
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError as error:
        if error.errno not in HARMED:
            raise
    return False


def takes_orders(journal: str) -> bool:
    if not is_locked(journal):
        return False
    with open(journal, "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - len(_CLOSED)))
        return file.read() != _CLOSED


def last_complaint(queue: str) -> str:
    return supervisor.read(f"{queue}/{LOG}").decode(errors="replace").strip().rpartition("\n")[2]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_memory_mb() -> int:
    sizes = [psutil.virtual_memory().total]
    for path in _MEMORY_LIMITS:
        with suppress(ValueError):
            sizes.append(int(supervisor.read(path)))
    return min(sizes) >> 20
