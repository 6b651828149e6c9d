"""Jobs that outlive the program: a background runner sees them through, or whatever runner has the state folder."""

import asyncio
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import AsyncExitStack, suppress

from msgspec.structs import replace

from asyncrunner import AsyncrunnerError, Job, JobRecord, StateError, StateFolder, UnknownJob
from asyncrunner.handover.background import handing_over, keep_going
from asyncrunner.handover.earlier_runs import EarlierRuns
from asyncrunner.handover.place import Place
from asyncrunner.handover.remaining import Remaining, problem_of
from asyncrunner.handover.state_files import StateFiles
from asyncrunner.model.folder_files import SQLITE, ConfigUse
from asyncrunner.sbatch.jobs import passed_on
from asyncrunner.synchronous.follower import Follower

_RUNNER_S = 2  # between looks at whether there is one


class DetachedJobs:
    """Submits and follows jobs. `on_error` is called if they can no longer be followed. `place` is for messages."""

    def __init__(
        self,
        config: str | None,
        place: Place,
        state: str,
        on_end: Callable[[JobRecord], None],
        on_error: Callable[[Exception], None],
    ) -> None:
        self.place = place
        self._config = config
        self._files = StateFiles(state)
        self._folder = StateFolder(state)
        self.follower = Follower(self._folder, self.place, on_end)
        self._on_error = on_error
        self._stack = AsyncExitStack()
        self._database: int | None = None  # its inode
        self._tasks: list[asyncio.Task[None]] = []
        self._has_had_runner = False  # until then, a stored backend problem may already have been repaired

    async def open(self, *, to_submit: bool) -> None:
        """`to_submit` makes the state folder, and gives a background runner this program's environment."""
        if to_submit:
            async with handing_over(self._config, str(self._files.path), as_run=True):
                self._has_had_runner = True
        await self._stack.enter_async_context(self._folder)
        self._database = self._database_now()
        work = self.follower.run(await self._folder.last_event_id()), self._keep_a_runner()
        self._tasks = [asyncio.create_task(each) for each in work]
        for task in self._tasks:
            task.add_done_callback(self._report)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._stack.aclose()

    async def submit(self, script: str, jobs: Sequence[Job]) -> None:
        """Submits jobs that run `script` in this program's environment. An ended job of the same name runs again."""
        async with self.follower.adding:
            async with handing_over(self._config, str(self._files.path)) as runner:
                key = await runner.add_script(script, environment=passed_on(os.environ))
                records = await runner.submit_many([replace(job, script=key) for job in jobs], again=True, replace=True)
                config = ConfigUse.of(self._config).path
                await EarlierRuns(self._files).move(runner, config, {record.name for record in records})
            self.follower.add(records)

    async def follow(self, name: str) -> JobRecord:
        """Follows a job that was submitted earlier. Raises UnknownJob."""
        async with self.follower.adding:
            self.follower.add([record := await self._folder.get(name)])
        return record

    def has_lost_its_state(self) -> bool:
        """A database that was deleted can still be read, but nothing changes in it."""
        return self._database != self._database_now()

    def _database_now(self) -> int | None:
        with suppress(OSError):
            return (self._files.path / SQLITE).stat().st_ino
        return None

    async def find(self, name: str) -> JobRecord | None:
        with suppress(UnknownJob):
            return await self._folder.get(name)
        return None

    async def cancel(self, names: Iterable[str], timeout: float = 60) -> list[JobRecord]:
        """Cancels those of the jobs that exist, after any submission that is under way."""
        async with self.follower.adding:
            known = [name for name in names if name in self.follower.states or await self.find(name)]
        return await self._folder.cancel(known, timeout=timeout) if known else []

    async def _keep_a_runner(self) -> None:
        """A background runner may be killed, and stops by itself for a backend that needs repair."""
        remaining = Remaining(self.follower.states)
        while True:
            await asyncio.sleep(_RUNNER_S)
            if not self.follower.states:
                continue
            if self.has_lost_its_state():
                raise StateError(
                    f"the state in {self._files.path} was deleted or moved, so its jobs cannot be followed"
                )
            if self._has_had_runner and (broken := await remaining.blocking_backends(self._folder)):
                raise AsyncrunnerError(f"{problem_of(broken[0])}. The jobs are kept")
            if not await self._folder.has_runner():
                async with self._files.turn.held():
                    await keep_going(self._files, self._folder)
            self._has_had_runner = True

    def _report(self, task: "asyncio.Task[None]") -> None:
        if not task.cancelled() and isinstance(error := task.exception(), Exception):
            self._on_error(error)
