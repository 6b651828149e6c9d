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
    """Print Galaxy's job_conf as a config. Whatever is not carried over gets a comment."""
    text = asyncrunner.import_job_conf(job_conf)
    if as_json:
        print_json({"config": text})
    else:
        click.echo(text.encode(), nl=False)  # a config is UTF-8, whatever the terminal
    return 0
