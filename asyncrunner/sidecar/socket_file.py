"""The Unix socket in a state folder."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress

NAME = "sidecar.sock"
_LONGEST_ADDRESS = 100  # bytes; the kernel takes few more


def path_in(state: str | os.PathLike[str]) -> str:
    return os.path.join(os.path.abspath(os.path.expanduser(state)), NAME)


@contextmanager
def address_of(path: str) -> Iterator[str]:
    """A name for the socket that is short enough, however deep its folder."""
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS or not os.path.isdir("/proc/self/fd"):
        yield path
        return
    folder = os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{folder}/{NAME}"
    finally:
        os.close(folder)


def bind(path: str) -> socket.socket:
    """Replaces any socket there. Only the folder's runner may call this, so that socket is a dead runner's."""
    remove(path)
    listener = socket.socket(socket.AF_UNIX)
    try:
        with address_of(path) as address:
            listener.bind(address)
        os.chmod(path, 0o600)  # before `listen`, so nobody can have connected
    except OSError:
        listener.close()
        raise
    return listener


def remove(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)
