"""`asyncrunner scan`."""

import sys

import click

import asyncrunner
from asyncrunner.cli.common import BAD_INPUT, PATH, complain, shared_options
from asyncrunner.cli.text import print_json
from asyncrunner.model.printable import printable


@click.command()
@click.argument("files", nargs=-1, required=True, type=PATH)
@shared_options(uses=("as_json",))
def scan(files: tuple[str, ...], as_json: bool) -> None:
    """Search log files for the cause of a failure.

    It reads the last 16 MiB of each file, and needs no scheduler or state folder.
    """
    status = 0
    for path in files:
        try:
            finding = asyncrunner.scan_file(path)
        except asyncrunner.InputError as error:
            complain(error)
            status = BAD_INPUT
            continue
        if as_json:
            print_json({"path": path} | {key: getattr(finding, key, None) for key in ("cause", "certainty", "line")})
        elif finding:
            cause = click.style(finding.cause, bold=True)
            click.echo(f"{printable(path)}: {cause} ({finding.certainty}): {printable(finding.line)}")
        else:
            click.echo(f"{printable(path)}: no cause shown")
    sys.exit(status)
