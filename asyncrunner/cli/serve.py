"""`asyncrunner serve`."""

import os
from typing import Any

import click

from asyncrunner.cli.common import asynchronous, shared_options, verbose_option
from asyncrunner.handover.place import read_token
from asyncrunner.model.folder_files import find_config
from asyncrunner.model.handler import TOKEN_VARIABLE


@click.command()
@click.option(
    "--handler", metavar="NAME", help="This sidecar's name, when several share a PostgreSQL database. Default: main."
)
@click.option(
    "--listen",
    metavar="HOST:PORT",
    help="Also serve the dashboard and API here, as in 127.0.0.1:8642. It needs a token.",
)
@click.option("--token-file", metavar="FILE", help=f"A file with the token for --listen. Default: ${TOKEN_VARIABLE}.")
@click.option("--tls-cert", metavar="FILE", help="Serve https with this certificate (PEM).")
@click.option("--tls-key", metavar="FILE", help="The certificate's private key, unless the --tls-cert file has it.")
@click.option("--allow-plain-http", is_flag=True, help="Allow --listen without TLS on an address other than loopback.")
@shared_options(uses=("config", "state", "as_json"), json_help="Write the log as one JSON object per line.")
@verbose_option
@asynchronous
async def serve(
    handler: str | None, listen: str | None, config: str | None, state: str, as_json: bool, **access: Any
) -> int:
    """Run as a long-lived service, called the sidecar.

    It submits, watches and resubmits jobs, and accepts new ones from `asyncrunner submit` on a socket in the state
    folder. SIGHUP reloads the config. SIGTERM and Ctrl-C stop it, and leave the jobs running.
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
