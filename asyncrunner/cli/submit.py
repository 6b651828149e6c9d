"""`asyncrunner submit` and `wait`, for jobs that another process sees through."""

from typing import Any

import click

from asyncrunner import InputError, JobRecord, UnknownJob
from asyncrunner.cli import accounts, naming
from asyncrunner.cli.asking import yes_option
from asyncrunner.cli.common import asynchronous
from asyncrunner.cli.job_options import JobsCommand, job_options, say_what_is_skipped, states_of
from asyncrunner.cli.remote import place_options
from asyncrunner.cli.reruns import reruns_since, say_what_has_changed
from asyncrunner.cli.text import plural, print_json
from asyncrunner.handover.place import PAGE, RESTARTING_S, Place, each_job
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.printable import printable
from asyncrunner.model.state import LIVE_STATES, RUNNING_IT, State

_NOT_SLURM = ("local", "htcondor", "kubernetes")


@click.command(cls=JobsCommand)
@job_options
@place_options
@asynchronous
async def submit(
    files: tuple[str, ...], command: list[str], again: bool, place: Place, as_json: bool, **options: Any
) -> int:
    """Hand jobs to a running `serve` or `run`, without waiting.

    It returns once the jobs are stored. Submitting the same job again does not add a second one.

    SCRIPT is a file with #SBATCH lines or a #! line. Options given here override its #SBATCH lines. Put script
    arguments that begin with - after `--`.

    JOBS_FILE is .jsonl, .yaml, or text with one command per line. Options given here are defaults for its jobs.
    """
    from asyncrunner.cli.work import work_given

    work = work_given("submit", files, command, options)
    work.fit_to(lambda job: {job.backend if job.backend in _NOT_SLURM else None})  # only the sidecar has the config
    if work.is_dry_run:
        raise click.UsageError("the script has --test-only; remove that, or use `asyncrunner run --dry-run`")
    async with place.client() as client:
        after = await client.last_event_id()
        records = await work.submit(client, again)
        if any(RUNNING_IT in (job.reason or "") for job in records):
            await say_what_has_changed(client, await reruns_since(client, after), as_json)
    say_what_is_skipped(states_of(records), place, as_json)
    if as_json:
        print_json({"jobs": [accounts.summary(job) for job in records]})
    elif len(names := list({job.name: None for job in records if job.state in LIVE_STATES})) == 1:
        click.echo(f"Submitted {printable(names[0])}. To follow it: {place.command_line('wait', names[0])}")
    elif names and len(arrays := {job.job.array for job in records}) == 1 and (array := arrays.pop()):
        click.echo(f"Submitted {plural(len(names), 'task')}. To follow them: {place.command_line('wait', array)}")
    elif names:
        click.echo(f"Submitted {plural(len(names), 'job')}. To follow all jobs: {place.command_line('wait')}")
    return 0


@click.command()
@click.argument("names", nargs=-1)
@click.option("--tool", metavar="TOOL", help="Wait for all the jobs of this tool.")
@yes_option
@place_options
@asynchronous
async def wait(names: tuple[str, ...], tool: str | None, is_agreed: bool, place: Place, as_json: bool) -> int:
    """Wait until jobs have ended or paused.

    NAMES are jobs or arrays. Without NAMES or --tool, it waits for all the jobs that exist now.

    Exit status: 0 if all of them succeeded, 1 if some did not.
    """
    from asyncrunner.cli.watching import Chosen, watch

    if names and tool is not None:
        raise click.UsageError("give either the jobs' names or --tool")

    async def chosen(jobs: JobSource) -> Chosen:
        if names:
            return await _named(jobs, names, is_agreed)
        total = sum((await jobs.counts(tool=tool)).values())
        if tool is not None and not total:  # a script would take the status 0 for its jobs' success
            raise InputError(f"no job has the tool {tool!r}; `asyncrunner status` lists the tools")
        if total <= PAGE:
            return await jobs.jobs(tool=tool)
        return {job.name: job.state async for job in each_job(jobs, tool=tool)}

    return await watch(place.view(RESTARTING_S), chosen, place, as_json)


async def _named(jobs: JobSource, names: tuple[str, ...], is_agreed: bool) -> list[JobRecord] | dict[str, State]:
    """A partial name needs confirming, or `wait step1` could report the success of `step10` to a script."""
    records: list[JobRecord] = []
    tasks: dict[str, State] = {}
    for name in names:
        try:
            records.append(await jobs.get(name))
        except UnknownJob:
            if found := await jobs.tasks(name):
                tasks |= found
            else:
                records.append(await naming.job_meant(jobs, name, "Wait for", is_agreed))
    return states_of(records) | tasks if tasks else records
