"""A command as the state folder's runner."""

import asyncio
import logging
import os
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, redirect_stdout, suppress
from typing import TYPE_CHECKING

import asyncrunner
from asyncrunner import StateError
from asyncrunner.handover.earlier_runs import EarlierRuns, in_words
from asyncrunner.handover.shell import Shell
from asyncrunner.handover.state_files import StateFiles
from asyncrunner.model.folder_files import ConfigUse
from asyncrunner.model.handler import DATABASE_VARIABLE

if TYPE_CHECKING:
    from asyncrunner import Runner

log = logging.getLogger("asyncrunner")

_LAST_CALLER_S = 30
_NAMED = 5  # variables


@asynccontextmanager
async def being_the_runner(config: str | None, state: str, as_json: bool) -> AsyncIterator["Runner"]:
    """A Runner that also listens on the socket, as a sidecar does, so that other commands can hand it jobs."""
    files, path = StateFiles(state), ConfigUse.of(config).path
    async with AsyncExitStack() as stack:
        if as_json:
            stack.enter_context(redirect_stdout(sys.stderr))  # a resolver may print
        stack.callback(files.turn.release)
        await _take_turn(files)
        runner = asyncrunner.Runner(config, state, resume=await _inherits_work(files, path))
        os.environ.pop(DATABASE_VARIABLE, None)  # jobs inherit the environment
        await stack.enter_async_context(runner)
        await stack.enter_async_context(taking_jobs(runner, files, path))
        yield runner


@asynccontextmanager
async def taking_jobs(runner: "Runner", files: StateFiles, config: str) -> AsyncIterator[None]:
    """Listens on the socket. The turn lock is held on entry, released inside the block, and taken again on exit."""
    from asyncrunner.sidecar.server import serving

    async with AsyncExitStack() as stack:
        EarlierRuns(files).remember(config, Shell.here())
        try:
            await stack.enter_async_context(serving(runner, files.state))
        except StateError as error:
            log.warning("`submit` and `adopt` will not find this run: %s", error)
        files.turn.release()
        stack.push_async_callback(_let_callers_finish, files)
        yield


def warn_of_environment(files: StateFiles, config: str, consequence: str) -> None:
    """Warns if this shell's environment differs from the stored one: a runner has only one for all its jobs."""
    earlier = EarlierRuns(files).shells.get(config)
    if names := earlier and earlier.differences(Shell.here()):
        listed = ", ".join(names[:_NAMED]) + (" and more" if names[_NAMED:] else "")
        log.warning("%s, which differs in %s. What a job gets by --env stays its own", consequence, listed)


async def _take_turn(files: StateFiles) -> None:
    if os.path.exists(files.turn.path):  # a folder that turns out to be damaged is left as it is
        await files.turn.take()


async def _let_callers_finish(files: StateFiles) -> None:
    with suppress(TimeoutError, StateError):
        async with asyncio.timeout(_LAST_CALLER_S):
            await _take_turn(files)


async def _inherits_work(files: StateFiles, config: str) -> bool:
    """Whether this command should also run a background runner's jobs, which it does if they have its config."""
    if not os.path.exists(files.background.path) or not files.background.holder():
        return False
    async with asyncrunner.StateFolder(files.path) as jobs:
        configs = await EarlierRuns(files).configs_in_use(jobs)
    if others := configs - {config}:
        log.warning("the background jobs have %s, so they get no new attempt until this ends", in_words(min(others)))
    elif configs:
        warn_of_environment(files, config, "from now on the background jobs get this shell's environment")
    return configs == {config}
