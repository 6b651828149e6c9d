"""Finding a runner for jobs that are already stored, as `resume` and `retry` do."""

import sys
from collections.abc import Iterable
from contextlib import AsyncExitStack, redirect_stdout
from typing import Any

import asyncrunner
from asyncrunner import InputError, Job, JobRecord
from asyncrunner.cli.login import offer_login
from asyncrunner.handover.background import check_can_be_read_again, keep_going, needs_a_sidecar
from asyncrunner.handover.earlier_runs import EarlierRuns, NotRemembered, in_words
from asyncrunner.handover.place import has_runner
from asyncrunner.handover.shell import Shell
from asyncrunner.handover.state_files import StateFiles
from asyncrunner.model.folder_files import NO_CONFIG, NO_FILE, ConfigUse
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.records import check_within_limits
from asyncrunner.model.spec import own_request, routing_keys


async def carry_on(files: StateFiles, jobs: JobSource) -> None:
    """Starts a background runner, even beside a live runner, which may exit before the jobs end.

    Raises NotRemembered if none can be started and no runner is alive.
    """
    try:
        if files.is_on_postgres():
            raise needs_a_sidecar(files)
        await offer_login(state=files.state)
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
        earlier_runs = EarlierRuns(files)
        if files.is_run_in_background() and earlier_runs.latest.path != path:
            await stack.enter_async_context(asyncrunner.Runner(config, files.path, resume=False))
        elif (holder := files.runner.holder()) and earlier_runs.latest.path != path:
            raise InputError(f"the runner ({holder}) has {in_words(earlier_runs.latest.path)}; stop it first")
        elif path not in earlier_runs.shells:
            asyncrunner.Config.load(config)
        if (
            path not in earlier_runs.shells
        ):  # prefer the jobs' original environment to the current one, which may be cron's
            earlier = [
                earlier_runs.shells[each]
                for each in await earlier_runs.configs_in_use(jobs)
                if each in earlier_runs.shells
            ]
            earlier_runs.remember(path, earlier[0] if earlier else Shell.here())
        await earlier_runs.move(jobs, path)


async def check_may_join(files: StateFiles, jobs: JobSource, retried: Iterable[JobRecord]) -> None:
    """Raises InputError if the live runner has another config than these jobs had.

    It would start them under its own config, perhaps on the login node.
    """
    earlier_runs = EarlierRuns(files)
    latest, remembered = earlier_runs.latest.path, earlier_runs.shells
    has_background = files.background.holder()
    configs = (await earlier_runs.configs_in_use(jobs) or {latest}) if has_background else set()
    may_be_a_run = files.runner.holder() and latest in remembered and not files.is_on_postgres()
    for job in retried:
        config = earlier_runs.config_of(job)
        if has_background and config not in configs:
            other = f"the background runner has {in_words(min(configs))}"
        elif may_be_a_run and config != latest and config in remembered:
            other = f"the runner that is alive has {in_words(latest)}"
        else:
            continue
        raise InputError(
            f"the job {job.name!r} was run with {in_words(config)}, and {other}; "
            "retry it when that has ended, or repeat its `run` line with --again"
        )


def check_within_their_limits(files: StateFiles, retried: Iterable[JobRecord], resources: dict[str, Any]) -> None:
    """Checks `resources` against the config's `limits` now, since a runner would do so only after `retry` exits."""
    if not (given := {key: value for key, value in resources.items() if value is not None}):
        return
    earlier_runs = EarlierRuns(files)
    kinds = {(earlier_runs.config_of(job), repr(routing_keys(job.job))): job for job in retried}
    for (path, _), job in kinds.items():
        try:
            with redirect_stdout(sys.stderr):  # a resolver's file may print
                config = asyncrunner.Config.load(path) if path not in (NO_CONFIG, NO_FILE) else asyncrunner.Config()
            [(_, routes)] = config.preview([job.job])
            [(sized, _)] = asyncrunner.Config().preview([Job(command="true", **given)])
        except InputError:  # the runner, or the retry request itself, will report it
            continue
        check_within_limits(own_request(sized), routes)
