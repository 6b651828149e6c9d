"""The background runner's process. It stops for any other runner, and takes the jobs back when that one has left."""

import asyncio
import logging
import os
from collections.abc import Callable
from contextlib import AsyncExitStack

import click

import asyncrunner
from asyncrunner import AsyncrunnerError, StateError
from asyncrunner.cli import service_log
from asyncrunner.cli.common import asynchronous, verbose_option
from asyncrunner.cli.notices import Notices
from asyncrunner.handover.earlier_runs import EarlierRuns, in_words
from asyncrunner.handover.remaining import Remaining, count_live, problem_of
from asyncrunner.handover.state_files import StateFiles
from asyncrunner.model.errors import Deposed
from asyncrunner.model.folder_files import this_process
from asyncrunner.model.job_source import JobSource

log = logging.getLogger("asyncrunner")

_LOCKS_S = 0.1  # between checks of the lock files
_LOOKS_AT_LOCKS = 5  # checks of the locks for each check of the jobs


class BackgroundRunner:
    def __init__(self, files: StateFiles) -> None:
        self._files = files
        self._was_refused = False
        self.notices = Notices(files)

    async def see_through(self) -> None:
        """Returns holding the turn lock, so that no command hands over jobs while this process exits."""
        try:
            while (config := await self._stand_by()) is not None:
                await self._run(config)
        except AsyncrunnerError as error:
            log.error("%s", error)
            if self._files.background.is_in_place() and (pending := self.notices.pending()):
                await self.notices.send_trouble(pending, str(error))
        else:
            log.info("the work is over")

    async def _stand_by(self) -> str | None:
        """Waits until no other runner is alive. Returns the config to run with, or None if no job is left."""
        self._check_folder()
        async with asyncrunner.StateFolder(self._files.path) as jobs:
            while not await self._may_end(jobs):
                if self._is_free() and (config := await EarlierRuns(self._files).config_to_resume(jobs)) is not None:
                    return config
                await self._pause(until=self._is_free)
        return None

    async def _run(self, config: str) -> None:
        from asyncrunner.cli.service import log_troubles
        from asyncrunner.sidecar.server import serving

        files, remaining = self._files, Remaining()
        EarlierRuns(files).shells[config].enter()
        async with AsyncExitStack() as stack:
            try:
                runner = await stack.enter_async_context(asyncrunner.Runner(config or None, files.path))
            except StateError:
                if self._was_refused and self._is_free():
                    raise
                self._was_refused = True  # perhaps by a runner that was quicker, and has already left
                return
            self._was_refused = False
            await stack.enter_async_context(serving(runner, files.path))
            log.info("%s sees the jobs through, with %s", this_process(), in_words(config))
            stack.callback(asyncio.create_task(log_troubles(runner)).cancel)
            while not files.takeover.holder():
                if await self._is_finished(runner, remaining):
                    return
                await self._pause(until=files.takeover.holder)
            log.info("making way for another runner")

    async def _is_finished(self, runner: JobSource, remaining: Remaining) -> bool:
        """Raises AsyncrunnerError if all that is left waits for a repair. A login is worth waiting for."""
        try:
            if await self._may_end(runner):
                return True
            # Checked again under the turn lock, since a command may just have added other jobs.
            broken = await remaining.blocking_backends(runner)
            is_blocked = broken and not any(each.needs_login for each in broken) and self._files.turn.try_to_take()
            if is_blocked and (broken := await remaining.blocking_backends(runner)):
                raise AsyncrunnerError(f"{problem_of(broken[0])}. The jobs are kept for `asyncrunner resume`")
        except Deposed:
            raise
        except StateError:  # as on a full disk, which the store has reported and keeps trying
            pass
        self._files.turn.release()
        return False

    async def _may_end(self, jobs: JobSource) -> bool:
        """Only tries the turn lock, since its holder may be waiting for this runner to stop."""
        self._check_folder()
        may_end = not await count_live(jobs) and self._files.turn.try_to_take() and not await count_live(jobs)
        if not may_end:
            self._files.turn.release()
        await self.notices.send_due(jobs)
        return may_end

    def _is_free(self) -> bool:
        return not self._files.takeover.holder() and not self._files.runner.holder()

    def _check_folder(self) -> None:
        if not self._files.background.is_in_place() or self._files.is_on_postgres():
            raise Deposed(f"the state in {self._files.path} was deleted or moved")

    async def _pause(self, until: Callable[[], object]) -> None:
        for _ in range(_LOOKS_AT_LOCKS):
            await asyncio.sleep(_LOCKS_S)
            if until():
                return


@click.command()
@click.argument("state")
@click.argument("lock", type=int)
@verbose_option
@asynchronous
async def main(state: str, lock: int) -> int:
    files = StateFiles(state)
    files.background.fd = lock
    os.set_inheritable(lock, False)
    files.background.sign(this_process())
    with service_log.logging_to_stderr(as_json=False):
        runner = BackgroundRunner(files)
        try:
            await runner.see_through()
        finally:
            files.background.release()
            files.turn.release()
        await runner.notices.finish()
    return 0


if __name__ == "__main__":
    if os.fork():
        os._exit(0)  # at once, since a command waits for this
    main()
