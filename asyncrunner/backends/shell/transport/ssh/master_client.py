"""Running commands through a login that our `master` process keeps."""

import asyncio
from contextlib import closing, suppress
from pathlib import Path
from typing import Self

from msgspec import Struct

from asyncrunner.backends.shell.transport.ssh import sockets
from asyncrunner.backends.shell.transport.ssh.connection import ChannelRefused, Connection, Output
from asyncrunner.backends.shell.transport.ssh.sockets import Lease

# The master greets each connection with one byte, and takes at most one request on it.
GREETING = b"."


class Run(Struct, frozen=True, tag=True):
    """The reply is an Output, or False if the channel was refused. Hanging up cancels it."""

    command: str
    stdin: bytes


class Quit(Struct, frozen=True, tag=True):
    pass


class MasterConnection(Connection):
    is_borrowed = True

    def __init__(self, lease: Lease) -> None:
        self._lease = lease

    @classmethod
    async def open(cls, path: Path) -> Self | None:
        if not (lease := await Lease.take(path)):
            return None
        greeting = b""
        try:
            with suppress(OSError):
                greeting = await asyncio.get_running_loop().sock_recv(lease.link, 1)
        finally:
            if not greeting:
                lease.close()
        return cls(lease) if greeting else None

    @property
    def is_open(self) -> bool:
        return self._lease.is_valid

    async def run(self, command: str, stdin: bytes) -> Output:
        reply = await self._request(Run(command, stdin))
        if reply is False:
            raise ChannelRefused
        return reply if isinstance(reply, Output) else Output(None)

    async def quit(self) -> None:
        """End the login, for all who use it."""
        await self._request(Quit())

    async def close(self) -> None:
        self._lease.close()

    async def _request(self, request: Run | Quit) -> object:
        with suppress(OSError):
            reader, writer = await asyncio.open_unix_connection(str(self._lease.path), limit=2**22)
            with closing(writer):
                if await reader.read(1):
                    sockets.send(writer, request)
                    return await sockets.receive(reader, Output | bool)
        return None
