"""`asyncrunner submit` and `wait`, for jobs that another process sees through."""

from typing import Any

import click

import asyncrunner
from asyncrunner.cli import accounts
from asyncrunner.cli.common import asynchronous
from asyncrunner.cli.job_options import JobsCommand, command_given, job_options, say_what_is_skipped, states_of
from asyncrunner.cli.remote import PAGE, RESTARTING_S, Place, each_job, place_options
from asyncrunner.cli.text import plural, print_json, printable
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.state import LIVE_STATES


@click.command(cls=JobsCommand)
@job_options
@place_options
@asynchronous
async def submit(
    files: tuple[str, ...], command: list[str], again: bool, place: Place, as_json: bool, **fields: Any
) -> int:
    """Give jobs to the sidecar, and return once it has stored them. Submitting a job again adds nothing.

    JOBS_FILE is .jsonl, .yaml, or text with one command a line; the options then fill in what its jobs leave out.
    """
    job = command_given(files, command, fields)
    async with place.client() as client:
        if job:
            records = [await client.submit(job, again=again)]
        else:
            records = await client.submit_many(asyncrunner.load_jobs(files[0], **fields), again=again)
    say_what_is_skipped(states_of(records), place, as_json)
    if as_json:
        print_json({"jobs": [accounts.summary(job) for job in records]})
    elif len(names := list({job.name: None for job in records if job.state in LIVE_STATES})) == 1:
        click.echo(f"Submitted {printable(names[0])}. To follow it: {place.command_line('wait', names[0])}")
    elif names:
        click.echo(f"Submitted {plural(len(names), 'job')}. To follow all jobs: {place.command_line('wait')}")
    return 0


@click.command()
@click.argument("names", nargs=-1)
@click.option("--tool", metavar="TOOL", help="Every job of this tool.")
@place_options
@asynchronous
async def wait(names: tuple[str, ...], tool: str | None, place: Place, as_json: bool) -> int:
    """Wait until jobs have ended or paused. Without names, that is all that there are now."""
    from asyncrunner.cli.watching import Chosen, watch

    if names and tool is not None:
        raise click.UsageError("give either the jobs' names or --tool")

    async def chosen(jobs: JobSource) -> Chosen:
        if names or sum((await jobs.counts(tool=tool)).values()) <= PAGE:
            return [await jobs.get(name) for name in names] or await jobs.jobs(tool=tool)
        return {job.name: job.state async for job in each_job(jobs, tool=tool)}

    return await watch(place.view(RESTARTING_S), chosen, place, as_json)
