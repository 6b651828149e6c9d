"""Handing jobs to a runner that outlives the command, and starting that runner.

If no runner is alive, the command is itself the runner until its jobs are stored. So it reports any mistake in the
config or the state directly, and the background runner only ever resumes.
"""

import asyncio
import logging
import os
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING

import asyncrunner
from asyncrunner import InputError, StateError
from asyncrunner.handover.earlier_runs import EarlierRuns, NotRemembered, in_words
from asyncrunner.handover.foreground import warn_of_environment
from asyncrunner.handover.place import Place
from asyncrunner.handover.remaining import count_live
from asyncrunner.handover.shell import Shell
from asyncrunner.handover.state_files import UNSIGNED, StateFiles, private
from asyncrunner.model.folder_files import NO_FILE, ConfigUse
from asyncrunner.model.handler import DATABASE_VARIABLE
from asyncrunner.model.job_source import JobSource

if TYPE_CHECKING:
    from asyncrunner import Client, Runner

log = logging.getLogger("asyncrunner")

SILENT_RUNNER_S = 30  # how long to wait for a runner that does not listen: it may be starting or ending
_POLL_S = 0.05


@asynccontextmanager
async def background_client(config: str | None, state: str) -> AsyncIterator["Client"]:
    """A client whose jobs keep being run after this command has ended.

    The turn lock is held inside the block, so do not wait for jobs there. `config` is as `find_config` returns it.
    """
    async with handing_over(config, state) as runner, AsyncExitStack() as stack:
        if not isinstance(runner, asyncrunner.Client):
            from asyncrunner.sidecar.server import serving

            await stack.enter_async_context(serving(runner, state))
            runner = await stack.enter_async_context(Place(state).client())
        yield runner


@asynccontextmanager
async def handing_over(config: str | None, state: str, *, as_run: bool = False) -> AsyncIterator["Runner | Client"]:
    """A runner to submit to, whose jobs are left with a live or a background runner afterwards.

    With `as_run`, the jobs need this shell's environment, so this process takes over from a background runner.
    """
    files, use = StateFiles(state), ConfigUse.of(config)
    if config:
        check_can_be_read_again(config)
        if not files.is_used():
            asyncrunner.Config.load(config)  # so that a mistake leaves no state folder behind
    if files.is_used() and not files.turn.path.exists():
        async with asyncrunner.StateFolder(state):  # so that one that is damaged or too new is left as it is
            pass
    files.make()
    async with files.turn.held():
        async with AsyncExitStack() as stack:
            runner = await _reach_runner(stack, files, use, as_run)
            is_ours = not isinstance(runner, asyncrunner.Client)
            if is_ours or not (files.is_run_in_background() or files.is_on_postgres()):
                await _join_earlier_jobs(files, runner, use.path, as_run, is_ours)
            yield runner
        if not files.is_on_postgres() and not (files.background.holder() and files.runner.holder()):
            async with asyncrunner.StateFolder(state) as jobs:
                await keep_going(files, jobs)


async def keep_going(files: StateFiles, jobs: JobSource) -> None:
    """Starts a background runner if need be, and returns once the live jobs have a runner.

    The caller holds the turn lock. Raises NotRemembered.
    """
    earlier_runs, logged = EarlierRuns(files), _size_of_log(files)
    if (config := await earlier_runs.config_to_resume(jobs)) is None:
        return
    if not files.background.holder():
        earlier_runs.remember(config, shell := earlier_runs.shells[config].with_this_login())
        await _start(files, shell.as_it_is_now())
    while not _has_runner(files) and await count_live(jobs):
        if not files.background.holder():
            raise StateError(f"the jobs are stored, but their runner has stopped: {_last_logged_error(files, logged)}")
        await asyncio.sleep(_POLL_S)


def check_can_be_read_again(config: str) -> None:
    if ConfigUse.of(config).path == NO_FILE:
        asyncrunner.Config.load(config)  # which has the better message for a file that is missing
        raise InputError("a background runner cannot read this config again; save it as a file", file=config)


def needs_a_sidecar(files: StateFiles) -> NotRemembered:
    return NotRemembered(
        f"the jobs of {files.path} are in PostgreSQL, where handlers take the place of a background runner; "
        "start `asyncrunner serve`"
    )


async def _reach_runner(stack: AsyncExitStack, files: StateFiles, use: ConfigUse, as_run: bool) -> "Runner | Client":
    give_up_at = time.monotonic() + SILENT_RUNNER_S
    while True:
        holder, is_background = files.runner.holder(), files.is_run_in_background()
        is_reachable = holder and not files.is_run_elsewhere() and files.is_listening()
        theirs = EarlierRuns(files).latest
        is_same = (theirs.path, theirs.modified_ns) == (use.path, use.modified_ns)
        if is_reachable and is_background and is_same and not as_run:
            break
        if is_reachable and not is_background:
            _check_config_of(holder, files, theirs, use)
            break
        if is_background or not holder:
            if runner := await _become_runner(stack, files, use.path):
                return runner
        elif files.is_run_elsewhere():
            raise StateError(f"the runner of {files.path} is {holder}; type this there, or give another `--state`")
        elif time.monotonic() > give_up_at:
            raise StateError(
                f"the runner of {files.path} ({holder}) takes no jobs from commands; "
                "wait until it has ended, or give another `--state`"
            )
        await asyncio.sleep(_POLL_S)
    return await stack.enter_async_context(Place(files.state).client())


async def _become_runner(stack: AsyncExitStack, files: StateFiles, config: str) -> "Runner | None":
    """Returns None if another process became the runner first."""
    if files.is_on_postgres() or os.environ.get(DATABASE_VARIABLE):
        raise needs_a_sidecar(files)
    runner = asyncrunner.Runner(config or None, files.state, resume=False)
    try:
        await stack.enter_async_context(runner)
    except StateError:
        if files.runner.holder() and not files.is_run_in_background():
            return None
        raise
    if files.is_on_postgres():  # the config has a `database`
        raise needs_a_sidecar(files)
    return runner


def _check_config_of(holder: str | None, files: StateFiles, theirs: ConfigUse, ours: ConfigUse) -> None:
    if theirs.path != ours.path:
        raise InputError(
            f"the runner of {files.path} ({holder}) has {in_words(theirs.path)}, and this line has "
            f"{in_words(ours.path)}; give the same config, or another `--state`"
        )
    if theirs.modified_ns != ours.modified_ns:
        log.warning("%s has changed since the runner (%s) read it; it still uses the old version", ours.path, holder)


async def _join_earlier_jobs(files: StateFiles, jobs: JobSource, config: str, as_run: bool, is_ours: bool) -> None:
    """Checks that the new jobs can share a runner, and so a config and an environment, with the unfinished ones."""
    earlier_runs = EarlierRuns(files)
    configs = await earlier_runs.configs_in_use(jobs)
    if others := configs - {config}:
        move = f", or move them to this one with `{Place(files.state).command_line('resume')} --detach --config FILE`"
        raise InputError(
            f"the unfinished jobs in {files.path} have {in_words(min(others))}, and this line has {in_words(config)}; "
            f"give the same config or another `--state`{move if config else ''}"
        )
    if as_run and not is_ours:
        warn_of_environment(files, config, "the jobs get the environment of the runner that is alive")
    elif as_run and configs:
        warn_of_environment(files, config, "from now on the earlier jobs get this shell's environment")
    if config not in earlier_runs.shells or (is_ours and (as_run or not configs)):
        earlier_runs.remember(config, Shell.here())


async def _start(files: StateFiles, shell: Shell) -> None:
    """Starts the background runner, which forks to detach. It inherits its lock, so it counts as alive at once."""
    async with files.background.held():
        lock = files.background.fd
        assert lock is not None
        files.background.sign("")
        line = [sys.executable, "-P", "-m", "asyncrunner.cli.background_runner", str(files.path), str(lock)]
        try:
            with open(files.log, "ab", opener=private) as output:
                await asyncio.to_thread(
                    subprocess.run,
                    line + ["--verbose"] * log.isEnabledFor(logging.DEBUG),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[lock],
                    env=shell.environment,
                    start_new_session=True,
                )
        except OSError as error:
            raise StateError(f"cannot start a background runner ({error}); mend that, and `resume`") from None


def _has_runner(files: StateFiles) -> bool:
    """A background runner listens only once it has got past all that can stop it from starting."""
    if files.is_run_elsewhere() or files.is_listening():
        return True
    return files.runner.holder() not in (None, UNSIGNED, files.background.holder())


def _size_of_log(files: StateFiles) -> int:
    return os.path.getsize(files.log) if os.path.exists(files.log) else 0


def _last_logged_error(files: StateFiles, start: int) -> str:
    lines = files.log.read_bytes()[start:].decode(errors="replace").splitlines() if _size_of_log(files) else []
    return lines[-1].split(" error ", 1)[-1] if lines else f"see {files.log}, and `resume`"
