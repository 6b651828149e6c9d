"""`asyncrunner run`."""

import os
from typing import TYPE_CHECKING, Any

import click

import asyncrunner
from asyncrunner.cli.common import asynchronous, verbose_option
from asyncrunner.cli.job_options import JobsCommand, command_given, job_options, say_what_is_skipped, states_of
from asyncrunner.cli.running import Running, running_options
from asyncrunner.model.state import State

if TYPE_CHECKING:
    from asyncrunner import Client, Runner

SMALL_FILE = 256 * 1024  # bytes


@click.command(cls=JobsCommand)
@job_options
@running_options
@verbose_option
@asynchronous
async def run(files: tuple[str, ...], command: list[str], again: bool, running: Running, **fields: Any) -> int:
    """Run jobs until each has ended or paused.

    JOBS_FILE is .jsonl, .yaml, or text with one command a line; the options then fill in what its jobs leave out.
    Ctrl-C leaves the jobs running, and the same line resumes.
    """
    job = command_given(files, command, fields)
    if not job and not os.path.exists(os.path.expanduser(running.place.state)) and _may_be_read_twice(files[0]):
        asyncrunner.load_jobs(files[0], **fields)  # so that a mistake leaves no state folder behind

    async def submit(runner: "Runner | Client") -> dict[str, State]:
        if job:
            states = states_of([await runner.submit(job, again=again)])
        else:
            states = await runner.submit_file(files[0], again=again, **fields)
        say_what_is_skipped(states, running.place, running.as_json)
        return states

    return await running.see_through(submit, again)


def _may_be_read_twice(name: str) -> bool:
    """A pipe may not, and a large file would take too long. Of a missing file, there is only the error to give."""
    path = os.path.expanduser(name)
    return os.path.getsize(path) <= SMALL_FILE if os.path.isfile(path) else not os.path.exists(path)
