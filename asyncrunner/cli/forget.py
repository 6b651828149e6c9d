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
@click.option("--tool", metavar="TOOL", help="Every ended job of this tool.")
@click.option("--only", type=click.Choice(ENDED_STATES), multiple=True, help="Every job in this state.")
@click.option("--like", metavar="JOB", help="Every job of this one's group in `status --failed`.")
@click.option("--all", "everything", is_flag=True, help="Every job that has ended.")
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
    """Remove jobs that have ended from the state. Their files stay. If submitted again, they are new jobs.

    An array's name stands for its tasks. Filters must all hold.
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
        # The newest first, since a job stays while another comes after it.
        gone = [name for some in portions(reversed(ended), AT_ONCE) for name in await folder.forget(some[::-1])]
    if as_json:
        print_json({"names": gone})
    else:
        click.echo(f"Forgot {plural(len(gone), 'job')}.")
    if unfinished := len(states) - len(ended):
        click.echo(f"Kept {plural(unfinished, 'unfinished job')}; `cancel` comes first.", err=True)
    if awaited := len(ended) - len(gone):
        click.echo(f"Kept {plural(awaited, 'job')} that other jobs come after; forget those first.", err=True)
    return SOME_FAILED if len(gone) < len(states) else 0
