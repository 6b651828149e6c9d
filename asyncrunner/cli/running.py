"""The options of a command that submits jobs and then follows them or detaches."""

from collections.abc import Awaitable, Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

import click
from msgspec import Struct

from asyncrunner.cli.common import shared_options
from asyncrunner.handover.place import Place
from asyncrunner.model.folder_files import find_config
from asyncrunner.model.state import State

if TYPE_CHECKING:
    from asyncrunner import Client, Runner

Submit = Callable[["Runner | Client"], Awaitable[dict[str, State]]]  # returns the jobs to follow


class Running(Struct, frozen=True):
    """The config, the state folder and the options --json, --detach and --notify."""

    config: str | None  # the file, if there is one
    place: Place
    as_json: bool
    detach: bool = False
    notify: str | None = None

    async def see_through(self, submit: Submit, again: bool = False) -> int:
        """Returns the exit status."""
        from asyncrunner.cli.seeing_through import Submission

        submission = Submission(self, submit)
        return await (submission.detach() if self.detach else submission.follow(again))


def _command(_context: click.Context, _option: click.Parameter, command: str | None) -> str | None:
    if command is not None and not command.strip():
        raise click.BadParameter("it is empty; give a command, as in --notify 'mail -s done me@example.org'")
    return command


notify_option = click.option(
    "--notify",
    metavar="COMMAND",
    callback=_command,
    help="Run this shell command when the jobs have ended, with the summary on its standard input.",
)


def running_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Adds the options of `Running`, and passes them to the command as one `running`."""

    @click.option(
        "--detach", is_flag=True, help="Leave the jobs to a background runner and return, so that you can log out."
    )
    @notify_option
    @shared_options(uses=("config", "state", "as_json"))
    @wraps(function)
    def command(
        config: str | None, state: str, as_json: bool, detach: bool, notify: str | None, **arguments: Any
    ) -> Any:
        return function(running=Running(find_config(config), Place(state), as_json, detach, notify), **arguments)

    return command
