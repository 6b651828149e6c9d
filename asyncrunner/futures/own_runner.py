"""A runner in this process, on a state folder that no other is using."""

import itertools
import logging
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from asyncrunner import Config, Runner, StateError
from asyncrunner.handover.foreground import taking_jobs
from asyncrunner.handover.place import Place
from asyncrunner.handover.state_files import StateFiles
from asyncrunner.model.folder_files import ConfigUse


@asynccontextmanager
async def own_runner(config: Config | str | None, state: str) -> AsyncIterator[tuple[Runner, Place]]:
    """Calls are not handed to another runner, since they would get its config and its environment."""
    for number in itertools.count(1):
        files = StateFiles(state if number == 1 else os.path.join(state, f"executor-{number}"))
        files.make()
        async with AsyncExitStack() as stack:
            stack.callback(files.turn.release)
            await files.turn.take()
            if files.runner.holder() or files.background.holder():
                continue
            try:
                runner = await stack.enter_async_context(Runner(config, files.path, resume=False))
            except StateError:
                if files.runner.holder():  # a sidecar, which ignores the turn lock, was quicker
                    continue
                raise
            await stack.enter_async_context(taking_jobs(runner, files, ConfigUse.of(config).path))
            if number > 1:
                logging.getLogger("asyncrunner").info("%s has a runner, so these calls go in %s", state, files.path)
            yield runner, Place.from_here(files.path)
            return
