"""--notify. Each request is a file in the state folder, so that whichever process sees the jobs end can run it."""

import asyncio
import hashlib
import io
import json
import logging
import subprocess
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path

from msgspec import Struct

import asyncrunner
from asyncrunner.cli.summary import Summary
from asyncrunner.handover import state_files
from asyncrunner.handover.place import Place
from asyncrunner.handover.remaining import Remaining
from asyncrunner.handover.shell import Shell
from asyncrunner.handover.state_files import StateFiles
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.printable import printable

log = logging.getLogger("asyncrunner")


class _Notice(Struct):
    command: str
    names: list[str]
    shell: Shell
    state: str  # as it was typed
    as_json: bool


class Notices:
    def __init__(self, files: StateFiles) -> None:
        self._files = files
        self._folder = files.path / "notify"
        self._known: dict[Path, tuple[_Notice, Remaining]] = {}
        self._commands: list[asyncio.Task[None]] = []

    def add(self, command: str, names: list[str], as_json: bool, is_for_all: bool = False) -> Path:
        """Stores a request. Repeating it adds no second one, even if it `is_for_all` live jobs and fewer are left."""
        line = json.dumps([command, None if is_for_all else sorted(names)])
        path = self._folder / f"{hashlib.sha256(line.encode()).hexdigest()[:24]}.json"
        if not path.exists():
            state_files.write(path, _Notice(command, names, Shell.here(), self._files.state, as_json))
        return path

    def pending(self) -> list[Path]:
        return sorted(self._folder.glob("*.json"))

    async def send_due(self, jobs: JobSource) -> None:
        """Starts the command of each request whose jobs are over. `finish` waits for those commands."""
        pending = self.pending()
        self._known = {path: known for path, known in self._known.items() if path in pending}
        for path in pending:
            if (known := self._read(path)) and await known[1].is_over(jobs):
                await self._send(path, jobs)

    async def send_what_is_left(self) -> None:
        """Called before a command exits, since no other process may be left to send the notices."""
        if self.pending():
            async with asyncrunner.StateFolder(self._files.path) as jobs:
                await self.send_due(jobs)
        await self.finish()

    async def send_trouble(self, paths: list[Path], trouble: str) -> None:
        """Notifies although the jobs have not ended, because they cannot go on until someone acts."""
        async with asyncrunner.StateFolder(self._files.path) as jobs:
            for path in paths:
                await self._send(path, jobs, trouble)

    async def finish(self) -> None:
        await asyncio.gather(*self._commands)

    async def _send(self, path: Path, jobs: JobSource, trouble: str | None = None) -> None:
        if not (known := self._read(path)):
            return
        notice, _ = known
        summary = await Summary.of(jobs, dict.fromkeys(notice.names), Place(notice.state))
        with redirect_stdout(io.StringIO()) as text:
            if trouble and not notice.as_json:
                print(f"error: {printable(trouble)}")
            summary.show(notice.as_json)
        del self._known[path]
        with suppress(FileNotFoundError):
            path.unlink()  # only one process can succeed, so the command runs once
            self._commands.append(asyncio.create_task(_run(notice, text.getvalue().lstrip())))

    def _read(self, path: Path) -> tuple[_Notice, Remaining] | None:
        if path not in self._known and (notice := state_files.read(path, _Notice)):
            self._known[path] = notice, Remaining(set(notice.names))
        return self._known.get(path)


async def _run(notice: _Notice, summary: str) -> None:
    """The command's output goes to stderr, since stdout may be JSON."""
    shell = notice.shell.as_it_is_now()
    try:
        result = await asyncio.to_thread(
            subprocess.run,
            ["bash", "-c", notice.command],
            input=summary.encode(errors="backslashreplace"),
            stdout=sys.__stderr__,
            cwd=shell.folder,
            env=shell.environment,
            umask=shell.umask,
        )
    except OSError as error:
        log.warning("cannot run the --notify command: %s", error)
        return
    if result.returncode:
        log.warning("the --notify command has failed with exit code %d: %s", result.returncode, notice.command)
