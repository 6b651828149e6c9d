"""What a login asks, and the person at the terminal who answers."""

import asyncio
import os
import sys
import termios
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Literal

from msgspec import Struct

from asyncrunner.backends.base import LoginNeeded, cancel_all
from asyncrunner.model.printable import printable

_TERMINAL = "/dev/tty"
_QUIET_S, _NEWS_S = 2, 0.1  # until the first look at what a slow login says, and between looks
_KEYS_S = 0.05  # between looks for an answer. Not every event loop can wait for a terminal


class Question(Struct, frozen=True, tag=True):
    """A `notice` asks for something other than typing, such as touching a key. A `banner` asks for nothing."""

    kind: Literal["secret", "visible", "notice", "banner"]
    text: str


Ask = Callable[[Question], Awaitable[str | None]]  # None for no answer, which ends the login


class Questions:
    """Those of one login, through all its jump hosts. Without `ask`, nobody is there."""

    def __init__(self, ask: Ask | None) -> None:
        self._ask = ask
        self.were_asked = False  # here, or perhaps on a phone
        self.unanswered: LoginNeeded | None = None

    @property
    def is_attended(self) -> bool:
        return self._ask is not None

    async def ask(self, host: str, question: Question) -> str:
        """Raises LoginNeeded."""
        self.were_asked = True
        if self._ask and (answer := await self._ask(question)) is not None:
            return answer
        last_line = question.text.strip().rpartition("\n")[2].rstrip(": ")
        self.unanswered = LoginNeeded(f'the login to {host} got no answer to its question "{last_line}"')
        raise self.unanswered

    async def show(self, text: str) -> None:
        if self._ask and text.strip():
            await self._ask(Question("banner", text))

    async def expect_a_wait(self) -> None:
        """The host may now be silent until a phone is tapped. Any banner, even an empty one, buys it more time."""
        if self._ask:
            await self._ask(Question("banner", ""))


@asynccontextmanager
async def when_slow(show_news: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
    """Around a login. If that takes long, what the host or a proxy says may be why: a link to open, for instance."""

    async def keep_showing() -> None:
        await asyncio.sleep(_QUIET_S)
        while True:
            await show_news()
            await asyncio.sleep(_NEWS_S)

    showing = asyncio.create_task(keep_showing())
    try:
        yield
    finally:
        await cancel_all([showing])


def has_terminal() -> bool:
    """Not under nohup or cron, nor after `&`, where reading would stop the process."""
    with suppress(OSError, ValueError), open(_TERMINAL, "rb", buffering=0) as terminal:
        is_used = any(stream and stream.isatty() for stream in (sys.__stdin__, sys.__stderr__))
        return is_used and os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


async def ask_on_terminal(question: Question) -> str | None:
    """Not by getpass, which cannot be cancelled when the host stops waiting."""
    text = printable(question.text.replace("\r", ""), keep="\n\t")
    with open(_TERMINAL, "r+b", buffering=0) as terminal:
        if question.kind in ("notice", "banner"):
            terminal.write(f"{text.rstrip()}\n".encode() if text.strip() else b"")
            return ""
        usual, mode = termios.tcgetattr(terminal), termios.tcgetattr(terminal)
        if question.kind == "secret":
            mode[3] &= ~termios.ECHO
        try:
            termios.tcsetattr(terminal, termios.TCSAFLUSH, mode)
            terminal.write(text.encode())
            os.set_blocking(terminal.fileno(), False)
            while (line := terminal.read(4096)) is None:
                await asyncio.sleep(_KEYS_S)
                termios.tcsetattr(terminal, termios.TCSANOW, mode)  # after Ctrl-Z and `fg`, the shell has reset it
            return line.decode(errors="replace").rstrip("\r\n") if line else None
        finally:
            with suppress(OSError, termios.error):  # the terminal has hung up
                termios.tcsetattr(terminal, termios.TCSAFLUSH, usual)  # or the shell would get half a password
                terminal.write(b"\n" * (question.kind == "secret"))
