"""The process that makes a login and keeps it for all of the user's commands, as OpenSSH's ControlMaster does.

Its standard input is a socket to the command that started it. That sends an Order, answers each Question, and gets a
Report. Answers go on to the host, and are not kept.
"""

import asyncio
import os
import socket
from contextlib import closing

from msgspec import Struct

from asyncrunner.backends.base import FirstLoginNeeded, LoginNeeded, Unreachable, cancel_all
from asyncrunner.backends.shell.settings import SshSettings
from asyncrunner.backends.shell.transport.ssh import clients, needs_person, sockets
from asyncrunner.backends.shell.transport.ssh.connection import ChannelRefused, Connection
from asyncrunner.backends.shell.transport.ssh.master_client import GREETING, Quit, Run
from asyncrunner.backends.shell.transport.ssh.questions import Question, Questions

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
        writer.write(GREETING)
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


class _Command:
    """The command that has started us. If it goes away during the login, that is cancelled."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._answers = asyncio.Queue[str | bool]()
        self._listening = asyncio.create_task(self._listen(reader, asyncio.current_task()))

    async def ask(self, question: Question) -> str | None:
        sockets.send(self._writer, question)
        if question.kind == "banner":
            return ""
        return answer if isinstance(answer := await self._answers.get(), str) else None

    def report(self, problem: str | None) -> None:
        self._listening.cancel()
        sockets.send(self._writer, Report(problem))
        self._writer.close()

    async def _listen(self, reader: asyncio.StreamReader, login: asyncio.Task[object] | None) -> None:
        while (answer := await sockets.receive(reader, str | bool)) is not None:
            self._answers.put_nowait(answer)
        if login:
            login.cancel()


async def _live(link: socket.socket) -> None:
    reader, writer = await asyncio.open_unix_connection(sock=link)
    order: Order = await sockets.receive(reader, Order)
    settings, command = order.settings, _Command(reader, writer)
    questions = Questions(command.ask)
    try:
        path = await sockets.master_path(settings)
        connection = await clients.log_in(settings, questions)
    except Unreachable as error:
        why = error.why if isinstance(error, LoginNeeded) else str(error)
        if questions.were_asked:
            earlier, credentials = needs_person.read(settings), await needs_person.credentials_at_hand(settings)
            needs_person.write(settings, why, bool(earlier and earlier.was_cut), credentials)
        command.report(str(FirstLoginNeeded(why)) if isinstance(error, LoginNeeded) else why)
        return
    try:
        if questions.were_asked:  # as if it had been cut, in case we are killed
            why, credentials = needs_person.usual_reason(settings), await needs_person.credentials_at_hand(settings)
            needs_person.write(settings, why, True, credentials)
        else:
            needs_person.remove(settings)
        os.chdir("/")
        master = Master(connection)
        with closing(await asyncio.start_unix_server(master.take_user, path, limit=2**22)):
            inode = path.stat().st_ino
            command.report(None)
            await master.until_over(LINGER_S if questions.were_asked or order.is_explicit else BRIEFLY_S)
            if questions.were_asked and connection.is_open:
                needs_person.write(settings, why, False, credentials)
            if path.stat().st_ino == inode:  # or the next master has it already
                path.unlink()
    finally:
        await connection.close()


if __name__ == "__main__":
    if os.fork():  # so that it is nobody's child
        os._exit(0)
    try:
        asyncio.new_event_loop().run_until_complete(_live(socket.socket(fileno=0)))
    finally:
        os._exit(0)  # a thread may still wait for a passphrase
