"""A program that stays for as long as a connection does: ssh as a ControlMaster, or the user's ProxyCommand."""

import asyncio
import json
import os
import re
import signal
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from shutil import rmtree
from subprocess import DEVNULL, PIPE, Popen
from tempfile import mkdtemp

from asyncrunner.backends.base import LoginNeeded, cancel_all
from asyncrunner.backends.hanging import in_a_thread
from asyncrunner.backends.shell.transport.ssh.questions import Question, Questions
from asyncrunner.backends.shell.transport.ssh.sockets import SHORT_PATH

# The pipe on its standard input closes when we end, even by kill -9, and then it is killed. $0 is its folder.
_UNTIL_WE_END = 'exec 3<&0; { read _ <&3; rm -rf "$0"; kill 0; } >/dev/null 2>&1 & exec "$@" <&1 3<&-'
_PROGRESS = re.compile(r"(?m)^(Authenticated (to|using|with) |Transferred: |Bytes per second: ).*\n")  # a verbose ssh's


class Program:
    """It has no terminal, so that neither Ctrl-C nor logging out ends it. Any ssh in it brings its questions to us."""

    def __init__(self, host: str, questions: Questions) -> None:
        self._host = host
        self._questions = questions
        self._stack = AsyncExitStack()
        self._answering: set[asyncio.Task[None]] = set()
        self._shown = 0  # characters of its stderr
        self.folder = Path(mkdtemp(prefix="asyncrunner-ssh-", dir=SHORT_PATH))
        self._stack.callback(rmtree, self.folder, ignore_errors=True)

    async def start(self, line: Sequence[str], stream: int = DEVNULL) -> None:
        """`stream` is its input and its output."""

        def take_question(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            self._answering.add(task := asyncio.create_task(self._answer(reader, writer)))
            task.add_done_callback(lambda _: writer.close())

        self._stack.callback((await asyncio.start_unix_server(take_question, self.folder / "questions")).close)
        environment = {
            "DISPLAY": "none",  # without one, OpenSSH before 8.4 does not use SSH_ASKPASS
            **os.environ,
            "SSH_ASKPASS": str(Path(__file__).with_name("askpass")),
            "SSH_ASKPASS_REQUIRE": "force",
            "ASYNCRUNNER_PYTHON": sys.executable,
            "ASYNCRUNNER_QUESTIONS": str(self.folder / "questions"),
        }
        with open(self.folder / "stderr", "wb") as stderr:
            self._process = Popen(
                ["/bin/sh", "-c", _UNTIL_WE_END, self.folder, *line],
                stdin=PIPE,
                stdout=stream,
                stderr=stderr,
                env=environment,
                start_new_session=True,
            )
        self._stack.push_async_callback(self._kill)

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    @property
    def stderr(self) -> str:
        return (self.folder / "stderr").read_text(errors="replace")

    @property
    def messages(self) -> str:
        return _PROGRESS.sub("", self.stderr)

    async def show_messages(self) -> None:
        """ssh prints a site's instructions, and only hands over the questions."""
        new = self.stderr[self._shown :]
        self._shown += len(new)
        await self._questions.show(_PROGRESS.sub("", new))
        if "with partial success" in new:
            await self._questions.expect_a_wait()

    async def stop(self) -> None:
        try:
            await cancel_all(self._answering)
        finally:
            await self._stack.aclose()

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(LoginNeeded):  # which `questions` keeps
            question = Question(*json.loads(await reader.readline()))
            await self.show_messages()
            writer.write(f"{json.dumps(await self._questions.ask(self._host, question))}\n".encode())

    async def _kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        await in_a_thread(self._process.communicate, None)
