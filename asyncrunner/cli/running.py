"""How a command that submits jobs sees them through."""

from collections.abc import Awaitable, Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from asyncrunner.cli.common import find_config, shared_options
from asyncrunner.cli.remote import Place
from asyncrunner.model.state import State

if TYPE_CHECKING:
    from asyncrunner import Client, Runner

Submit = Callable[["Runner | Client"], Awaitable[dict[str, State]]]  # returns the jobs to follow


class Running(Struct, frozen=True):
    config: str | None  # the file, if there is one
    place: Place
    as_json: bool

    async def see_through(self, submit: Submit, again: bool = False) -> int:
        """Returns the exit status."""
        from asyncrunner.cli.foreground import being_the_runner
        from asyncrunner.cli.watching import watch

        runner = being_the_runner(self.config, self.place.state, self.as_json)
        return await watch(runner, submit, self.place, self.as_json, again)


def running_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Turns them into `running`."""

    @shared_options(uses=("config", "state", "as_json"))
    @wraps(function)
    def command(config: str | None, state: str, as_json: bool, **arguments: Any) -> Any:
        return function(running=Running(find_config(config), Place(state), as_json), **arguments)

    return command
