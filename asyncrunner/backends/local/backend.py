"""The backend contract, for this machine. A batch is held by simply not starting it."""

import asyncio
import os
import socket
import subprocess
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from asyncrunner.backends.base import Backend, Ended, Member, Misconfigured, PollResult, Receipt, Site, Unreachable
from asyncrunner.backends.local.attempt import LocalAttempt
from asyncrunner.backends.local.settings import LocalSettings
from asyncrunner.backends.meter import timed_call
from asyncrunner.backends.shell import script, sweeping
from asyncrunner.backends.shell.logs import LocalLogs
from asyncrunner.model.clock import Clock
from asyncrunner.model.state import Batch, Cleanup

T = TypeVar("T")

_BEFORE = f"{script.ONLY_ONCE}\nASYNCRUNNER_SCHEDULER_ID=${{_ar_folder##*/}}.$_ar_index"


class LocalBackend(Backend):
    def __init__(self, settings: LocalSettings, state: Path, clock: Clock) -> None:
        self._clock = clock
        self.max_active = settings.max_active or _usable_cores()
        self.poll_interval = settings.poll
        self._workdir = Path(settings.workdir) if settings.workdir else state / "jobs"
        self.logs = LocalLogs(self._workdir)
        self._watched: dict[tuple[str, int], LocalAttempt] = {}
        self._shown: set[tuple[str, int]] = set()

    async def check(self) -> None:
        await self.prepare({})

    async def prepare(self, params: dict[str, Any]) -> Site:
        try:
            await asyncio.to_thread(self._workdir.mkdir, parents=True, exist_ok=True)
        except OSError as error:
            raise Misconfigured(f"cannot make {self._workdir} ({error.strerror}); set another `workdir`") from None
        return Site(
            str(self._workdir),
            os.path.expanduser("~"),
            is_here=True,
            batch_limit=self.max_active,
            host=socket.gethostname(),
        )

    async def submit(self, batch: Batch, members: Sequence[Member]) -> Receipt:
        files = script.batch_files(batch.folder, members, _BEFORE)

        def write() -> None:
            Path(batch.folder).mkdir(mode=0o700, parents=True, exist_ok=True)
            for name, text in files.items():
                Path(batch.folder, name).write_bytes(text.encode(errors="surrogateescape"))

        await self._blocking(write)
        return Receipt(batch.key)

    async def find(self, batch: Batch) -> Receipt | None:
        return None  # writing the files again does no harm

    async def release(self, batch: Batch) -> None:
        def start() -> None:
            if os.path.isdir(batch.folder):  # else someone has deleted it, and the poll will find its attempts lost
                for index in range(batch.size):
                    LocalAttempt(batch, index).start()

        await self._blocking(start)

    async def remove(self, batch: Batch, indices: Collection[int]) -> None:
        def cancel() -> None:
            for index in indices:
                LocalAttempt(batch, index).cancel()

        await self._blocking(cancel)

    async def discard(self, key: str, duplicate: Receipt) -> None:
        raise AssertionError("a local batch has no duplicates")

    def id_prefix(self, batch: Batch) -> str | None:
        return f"{batch.key}."

    def watch(self, batch: Batch, indices: Collection[int]) -> None:
        self._watched |= {(batch.key, index): LocalAttempt(self._found(batch), index) for index in indices}

    @property
    def is_idle(self) -> bool:
        return not self._watched

    async def poll(self) -> PollResult:
        watched, report = dict(self._watched), PollResult()
        observations = await self._blocking(lambda: [attempt.observe() for attempt in watched.values()])
        for task, seen in zip(watched, observations, strict=True):
            if isinstance(seen, Ended):
                del self._watched[task]
                self._shown.discard(task)
            elif task in self._shown:
                continue
            else:
                self._shown.add(task)
            report.changes.append((*task, seen))
        return report

    async def sweep(self, cleanups: Sequence[Cleanup]) -> None:
        await sweeping.sweep_here(self._workdir, cleanups, self._clock)

    async def close(self) -> None:
        pass

    def _found(self, batch: Batch) -> Batch:
        """The state folder may have been renamed since."""
        here = self._workdir / batch.key
        return replace(batch, folder=str(here)) if str(here) != batch.folder and here.is_dir() else batch

    async def _blocking(self, work: Callable[[], T]) -> T:
        try:
            with timed_call(self._clock):
                return await asyncio.to_thread(work)
        except (OSError, subprocess.CalledProcessError) as error:
            raise Unreachable(f"cannot manage local jobs: {error}") from None


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
