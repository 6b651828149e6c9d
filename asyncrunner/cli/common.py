"""What all subcommands share: their options, their event loop, and how they fail."""

import logging
import signal
import sys
from collections.abc import Callable, Coroutine
from functools import reduce, wraps
from typing import Any

import click

from asyncrunner.model.errors import AsyncrunnerError
from asyncrunner.model.folder_files import DEFAULT_STATE
from asyncrunner.model.printable import printable

LISTED = 20  # jobs named in a message, at most
PATH = click.Path(readable=False)  # enables shell completion, and leaves errors to the code that opens it
SOME_FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class _ToStderr(logging.Handler):
    """Shows the library's warnings, and with --verbose all that it logs."""

    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because the live display takes the stream over.
        print(*map(printable, f"asyncrunner: {self.format(record)}".split("\n")), sep="\n", file=sys.stderr)


def combined(*decorators: Decorator) -> Decorator:
    """One decorator that applies these, as if they were written one below the other."""
    return lambda function: reduce(lambda inner, decorate: decorate(inner), reversed(decorators), function)


def shared_options(
    *,
    uses: tuple[str, ...],
    json_help: str = "Print JSON instead of text.",
    config_help: str = "The config file. Default: asyncrunner.yaml, if there is one.",
) -> Decorator:
    """Every subcommand accepts --config, --state and --json, so that one shell alias serves them all.

    Those that are not in `uses` are hidden and ignored.
    """

    def option(flag: str, name: str, **settings: Any) -> Decorator:
        return click.option(flag, name, hidden=name not in uses, expose_value=name in uses, **settings)

    state_help = f"The state folder, where the jobs are recorded. Default: {DEFAULT_STATE}."
    return combined(
        option("--config", "config", type=PATH, metavar="FILE", help=config_help),
        option("--state", "state", type=PATH, metavar="DIR", default=DEFAULT_STATE, help=state_help),
        option("--json", "as_json", is_flag=True, help=json_help),
    )


def _log_commands(_context: click.Context, _option: click.Parameter, is_asked: bool) -> None:
    if is_asked:
        logging.getLogger("asyncrunner").setLevel(logging.DEBUG)


verbose_option = click.option(
    "--verbose",
    "-v",
    is_flag=True,
    expose_value=False,
    callback=_log_commands,
    help="Log each command that is sent to the scheduler.",
)

resource_options = combined(
    click.option("--cores", metavar="N", help="CPU cores for each job."),
    click.option("--memory", metavar="SIZE", help="Memory for each job, as in 500M or 4G."),
    click.option("--walltime", metavar="TIME", help="Time limit for each job, as in 90m or 2:00:00."),
    click.option("--disk", metavar="SIZE", help="Local disk space for each job, as in 20G."),
    click.option("--gpus", metavar="N", help="GPUs for each job."),
)


def asynchronous(function: Callable[..., Coroutine[Any, Any, int]]) -> Callable[..., None]:
    """Runs a subcommand that returns its exit status."""

    async def until_terminated(**arguments: Any) -> int:
        import asyncio

        task = asyncio.current_task()
        assert task
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is signal.SIG_DFL:  # not under nohup
                task.get_loop().add_signal_handler(number, task.cancel)
        try:
            return await function(**arguments)
        except asyncio.CancelledError:
            return INTERRUPTED

    @wraps(function)
    def command(**arguments: Any) -> None:
        import uvloop

        logging.getLogger("asyncrunner").addHandler(_ToStderr())
        try:
            sys.exit(uvloop.run(until_terminated(**arguments)))
        except AsyncrunnerError as error:
            complain(error)
            sys.exit(BAD_INPUT)
        except KeyboardInterrupt:
            sys.exit(INTERRUPTED)

    return command


def complain(problem: object) -> None:
    click.echo(f"{click.style('error:', fg='red', bold=True)} {printable(str(problem))}", err=True)
