"""The Unix sockets of logins that several processes share."""

import asyncio
import hashlib
import os
import socket
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import msgspec

from asyncrunner.backends.base import Misconfigured
from asyncrunner.backends.shell.settings import SshSettings
from asyncrunner.backends.shell.transport.ssh import config

# A socket's path has about 100 bytes. Nor is $TMPDIR the same for a login, a service and cron.
SHORT_PATH = "/tmp"
_PROTOCOL = 1  # so that two releases do not share a master


def path_for(settings: SshSettings) -> Path | None:
    """What the paths of our files for this host begin with. None if the folder is not there, or is not safe."""
    folder = _folder()
    with suppress(OSError):
        found = folder.lstat()
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077:
            return folder / _digest(_PROTOCOL, settings, os.path.expanduser("~"))
    return None


def prepare_path_for(settings: SshSettings) -> Path:
    """`path_for`, after making the folder. Raises Misconfigured."""
    with suppress(OSError):
        _folder().mkdir(mode=0o700, exist_ok=True)
    if path := path_for(settings):
        return path
    raise Misconfigured(f"cannot keep a login in {_folder()}; it must be a folder of your own, with the mode 700")


async def master_path(settings: SshSettings) -> Path:
    """As with ssh's %C, a name that the user's config now sends elsewhere has another master. Raises Misconfigured."""
    start, host = prepare_path_for(settings), await config.read(settings)
    return start.with_name(f"{start.name}-{_digest(host.user, host.hostname, host.port)}")


def masters(settings: SshSettings) -> list[Path]:
    """Wherever the name has led. Nothing may listen there any more."""
    start = path_for(settings)
    return list(start.parent.glob(f"{start.name}-*")) if start else []


def _digest(*parts: object) -> str:
    return hashlib.sha256(os.fsencode(repr(parts))).hexdigest()[:20]


def _folder() -> Path:
    return Path(SHORT_PATH, f"asyncrunner-{os.getuid()}")


class Lease:
    """An idle connection to a master, ours or OpenSSH's. Neither kind times out while it has one."""

    def __init__(self, path: Path, link: socket.socket) -> None:
        self.path = path
        self.link = link

    @classmethod
    async def take(cls, path: Path | None) -> Self | None:
        """None if nothing listens there."""
        if path is None:
            return None
        link = socket.socket(socket.AF_UNIX)
        link.setblocking(False)
        try:
            await asyncio.get_running_loop().sock_connect(link, str(path))
        except BaseException as error:
            link.close()
            if not isinstance(error, OSError):
                raise
            return None
        return cls(path, link)

    @property
    def is_valid(self) -> bool:
        try:
            while self.link.recv(4096):  # the master's greeting
                pass
        except OSError as error:
            return isinstance(error, BlockingIOError) and self.path.exists()  # /tmp may have been cleaned
        return False

    def close(self) -> None:
        self.link.close()


def send(writer: asyncio.StreamWriter, message: object) -> None:
    body = msgspec.msgpack.encode(message)
    writer.writelines([len(body).to_bytes(4), body])


async def receive(reader: asyncio.StreamReader, kind: Any) -> Any:
    """None if the other end has gone."""
    with suppress(OSError, asyncio.IncompleteReadError):
        return msgspec.msgpack.decode(await reader.readexactly(int.from_bytes(await reader.readexactly(4))), type=kind)
    return None
