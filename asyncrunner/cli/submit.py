"""`asyncrunner submit` and `wait`, for jobs that another process sees through."""

from typing import Any

import click

from asyncrunner import JobRecord
from asyncrunner.cli import accounts
from asyncrunner.cli.common import asynchronous, shared_options
from asyncrunner.cli.job_options import JobsCommand, hand_over, job_options, jobs_given, say_what_is_skipped
from asyncrunner.cli.remote import RESTARTING_S, Place, place_options
from asyncrunner.cli.text import plural, print_json, printable
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.state import LIVE_STATES


@click.command(cls=JobsCommand)
@job_options
@shared_options(uses=("state", "as_json"))
@place_options
@asynchronous
async def submit(
    files: tuple[str, ...], command: list[str], again: bool, place: Place, as_json: bool, **fields: Any
) -> int:
    """Give jobs to the sidecar, and return once it has stored them. Submitting a job again adds nothing.

    JOBS_FILE is .jsonl, .yaml, or text with one command a line; the options then fill in what its jobs leave out.
    """

    jobs = jobs_given(files, command, fields)
    async with place.client() as client:
        records = await hand_over(jobs, client, again)
    say_what_is_skipped(records, place, as_json)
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
@shared_options(uses=("state", "as_json"))
@place_options
@asynchronous
async def wait(names: tuple[str, ...], tool: str | None, place: Place, as_json: bool) -> int:
    """Wait until jobs have ended or paused. Without names, that is all that there are now."""
    from asyncrunner.cli.watching import watch

    if names and tool is not None:
        raise click.UsageError("give either the jobs' names or --tool")

    async def chosen(jobs: JobSource) -> list[JobRecord]:
        return [await jobs.get(name) for name in names] or await jobs.jobs(tool=tool)

    return await watch(place.view(RESTARTING_S), chosen, place, as_json)
