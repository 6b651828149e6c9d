"""Logging in with a person at hand: starting a master, and putting its questions to the terminal."""

import asyncio
import fcntl
import itertools
import logging
import socket
import subprocess
import sys
from contextlib import closing, suppress

from asyncrunner.backends.base import Unreachable, cancel_all
from asyncrunner.backends.hanging import in_a_thread
from asyncrunner.backends.shell.settings import SshSettings
from asyncrunner.backends.shell.transport.ssh import clients, master, sockets
from asyncrunner.backends.shell.transport.ssh.master_client import MasterConnection
from asyncrunner.backends.shell.transport.ssh.questions import Question, ask_on_terminal, has_terminal
from asyncrunner.backends.shell.transport.ssh.sockets import Lease
from asyncrunner.model.units import format_duration

log = logging.getLogger("asyncrunner")

AFTER_AN_ANSWER_S = 120  # or after a banner, for which the host may be silent, as while a phone waits for a tap
RENEWAL_S = 60  # between a runner's signs that it still wants a login


async def log_in(settings: SshSettings, patience: float, *, is_explicit: bool) -> bool:
    """False if there was a login already. `patience` is for the host's first word. Raises Unreachable."""
    path = sockets.prepare_path_for(settings)
    with open(path.with_suffix(".lock"), "w") as lock:
        for looks in itertools.count():
            if _try_to_lock(lock.fileno()):
                break
            if looks == 30:
                log.warning("another command of yours is logging in to %s; answer it, or end it", settings.host)
            await asyncio.sleep(0.1)
        try:
            async with asyncio.timeout(patience) as limit:
                if existing := await clients.borrow(settings):
                    await existing.close()
                    return False
                await _start_master(master.Order(settings, is_explicit), limit)
        except TimeoutError:
            raise Unreachable(f"no answer from {settings.host} within {format_duration(patience)}") from None
    return True


async def log_out(settings: SshSettings) -> bool:
    """False if we have no login there. A ControlMaster of the user's is theirs to close."""
    had_one = False
    for path in sockets.masters(settings):
        if connection := await MasterConnection.open(path):
            await connection.quit()
            await connection.close()
            had_one = True
    return had_one


async def keep_open(settings: SshSettings) -> None:
    """Until it is cancelled, any login there counts as in use."""
    while True:
        for path in sockets.masters(settings):
            if lease := await Lease.take(path):
                lease.close()
        await asyncio.sleep(RENEWAL_S)


async def _start_master(order: master.Order, limit: asyncio.Timeout) -> None:
    ours, theirs = socket.socketpair()

    def start() -> None:
        line = [sys.executable, "-P", "-m", master.__name__]
        with theirs:
            subprocess.run(
                line,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    reader, writer = await asyncio.open_unix_connection(sock=ours)
    asking: list[asyncio.Task[None]] = []

    async def answer(question: Question) -> None:
        limit.reschedule(None)
        unattended = None if question.text else ""  # a host may send an empty question, which needs nobody
        text = await ask_on_terminal(question) if has_terminal() else unattended
        if question.kind != "banner":
            sockets.send(writer, False if text is None else text)
        limit.reschedule(asyncio.get_running_loop().time() + AFTER_AN_ANSWER_S)

    with closing(writer):
        try:
            await in_a_thread(start, None)
            sockets.send(writer, order)
            # It goes on listening during a question, since the host may hang up meanwhile.
            while isinstance(message := await sockets.receive(reader, Question | master.Report), Question):
                asking.append(asyncio.create_task(answer(message)))
        finally:
            await cancel_all(asking)
    if message is None or message.problem:
        raise Unreachable(message.problem if message else f"the process that logs in to {order.settings.host} died")


def _try_to_lock(file: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
