"""What rescues share on every scheduler that is driven by commands.

A rescued job has a link in the user's home on the submit host, which names its rescuer. Making a link is atomic, also
on NFS. So of two state folders only one gets the job.
"""

import os
from collections.abc import Iterable, Sequence
from shlex import quote

from asyncrunner.backends.base import ForeignJob
from asyncrunner.backends.shell.transport import Transport
from asyncrunner.model.portions import portions
from asyncrunner.model.records import FileNow

_FOLDER = "~/.asyncrunner-rescued"
_AT_ONCE = 200  # commands in a call
_READ_S = 20


class ShellRescue:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def claim(self, claims: Sequence[tuple[ForeignJob, str, str]]) -> list[str | None]:
        """If the home folder is not writable, every claim succeeds, and only the state folder records it."""
        commands = [
            f"ln -sT {quote(f'{key} {rescuer}')} {_link(job)} || readlink -n {_link(job)}"
            for job, key, rescuer in claims
        ]
        answers = await self._run_all(commands, f"mkdir -p {_FOLDER}")
        return [_rescuer(job, answer, key) for (job, key, _), answer in zip(claims, answers, strict=True)]

    async def _rescuers(self, jobs: Sequence[ForeignJob]) -> list[str | None]:
        answers = await self._run_all([f"[ -L {_link(job)} ] && readlink -n {_link(job)}" for job in jobs])
        return [_rescuer(job, answer, None) for job, answer in zip(jobs, answers, strict=True)]

    async def _files(self, paths: Iterable[str], most: int) -> dict[str, FileNow]:
        """The files that exist, with the first `most` bytes of each that begins with `#!`."""
        listed = list(dict.fromkeys(paths))
        commands = [
            f"[ -f {path} ] && stat -L -c '%Y %Z' {path} && [ \"$(head -c 2 {path})\" = '#!' ] && head -c {most} {path}"
            for path in map(quote, listed)
        ]
        files = {}
        for path, answer in zip(listed, await self._transport.read_each(commands, _READ_S), strict=True):
            times, _, text = (answer or b"").partition(b"\n")
            if times:  # the later of mtime and ctime, since an older file may have been moved into place
                files[path] = FileNow(changed_at=max(map(int, times.split())), text=text)
        return files

    async def _run_all(self, commands: Sequence[str], *before: str) -> list[bytes]:
        return [each for some in portions(commands, _AT_ONCE) for each in await self._transport.run_each(some, *before)]


def _link(job: ForeignJob) -> str:
    """The link's name has the submit time, since schedulers reuse ids."""
    return f"{_FOLDER}/{quote(f'{job.id}-{job.submitted_at or 0:.0f}')}"


def _rescuer(job: ForeignJob, answer: bytes, own_key: str | None) -> str | None:
    key, _, rescuer = os.fsdecode(answer).partition(" ")
    return f"{rescuer} (to undo that, remove {_link(job)})" if answer and key != own_key else None
