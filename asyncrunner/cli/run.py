"""`asyncrunner run`."""

import os
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Any

import click

import asyncrunner
from asyncrunner import InputError, Job
from asyncrunner.cli.asking import yes_option
from asyncrunner.cli.common import asynchronous, verbose_option
from asyncrunner.cli.job_options import JobsCommand, job_options, say_what_is_skipped, warn
from asyncrunner.cli.running import Running, running_options
from asyncrunner.model.printable import printable
from asyncrunner.model.state import State

if TYPE_CHECKING:
    from asyncrunner import Client, Config, Runner
    from asyncrunner.cli.opening import Planned
    from asyncrunner.cli.work import Work


@click.command(cls=JobsCommand)
@job_options
@click.option("--dry-run", is_flag=True, help="Show what would be submitted and where, and store nothing.")
@yes_option
@running_options
@verbose_option
@asynchronous
async def run(
    files: tuple[str, ...],
    command: list[str],
    again: bool,
    dry_run: bool,
    is_agreed: bool,
    running: Running,
    **options: Any,
) -> int:
    """Run jobs and wait for them, resubmitting as the rules say.

    SCRIPT is a file with #SBATCH lines or a #! line. Options given here override its #SBATCH lines. Put script
    arguments that begin with - after `--`.

    JOBS_FILE is .jsonl, .yaml, or text with one command per line. Options given here are defaults for its jobs.

    With no config and no --on, a script with #SBATCH lines goes to Slurm, and other jobs run on this machine.

    Ctrl-C leaves the jobs running. Repeat the command to resume: it skips the jobs that have ended, but reruns failed
    ones that you have edited.
    """
    from asyncrunner.cli.repeats import check_is_meant
    from asyncrunner.cli.work import work_given

    work = work_given("run", files, command, options)
    dry_run |= work.is_dry_run
    _begin(work, running, dry_run)
    if dry_run:
        return 0
    await check_is_meant(work, running.place, is_agreed)

    async def submit(runner: "Runner | Client") -> dict[str, State]:
        states = await work.submit_for_states(runner, again)
        say_what_is_skipped(states, running.place, running.as_json)
        return states

    return await running.see_through(submit, again)


def _begin(work: "Work", running: Running, dry_run: bool) -> None:
    """Prints where the jobs go. It runs before the state folder is made, so that a mistake leaves none behind."""
    from asyncrunner.cli import opening

    def say(text: str) -> None:
        click.echo(printable(f"{work.path}: {text}" if work.path else text), err=running.as_json)

    if running.config and not dry_run and _is_a_pipe(running.config):  # a pipe can be read only once
        say(f"jobs go where the config in {running.config} says")
        return
    with redirect_stdout(sys.stderr):  # a resolver's file may print
        config = asyncrunner.Config.load(running.config) if running.config else asyncrunner.Config()
    with work.explaining():
        work.fit_to(lambda job: {route.backend_type for route in config.preview([job])[0][1]} or {None})
    if not dry_run and (stand_in := work.stand_in()):
        planned = _unless_refused(stand_in, config)
        say(f"by default {opening.description(planned)}" if planned else "each job goes to its own destination")
    else:
        with work.explaining():
            planned = config.preview(work.jobs())
        say(f"{work.counted(len({job.name for job, _ in planned}))}, {opening.description(planned)}")
    for warning in opening.warnings(planned, has_config=bool(running.config)):
        warn(warning)
    if dry_run:
        opening.show_dry_run(planned, running.as_json)


def _unless_refused(stand_in: Job, config: "Config") -> "Planned":
    """Empty if the stand-in is refused: the file's own jobs may have what it lacks, such as a destination."""
    try:
        return config.preview([stand_in])
    except InputError:
        return []


def _is_a_pipe(name: str) -> bool:
    path = os.path.expanduser(name)
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
