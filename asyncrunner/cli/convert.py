"""`asyncrunner import`."""

import click

import asyncrunner
from asyncrunner.cli.common import PATH, asynchronous, shared_options
from asyncrunner.cli.text import print_json


@click.command("import")
@click.argument("job_conf", type=PATH)
@shared_options(uses=("as_json",))
@asynchronous
async def import_(job_conf: str, as_json: bool) -> int:
    """Convert Galaxy's job_conf to a config, and print that.

    JOB_CONF is XML or YAML. A comment marks each part that could not be converted.
    """
    text = asyncrunner.import_job_conf(job_conf)
    if as_json:
        print_json({"config": text})
    else:
        click.echo(text.encode(), nl=False)  # a config is UTF-8, whatever the terminal
    return 0
