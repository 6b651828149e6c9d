"""Finding a runner for jobs that are already stored, as `resume` and `retry` do."""

from collections.abc import Iterable
from contextlib import AsyncExitStack

import asyncrunner
from asyncrunner import InputError, JobRecord
from asyncrunner.cli.background import check_can_be_read_again, keep_going, needs_a_sidecar
from asyncrunner.cli.memory import Memory, NotRemembered, in_words
from asyncrunner.cli.remote import has_runner
from asyncrunner.cli.shell import Shell
from asyncrunner.cli.state_files import StateFiles
from asyncrunner.model.folder_files import ConfigUse
from asyncrunner.model.job_source import JobSource


async def carry_on(files: StateFiles, jobs: JobSource) -> None:
    """Raises NotRemembered, unless a runner is alive. One that is may end before the jobs do, so it gets a follower."""
    try:
        if files.is_on_postgres():
            raise needs_a_sidecar(files)
        async with files.turn.held():
            await keep_going(files, jobs)
    except NotRemembered:
        if not await has_runner(jobs):
            raise


async def move_to(config: str, files: StateFiles, jobs: JobSource) -> None:
    """Put the unfinished jobs under this config."""
    check_can_be_read_again(config)
    path = ConfigUse.of(config).path
    if files.is_on_postgres():
        return
    async with files.turn.held(), AsyncExitStack() as stack:
        memory = Memory(files)
        if files.is_run_in_background() and memory.latest.path != path:
            await stack.enter_async_context(asyncrunner.Runner(config, files.path, resume=False))
        elif (holder := files.runner.holder()) and memory.latest.path != path:
            raise InputError(f"the runner ({holder}) has {in_words(memory.latest.path)}; stop it first")
        elif path not in memory.shells:
            asyncrunner.Config.load(config)
        if path not in memory.shells:  # the jobs' own is better than this one, which may be cron's
            earlier = [memory.shells[each] for each in await memory.configs_in_use(jobs) if each in memory.shells]
            memory.remember(path, earlier[0] if earlier else Shell.here())
        await memory.move(jobs, path)


async def check_may_join(files: StateFiles, jobs: JobSource, retried: Iterable[JobRecord]) -> None:
    """A background runner would start them under its own config."""
    if not files.background.holder():
        return
    memory = Memory(files)
    configs = await memory.configs_in_use(jobs) or {memory.latest.path}
    for job in retried:
        if (config := memory.config_of(job)) not in configs:
            raise InputError(
                f"the job {job.name!r} was run with {in_words(config)}, and the background runner has "
                f"{in_words(min(configs))}; retry it when that has ended, or repeat its `run` line with --again"
            )
