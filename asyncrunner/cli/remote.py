"""The options that say where the jobs are."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from asyncrunner.cli.common import combined, shared_options
from asyncrunner.handover.place import Place
from asyncrunner.model.handler import TOKEN_VARIABLE


def url_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds --url and --token-file, and passes them to the command with --state as one `place`."""

    @click.option(
        "--url",
        metavar="URL",
        envvar="ASYNCRUNNER_URL",
        help="Use the sidecar (`serve`) at this URL instead of a state folder. Default: $ASYNCRUNNER_URL.",
    )
    @click.option("--token-file", metavar="FILE", help=f"A file with the token for --url. Default: ${TOKEN_VARIABLE}.")
    @wraps(function)
    def command(state: str, url: str | None, token_file: str | None, **arguments: Any) -> Any:
        source = click.get_current_context().get_parameter_source
        if source("state") is click.core.ParameterSource.COMMANDLINE:
            if source("url") is click.core.ParameterSource.COMMANDLINE:
                raise click.UsageError("give --url or --state, not both")
            url = None
        return function(place=Place(state, url, token_file), **arguments)

    return command


place_options = combined(shared_options(uses=("state", "as_json")), url_options)
