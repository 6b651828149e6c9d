"""The process that makes a login and keeps it for all of the user's commands, as OpenSSH's ControlMaster does.

Its standard input is a socket to the command that started it. That sends an Order, answers each Question, and gets a
Report. Answers go on to the host, and are not kept.
"""

import asyncio
import os
import socket
import sys
from contextlib import closing
from pathlib import Path

from msgspec import Struct

from asyncrunner.backends.base import LoginNeeded, Unreachable, cancel_all
from asyncrunner.backends.shell.settings import SshSettings
from asyncrunner.backends.shell.transport.ssh import clients, sockets
from asyncrunner.backends.shell.transport.ssh.connection import ChannelRefused, Connection
from asyncrunner.backends.shell.transport.ssh.master_client import ASKED, NOT_ASKED, Quit, Run
from asyncrunner.backends.shell.transport.ssh.questions import Question

LINGER_S = 600  # for which a login stays after its last use, so that the next command needs no new code
BRIEFLY_S = 10  # in its place, for a login that the next command can make by itself
_LOOK_S = 0.2


class Order(Struct, frozen=True):
    settings: SshSettings
    is_explicit: bool  # the user has asked for a login, so it lingers in any case


class Report(Struct, frozen=True, tag=True):
    problem: str | None = None


class Master:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._users: set[asyncio.Task[None]] = set()
        self._last_use = asyncio.get_running_loop().time()
        self._must_quit = False

    def take_user(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        def end(task: asyncio.Task[None]) -> None:
            writer.close()
            self._users.remove(task)
            self._last_use = task.get_loop().time()

        self._users.add(task := asyncio.create_task(self._serve(reader, writer)))
        task.add_done_callback(end)

    async def until_over(self, linger_s: float) -> None:
        while self._connection.is_open and not self._must_quit:
            if not self._users and asyncio.get_running_loop().time() > self._last_use + linger_s:
                return
            await asyncio.sleep(_LOOK_S)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if not self._connection.is_open:
            return
        writer.write(ASKED if self._connection.needed_a_person else NOT_ASKED)
        request = await sockets.receive(reader, Run | Quit)
        self._must_quit |= isinstance(request, Quit)
        running = [asyncio.create_task(self._run(request, writer))] if isinstance(request, Run) else []
        try:
            await reader.read()
        finally:
            await cancel_all(running)

    async def _run(self, request: Run, writer: asyncio.StreamWriter) -> None:
        try:
            sockets.send(writer, await self._connection.run(request.command, request.stdin))
        except ChannelRefused:
            sockets.send(writer, False)


async def _log_in(settings: SshSettings, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> Connection:
    """It is cancelled if the command goes away."""
    answers, login = asyncio.Queue[str | bool](), asyncio.current_task()
    assert login

    async def listen() -> None:
        while (answer := await sockets.receive(reader, str | bool)) is not None:
            answers.put_nowait(answer)
        login.cancel()

    async def ask(question: Question) -> str | None:
        sockets.send(writer, question)
        if question.kind == "banner":
            return ""
        return answer if isinstance(answer := await answers.get(), str) else None

    listening = asyncio.create_task(listen())
    try:
        return await clients.log_in(settings, ask)
    finally:
        listening.cancel()


async def _live(link: socket.socket) -> None:
    reader, writer = await asyncio.open_unix_connection(sock=link)
    order: Order = await sockets.receive(reader, Order)
    path = Path(str(sockets.path_for(order.settings, make=True)))
    try:
        connection = await _log_in(order.settings, reader, writer)
    except Unreachable as error:
        sockets.send(writer, Report(error.why if isinstance(error, LoginNeeded) else str(error)))
        return
    try:
        os.chdir("/")
        master = Master(connection)
        with closing(await asyncio.start_unix_server(master.take_user, path, limit=2**22)):
            inode = path.stat().st_ino
            sockets.send(writer, Report())
            writer.close()
            await master.until_over(LINGER_S if connection.needed_a_person or order.is_explicit else BRIEFLY_S)
            if path.stat().st_ino == inode:  # or the next master has it already
                path.unlink()
    finally:
        await connection.close()


if __name__ == "__main__":
    if os.fork():  # so that it is nobody's child
        sys.exit()
    try:
        asyncio.new_event_loop().run_until_complete(_live(socket.socket(fileno=0)))
    finally:
        os._exit(0)  # a thread may still wait for a passphrase
