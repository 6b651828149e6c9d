"""`asyncrunner forget`."""

from typing import Any

import click

from asyncrunner.cli import groups, naming
from asyncrunner.cli.act import AT_ONCE
from asyncrunner.cli.asking import yes_option
from asyncrunner.cli.common import SOME_FAILED, asynchronous
from asyncrunner.cli.remote import place_options
from asyncrunner.cli.text import plural, print_json
from asyncrunner.handover.place import Place, each_job
from asyncrunner.model.portions import portions
from asyncrunner.model.state import ENDED_STATES, STATES


@click.command()
@click.argument("names", nargs=-1)
@click.option("--tool", metavar="TOOL", help="Select the ended jobs of this tool.")
@click.option(
    "--only", type=click.Choice(ENDED_STATES), multiple=True, help="Select the jobs in this state. May be repeated."
)
@click.option("--like", metavar="JOB", help="Select JOB's whole group in `status --failed`.")
@click.option("--all", "everything", is_flag=True, help="Select every job that has ended.")
@yes_option
@place_options
@asynchronous
async def forget(
    names: tuple[str, ...],
    tool: str | None,
    only: Any,
    like: str | None,
    everything: bool,
    is_agreed: bool,
    place: Place,
    as_json: bool,
) -> int:
    """Delete the records of jobs that have ended.

    Their files stay. A forgotten job that is submitted again runs as a new job.

    NAMES are jobs or arrays. Instead of NAMES, give --all or filters; a job must match every filter.
    """
    if bool(names) == (tool is not None or like is not None or bool(only) or everything):
        raise click.UsageError("give either the jobs' names, or --tool, --only, --like or --all")
    async with place.view() as folder:
        if names:
            states = {
                job.name: job.state for job in await naming.jobs_named(folder, names, STATES, "Forget", is_agreed)
            }
        else:
            alike = None if like is None else await groups.of_the_job_named(folder, like, "Forget", is_agreed)
            found = each_job(folder, state=only or (ENDED_STATES if like is None else ("failed", "paused")), tool=tool)
            states = {job.name: job.state async for job in found if alike is None or job.name in alike}
        ended = [name for name, state in states.items() if state in ENDED_STATES]
        # The newest first, since a job cannot be forgotten while another names it in `after`.
        gone = [name for some in portions(reversed(ended), AT_ONCE) for name in await folder.forget(some[::-1])]
    if as_json:
        print_json({"names": gone})
    else:
        click.echo(f"Forgot {plural(len(gone), 'job')}.")
    if unfinished := len(states) - len(ended):
        click.echo(f"Kept {plural(unfinished, 'unfinished job')}; `cancel` them first.", err=True)
    if awaited := len(ended) - len(gone):
        click.echo(f"Kept {plural(awaited, 'job')} that other jobs come after; forget those first.", err=True)
    return SOME_FAILED if len(gone) < len(states) else 0
