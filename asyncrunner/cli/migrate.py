"""`asyncrunner migrate`."""

import click

import asyncrunner
from asyncrunner.cli.common import asynchronous, shared_options
from asyncrunner.cli.text import plural, print_json
from asyncrunner.model.folder_files import find_config


@click.command()
@shared_options(uses=("config", "state", "as_json"))
@asynchronous
async def migrate(config: str | None, state: str, as_json: bool) -> int:
    """Move the job records from SQLite to PostgreSQL.

    The target is `database` in the config, which must be empty. Stop the runner first; jobs may keep running.
    """
    moved = await asyncrunner.migrate(find_config(config), state)
    if as_json:
        print_json({"jobs": moved})
    else:
        click.echo(f"Moved {plural(moved, 'job')}. The old file is kept as state.sqlite.moved.")
        click.echo("To go on, start `asyncrunner serve --handler NAME` with this config.")
    return 0
