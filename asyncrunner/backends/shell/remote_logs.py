"""Reading attempts' logs behind a transport. No command takes long, since polls may be waiting for its channel."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from functools import partial
from shlex import quote

from msgspec.structs import replace

from asyncrunner.backends.base import LogFile, Shrunk, cancel_all
from asyncrunner.backends.shell import excerpts
from asyncrunner.backends.shell.logs import FIRST_LOOK, TIME_LIMIT, TOO_SLOW, Searches, as_they_are_read
from asyncrunner.backends.shell.pieces import Pieces
from asyncrunner.backends.shell.read_ahead import read_ahead
from asyncrunner.backends.shell.transport import Transport
from asyncrunner.backends.shell.transport.base import NoAnswer
from asyncrunner.diagnosis import scanner
from asyncrunner.diagnosis.scanner import Clues

QUICK = 2  # seconds for which logs that are fetched together wait for one another
GAP_S, GAP_EVERY_S = 0.25, 1  # a pause in a download, in which another process that shares the login can have a channel
_SHRUNK = 9


class RemoteLogs:
    """Fetches a short tail of many logs at once, and then excerpts of those in which more may matter."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._searches = Searches()
        self._pieces_of_tails = Pieces(begin_large=True)  # most logs are short
        # These leave some of the transport's channels for polls, and keep the processes on a dead mount few.
        self._two_looks, self._one_search = asyncio.Semaphore(2), asyncio.Semaphore(1)
        self._reading_ahead = asyncio.Semaphore(2)

    async def inspect(self, logs: Sequence[LogFile]) -> AsyncGenerator[tuple[int, Clues], None]:
        tails = await self._tails(logs, QUICK)
        slow = [file for file, tail in zip(logs, tails, strict=True) if tail is None]
        large = [file for file, tail in zip(logs, tails, strict=True) if tail and len(tail) > FIRST_LOOK]
        slow_tails, weighty = asyncio.create_task(self._slow_tails(slow)), asyncio.create_task(self._weighty(large))

        async def inspect_one(file: LogFile, tail: bytes | None) -> Clues:
            tail = (await slow_tails).get(file) if tail is None else tail
            if not tail:
                return TOO_SLOW if tail is None else Clues(is_missing=True)
            clues = await self._searches.of_text(file, tail[1:])
            if len(tail) <= FIRST_LOOK:
                return clues
            quick, with_weighty_words = await weighty
            if clues.is_settled and file in quick and file not in with_weighty_words:
                return clues
            is_at_hand = file in quick or await self._read_ahead([file], excerpts.reading)
            in_all = await self._search_the_rest(file, tail[1:]) if is_at_hand else None
            return in_all or replace(clues, why_unread="only its end could be read in time")

        try:
            async with aclosing(as_they_are_read(map(inspect_one, logs, tails))) as results:
                async for result in results:
                    yield result
        finally:
            await cancel_all([slow_tails, weighty])

    async def _tails(self, logs: Sequence[LogFile], seconds: float) -> list[bytes | None]:
        """None for those that take longer."""
        tails: list[bytes | None] = []
        while some := logs[len(tails) :][: self._pieces_of_tails.size // FIRST_LOOK]:
            with self._pieces_of_tails.timed() as piece:
                tails += (fetched := await self._transport.read_each(list(map(_tail, some)), seconds, is_bulk=True))
                piece.carried = sum(map(len, filter(None, fetched)))
        return tails

    async def _slow_tails(self, logs: list[LogFile]) -> dict[LogFile, bytes | None]:
        cached = await self._read_ahead(logs, _tail)
        return dict(zip(cached, await self._tails(cached, TIME_LIMIT), strict=True))

    async def _weighty(self, logs: list[LogFile]) -> tuple[set[LogFile], set[LogFile]]:
        """Those that are quick to read, and of those the ones with a scheduler's message or a site's marker."""
        if not logs:
            return set(), set()
        async with self._two_looks:
            commands = list(map(excerpts.any_weighty, logs))
            outputs = await self._transport.read_each(commands, QUICK, excerpts.definitions(), is_bulk=True)
        quick = {file: output for file, output in zip(logs, outputs, strict=True) if output is not None}
        return set(quick), {file for file, output in quick.items() if output}

    async def _read_ahead(self, logs: list[LogFile], command: Callable[[LogFile], str]) -> list[LogFile]:
        """Those that the host now has in its cache."""
        if not logs:
            return []
        async with self._reading_ahead:
            ended = await read_ahead(self._transport, list(map(command, logs)), TIME_LIMIT)
        return [file for file, has_ended in zip(logs, ended, strict=True) if has_ended]

    async def _search_the_rest(self, file: LogFile, tail: bytes) -> Clues | None:
        """None if that cannot be done. That fails some jobs, so the host must have answered between two tries."""
        for _ in range(2):
            try:
                async with self._one_search:
                    result = await self._transport.run(excerpts.printing(file), excerpts.definitions(), is_bulk=True)
                if result.status:  # the host lacks a tool, for instance
                    return await self._searches.of_text(file, await self._last_bytes(file.path, scanner.TAIL))
                found = excerpts.parse(result.stdout)
                return await self._searches.run(
                    partial(scanner.inspect_excerpts, found, tail, file.at_least, file.markers)
                )
            except (NoAnswer, TimeoutError, FileNotFoundError, Shrunk):
                await self._transport.run(":")
        return None

    async def _last_bytes(self, path: str, count: int) -> bytes:
        text = bytearray()
        async with aclosing(self.read(path, max(0, await self.size(path) - count))) as pieces:
            while len(text) < count and (piece := await anext(pieces, None)):
                text += piece
        return bytes(text)

    async def read(self, path: str, offset: int) -> AsyncGenerator[bytes, None]:
        pieces, clock, file = Pieces(), asyncio.get_running_loop(), quote(path)
        gap_at = clock.time() + GAP_EVERY_S
        while True:
            size = pieces.size
            checks = f"[ -f {file} ] && [ -r {file} ] || exit; [ $(wc -c <{file}) -ge {offset} ] || exit {_SHRUNK}"
            with pieces.timed() as piece:
                command = f"{checks}; tail -c +{offset + 1} {file} | head -c {size}"
                result = await self._transport.run(command, is_bulk=True)
                piece.carried = len(result.stdout)
            if result.status == _SHRUNK:
                raise Shrunk
            if result.status:
                raise FileNotFoundError(path)
            yield result.stdout
            if len(result.stdout) < size:
                return
            offset += size
            if clock.time() > gap_at:
                await asyncio.sleep(GAP_S)
                gap_at = clock.time() + GAP_EVERY_S

    async def size(self, path: str) -> int:
        result = await self._transport.run(f"[ -f {quote(path)} ] && wc -c <{quote(path)}")
        if result.status:
            raise FileNotFoundError(path)
        return int(result.stdout)


def _tail(file: LogFile) -> str:
    """Its output begins with one byte that says that the file exists."""
    path = quote(file.path)
    fresh = f"[ ! {path} -ot {quote(file.not_older_than)} ] && " if file.not_older_than else ""
    # head, because tail goes on for as long as the file grows.
    return f"[ -e {path} ] && printf + && [ -f {path} ] && {fresh}tail -c {FIRST_LOOK} {path} | head -c {FIRST_LOOK}"
