"""`asyncrunner serve`."""

import os
from typing import Any

import click

from asyncrunner.cli.common import asynchronous, shared_options, verbose_option
from asyncrunner.handover.place import read_token
from asyncrunner.model.folder_files import find_config
from asyncrunner.model.handler import TOKEN_VARIABLE


@click.command()
@click.option("--handler", metavar="NAME", help="Its name among the sidecars on one `database`. Default: main.")
@click.option("--listen", metavar="HOST:PORT", help="Also listen here, for the dashboard and --url. It needs a token.")
@click.option("--token-file", metavar="FILE", help=f"With that token. Default: the value of {TOKEN_VARIABLE}.")
@click.option("--tls-cert", metavar="FILE", help="Serve https with this certificate (PEM).")
@click.option("--tls-key", metavar="FILE", help="Its key, unless that is in the same file.")
@click.option("--allow-plain-http", is_flag=True, help="Listen off loopback without TLS.")
@shared_options(uses=("config", "state", "as_json"), json_help="Log a JSON object a line.")
@verbose_option
@asynchronous
async def serve(
    handler: str | None, listen: str | None, config: str | None, state: str, as_json: bool, **access: Any
) -> int:
    """Be the sidecar. It sees jobs through, and takes more on a socket in the state folder.

    SIGHUP reloads the config. SIGTERM and Ctrl-C stop it, and leave the jobs running.
    """
    from asyncrunner.cli import service, service_log
    from asyncrunner.sidecar.access import open_port

    port = None
    if listen is not None:
        token = read_token(access["token_file"])
        port = open_port(listen, token, access["tls_cert"], access["tls_key"], access["allow_plain_http"])
    elif given := [name for name, value in access.items() if value]:
        raise click.UsageError(f"--{given[0].replace('_', '-')} has no effect without --listen")
    os.environ.pop(TOKEN_VARIABLE, None)  # jobs inherit the environment
    with service_log.logging_to_stderr(as_json):
        return await service.run(find_config(config), state, port, handler)
