"""Commands over one SSH login, which is made again when it breaks unless that needs a person."""

import asyncio
import logging
import math
import os
import re
import shlex
from collections.abc import Sequence

from asyncrunner.backends.base import Unreachable
from asyncrunner.backends.shell import snippets
from asyncrunner.backends.shell.settings import SshSettings
from asyncrunner.backends.shell.transport.base import BASH, RUN_STDIN, NoAnswer, Result, Transport, one_line
from asyncrunner.backends.shell.transport.ssh.channels import Channels
from asyncrunner.backends.shell.transport.ssh.connection import ChannelRefused, Connection, by_hand
from asyncrunner.backends.shell.transport.ssh.unattended import UnattendedLogins
from asyncrunner.model.clock import Clock
from asyncrunner.model.units import format_duration

log = logging.getLogger("asyncrunner")

PROFILE_TIMEOUT_S = 20
# sshd can send a command's status before the last of its output, and ssh has only 255 for its own failures.
# So the status comes in the output, as its last word.
_STARTS, _ENDS = "asyncrunner-starts", "asyncrunner-ends"
_WHOLE_ANSWER = f"echo {_STARTS}; ({RUN_STDIN}); echo {_ENDS} $?"


class SshTransport(Transport):
    """Each script is a channel of the one connection."""

    is_here = False

    def __init__(
        self, settings: SshSettings, setup: Sequence[str], timeout: float, clock: Clock, before_setup: str = ""
    ) -> None:
        super().__init__(setup, timeout, clock, before_setup)
        self.where = settings.host
        self._settings = settings
        self._logins = UnattendedLogins(settings, clock)
        self._connection: Connection | None = None
        self._connecting = asyncio.Lock()
        self._channels = Channels(clock)
        self._profile: bytes | None = None  # for this connection
        self._node: bytes | None = None  # on which the last good connection has landed
        # Closing a channel does not end its command, so the far side keeps the time limit too.
        limit = ["timeout", "-s", "KILL", str(math.ceil(timeout) + 1)]
        self._command = shlex.join(["exec", *limit, *BASH, _WHOLE_ANSWER])

    async def log_in(self) -> None:
        try:
            async with asyncio.timeout(self.timeout), self._connecting:
                await self._connected()
        except TimeoutError:
            raise self._no_answer() from None

    def _no_answer(self) -> NoAnswer:
        cure = f"; if your ControlMaster hangs, end it with `{by_hand(self._settings, '-O', 'exit')}`"
        return NoAnswer(f"{super()._no_answer()}{cure * self._logins.was_the_user_s}")

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.close()

    # Running

    async def _run(self, setup: str, lines: Sequence[str], shown: str, is_bulk: bool = False) -> Result:
        """The wait for a channel does not count against the time limit."""
        while True:
            async with self._channels.take(is_bulk):
                try:
                    return await super()._run(setup, lines, shown)
                except ChannelRefused:
                    self._channels.note_refusal()

    async def _execute(self, script: bytes) -> tuple[int, bytes, bytes]:
        async with self._connecting:
            connection = await self._connected()
            if self._profile is None:
                self._profile = await self._arrive(connection)
            profile = self._profile
        return await self._communicate(connection, profile + script)

    async def _communicate(self, connection: Connection, script: bytes) -> tuple[int, bytes, bytes]:
        """Raises ChannelRefused if it should wait for our other commands."""
        began = self._clock.monotonic()
        while True:
            try:
                output = await connection.run(self._command, script)
                break
            except ChannelRefused:
                if self._channels.in_use > 1:
                    raise
                await self._wait_for_a_channel(connection, self._clock.monotonic() - began)
        _, starts, answer = output.stdout.partition(f"{_STARTS}\n".encode())
        text, ends, last_words = answer.rpartition(f"{_ENDS} ".encode())
        if ends and (status := re.match(rb"(\d+)\n", last_words)):
            return int(status[1]), text, output.stderr
        if starts or output.status is None:
            raise Unreachable(f"the connection to {self.where} broke before the command had ended")
        return output.status, b"", output.stderr + output.stdout  # bash has not run

    async def _wait_for_a_channel(self, connection: Connection, waited: float) -> None:
        """sshd frees a channel a moment late. Or another process has it, and will soon leave a gap."""
        if waited < 0.8 * self.timeout:
            await asyncio.sleep(min(0.01 + waited, 0.2) if waited < 30 else 2)
        elif connection.is_borrowed:
            cure = "; end your shell or transfer there, or open the ControlMaster with `ssh -fN`"
            cure *= connection.is_the_user_s
            raise Unreachable(
                f"{self.where} allows no more sessions on one login, and another program has them all{cure}"
            )
        else:
            await connection.close()
            raise Unreachable(f"{self.where} refuses to run a command on this connection")

    # Connecting

    async def _connected(self) -> Connection:
        if self._connection and self._connection.is_open:
            return self._connection
        await self.close()
        self._connection, self._profile = await self._logins.connect(), None
        return self._connection

    async def _arrive(self, connection: Connection) -> bytes:
        """Shell that sets up what a login does, so that commands and jobs find what the user finds by hand.

        sshd reads no profile for a command. It is read once for a connection: at many sites that takes seconds,
        and the next connection may land on another login node.
        """
        seconds, folder = min(PROFILE_TIMEOUT_S, self.timeout / 3), self.folder_in_use()
        limit = f"timeout -s KILL {seconds:.1f}"
        look = f"{limit} test -d {shlex.quote(folder)}; [ $? != 1 ] || printf missing" if folder else ":"
        script = f"{snippets.PRINT_PROFILE}\nuname -n; printf '\\0'; {look}; printf '\\0'; _ar_print_profile {limit}"
        _, stdout, _ = await self._communicate(connection, os.fsencode(script))
        node, is_missing, profile, *_ = stdout.split(b"\0") + [b""] * 2
        if is_missing and self._node and node != self._node:
            await connection.close()  # the next may land on the right one
            raise Unreachable(self._wrong_node(os.fsdecode(node), os.fsdecode(self._node), folder, connection))
        self._node = node
        if node and not profile:  # with no node, bash has not run
            log.warning(
                "your login profile on %s could not be read: it exits, or takes over %s, or /tmp is full there. "
                "Commands and jobs will lack what it sets; put that in the backend's `setup`",
                self.where,
                format_duration(seconds),
            )
        keep_path = "PATH=$PATH:$_ar_path"  # which may have what only ~/.bashrc adds
        return os.fsencode(f"_ar_path=$PATH; eval {shlex.quote(os.fsdecode(profile))} 2>/dev/null; {keep_path}\n")

    def _wrong_node(self, node: str, earlier: str, folder: str | None, connection: Connection) -> str:
        anew = ", close the login (`asyncrunner login --close`) and log in again" * connection.is_borrowed
        return (
            f"{self.where} has led to {one_line(node)}, which cannot see {folder} as {one_line(earlier)} did; "
            f"give that node as its `HostName` in ~/.ssh/config{anew}"
        )
