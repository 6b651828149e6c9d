"""`asyncrunner explain`."""

import click
import msgspec

from asyncrunner.cli import accounts, naming
from asyncrunner.cli.common import asynchronous
from asyncrunner.cli.remote import place_options
from asyncrunner.cli.text import print_json
from asyncrunner.handover.place import Place


@click.command()
@click.argument("name")
@place_options
@asynchronous
async def explain(name: str, place: Place, as_json: bool) -> int:
    """Show a job's attempts, and why each one failed.

    For each attempt it gives the request, the peak memory, the evidence, and the rule that applied. NAME is the job's
    name, or a part of its name or command that no other job has.
    """
    async with place.view() as folder:
        job = await naming.one_job(folder, name)
        display_name = (await folder.display_names([job.name]))[job.name]
    if as_json:
        print_json(msgspec.structs.asdict(job) | {"job": msgspec.structs.asdict(job.job)})
    else:
        click.echo(accounts.story(job, display_name))
    return 0
