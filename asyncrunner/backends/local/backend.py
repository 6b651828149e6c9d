"""The backend contract, for this machine. A batch is held by simply not starting it."""

import os
import socket
import subprocess
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from asyncrunner.backends.base import (
    Backend,
    Ended,
    Member,
    Misconfigured,
    PollResult,
    Receipt,
    Running,
    Site,
    Unreachable,
)
from asyncrunner.backends.hanging import in_a_thread
from asyncrunner.backends.local.attempt import LocalAttempt
from asyncrunner.backends.local.settings import LocalSettings
from asyncrunner.backends.meter import timed_call
from asyncrunner.backends.shell import script, sweeping
from asyncrunner.backends.shell.logs import LocalLogs
from asyncrunner.backends.shell.shared_files import LocalFiles
from asyncrunner.model.clock import Clock
from asyncrunner.model.state import Batch, Cleanup

TIME_LIMIT = 1  # seconds for which a poll waits for an attempt's files

_BEFORE = f"{script.ONLY_ONCE}\nASYNCRUNNER_SCHEDULER_ID=${{_ar_folder##*/}}.$_ar_index"


class LocalBackend(Backend):
    """Starts a supervisor for each attempt, and reads what that leaves in the batch's folder."""

    def __init__(self, settings: LocalSettings, state: Path, clock: Clock) -> None:
        self._clock = clock
        self.max_active = settings.max_active or _usable_cores()
        self.poll_interval = settings.poll
        self._workdir = Path(settings.workdir) if settings.workdir else state / "jobs"
        self.logs = LocalLogs(self._workdir)
        self.shared_files = LocalFiles()
        self._watched: dict[tuple[str, int], LocalAttempt] = {}
        self._seen: deque[tuple[tuple[str, int], Running | Ended]] = deque()  # by threads, and not yet reported

    async def check(self) -> None:
        await self.prepare({})

    async def prepare(self, params: dict[str, Any]) -> Site:
        try:
            await in_a_thread(lambda: self._workdir.mkdir(parents=True, exist_ok=True), None)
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
        if (stored := members[0].script) and stored.environment:
            files["environment"] = os.fsdecode(b"\0".join(stored.environment))  # for the supervisor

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
            for index in range(batch.size):
                LocalAttempt(batch, index).start()

        await self._blocking(start)

    async def remove(self, batch: Batch, indices: Collection[int]) -> None:
        for index in indices:
            if attempt := self._watched.get((batch.key, index)):
                attempt.is_to_be_cancelled = True  # by the next poll, which is safe from a folder that hangs
            else:
                await self._blocking(LocalAttempt(batch, index).cancel)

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
        """An attempt whose files hang is passed over by later polls, until they answer."""
        report, watched = PollResult(), list(self._watched.items())
        troubles: list[OSError] = []

        def look() -> int:
            free = 0
            for task, attempt in watched:
                if attempt.in_use.acquire(blocking=False):
                    free += 1
                    try:
                        self._seen.append((task, attempt.observe()))
                    except OSError as error:
                        troubles.append(error)
                    finally:
                        attempt.in_use.release()
            return free

        with suppress(TimeoutError), timed_call(self._clock):
            if await in_a_thread(look, TIME_LIMIT) == len(troubles) and watched:  # none could be looked at
                why = troubles[0] if troubles else f"their folders in {self._workdir} do not answer"
                report.problem = Unreachable(f"cannot manage local jobs: {why}")
        while self._seen:
            task, seen = self._seen.popleft()
            if task in self._watched and (isinstance(seen, Ended) or not self._watched[task].is_shown):
                report.changes.append((*task, seen))
                self._watched[task].is_shown = True
                if isinstance(seen, Ended):
                    del self._watched[task]
        return report

    async def sweep(self, cleanups: Sequence[Cleanup]) -> None:
        await sweeping.sweep_here(self._workdir, cleanups, self._clock)

    async def close(self) -> None:
        pass

    def _found(self, batch: Batch) -> Batch:
        """The state folder may have been renamed since."""
        here = self._workdir / batch.key
        return replace(batch, folder=str(here)) if str(here) != batch.folder and here.is_dir() else batch

    async def _blocking(self, work: Callable[[], None]) -> None:
        try:
            with timed_call(self._clock):
                await in_a_thread(work, None)
        except (OSError, subprocess.CalledProcessError) as error:
            raise Unreachable(f"cannot manage local jobs: {error}") from None


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
