"""Reading attempts' logs, here or behind a transport."""

import asyncio
import errno
import logging
import os
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from pathlib import Path
from shlex import quote

import aiofiles
from msgspec.structs import replace

from asyncrunner.backends.base import LogFile, Shrunk, Unreachable
from asyncrunner.backends.shell.transport import Transport
from asyncrunner.diagnosis import scanner
from asyncrunner.diagnosis.scanner import Clues

log = logging.getLogger("asyncrunner")

FIRST_LOOK = 64 * 1024
PIECE = 4 * 2**20
_SHRUNK = 9


class LocalLogs:
    def __init__(self, workdir: Path | None = None) -> None:
        """With a `workdir`, a batch's log is also looked for there: the folder above it may have been renamed."""
        self._workdir = workdir

    def find(self, path: str) -> str:
        if (
            self._workdir
            and not os.path.exists(path)
            and (moved := self._workdir.joinpath(*Path(path).parts[-2:])).exists()
        ):
            return str(moved)
        return path

    async def inspect(self, logs: Sequence[LogFile]) -> AsyncGenerator[tuple[int, Clues], None]:
        for each in enumerate(await self._inspect(logs)):
            yield each

    async def _inspect(self, logs: Sequence[LogFile]) -> list[Clues]:
        return await asyncio.to_thread(lambda: [_inspect_here(replace(f, path=self.find(f.path))) for f in logs])

    async def read(self, path: str, offset: int) -> AsyncIterator[bytes]:
        path = await asyncio.to_thread(self.find, path)
        if not await asyncio.to_thread(os.path.isfile, path):
            raise FileNotFoundError(path)
        async with aiofiles.open(path, "rb") as file:
            if await file.seek(0, os.SEEK_END) < offset:
                raise Shrunk
            await file.seek(offset)
            while chunk := await file.read(2**18):
                yield chunk


def _inspect_here(file: LogFile) -> Clues:
    try:
        if file.not_older_than and os.path.getmtime(file.path) < os.path.getmtime(file.not_older_than):
            return Clues()
        return scanner.inspect_file(file.path, file.at_least, file.markers)
    except OSError as error:
        return Clues(is_missing=error.errno in (errno.ENOENT, errno.ESTALE, errno.EIO))


class RemoteLogs:
    """Fetches tails only: a short one of many logs at once, then the full one of those that showed nothing."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def inspect(self, logs: Sequence[LogFile]) -> AsyncGenerator[tuple[int, Clues], None]:
        for each in enumerate(await self._inspect(logs)):
            yield each

    async def _inspect(self, logs: Sequence[LogFile]) -> list[Clues]:
        tails = await self._transport.run_each([_tail(file, FIRST_LOOK) for file in logs])
        results = await asyncio.to_thread(lambda: [_inspect(*each) for each in zip(logs, tails, strict=True)])
        for position, (file, tail) in enumerate(zip(logs, tails, strict=True)):
            if not results[position].finding and len(tail) > FIRST_LOOK:
                try:
                    whole = (await self._transport.run(_tail(file, scanner.TAIL))).stdout
                except Unreachable:
                    await self._transport.run(":")  # if this passes, it is that log that is too slow
                    log.warning("only the last 64 KiB of %s could be fetched in time", file.path)
                else:
                    results[position] = await asyncio.to_thread(_inspect, file, whole)
        return results

    async def read(self, path: str, offset: int) -> AsyncIterator[bytes]:
        while True:
            piece = f"tail -c +{offset + 1} {quote(path)} | head -c {PIECE}"
            reaches = f"[ $(wc -c <{quote(path)}) -ge {offset} ] || exit {_SHRUNK}"
            result = await self._transport.run(
                f"[ -f {quote(path)} ] && [ -r {quote(path)} ] || exit; {reaches}; {piece}"
            )
            if result.status == _SHRUNK:
                raise Shrunk
            if result.status:
                raise FileNotFoundError(path)
            yield result.stdout
            if len(result.stdout) < PIECE:
                return
            offset += PIECE


def _tail(file: LogFile, size: int) -> str:
    """Its output begins with one byte that says that the file exists."""
    path = quote(file.path)
    fresh = f"[ ! {path} -ot {quote(file.not_older_than)} ] && " if file.not_older_than else ""
    # head, because tail goes on for as long as the file grows.
    return f"[ -e {path} ] && printf + && [ -f {path} ] && {fresh}tail -c {size} {path} | head -c {size}"


def _inspect(file: LogFile, tail: bytes) -> Clues:
    return scanner.inspect_bytes(tail[1:], file.at_least, file.markers) if tail else Clues(is_missing=True)
