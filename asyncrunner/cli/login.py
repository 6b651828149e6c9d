"""`asyncrunner login`."""

import logging
from collections.abc import Iterable

import click

import asyncrunner
from asyncrunner.cli.asking import can_ask
from asyncrunner.cli.common import asynchronous, shared_options
from asyncrunner.cli.text import print_json
from asyncrunner.handover.place import Place
from asyncrunner.model.errors import InputError, Unavailable
from asyncrunner.model.folder_files import find_config
from asyncrunner.model.printable import printable


@click.command()
@click.argument("backends", metavar="[BACKEND]...", nargs=-1)
@click.option("--close", is_flag=True, help="End the login now, even if a run uses it.")
@shared_options(uses=("config", "state", "as_json"), config_help="Default: asyncrunner.yaml.")
@asynchronous
async def login(backends: tuple[str, ...], close: bool, config: str | None, state: str, as_json: bool) -> int:
    """Log in to a cluster that asks for a password or a one-time code. Runs that wait for it then go on.

    Without BACKEND, it is to those that the jobs wait for, or else to all in the config that have `ssh`.
    Your commands on this machine share the login. It ends ten minutes after the last one has.
    """
    if close:
        ended = await asyncrunner.log_out(backends, find_config(config), state)
        return _say(
            {"closed": ended}, [f"Closed the login of {name}." for name in ended] or ["No login is open."], as_json
        )
    must_resume = await _has_jobs_but_no_runner(state)
    made = await asyncrunner.log_in(backends, find_config(config), state)
    if not made:
        raise InputError("no backend here has `ssh`; name one, or give --config or --state")
    lines = [f"{'Logged in' if is_new else 'Already logged in'} to {name}." for name, is_new in made.items()]
    if must_resume:
        lines.append(f"To go on with the unfinished jobs: {Place(state).command_line('resume')}")
    return _say({"logged_in": made}, lines, as_json)


async def offer_login(backends: Iterable[str] = (), config: str | None = None, state: str | None = None) -> None:
    """For a runner that cannot ask. If it fails, the jobs wait and say why."""
    if can_ask():
        try:
            await asyncrunner.log_in(backends, config, state)
        except Unavailable as error:
            logging.getLogger("asyncrunner").warning("%s", error)


async def _has_jobs_but_no_runner(state: str) -> bool:
    from asyncrunner.handover.remaining import count_live
    from asyncrunner.handover.state_files import StateFiles

    if not StateFiles(state).is_used():
        return False
    async with asyncrunner.StateFolder(state) as jobs:
        return not await jobs.has_runner() and await count_live(jobs) > 0


def _say(answer: dict[str, object], lines: list[str], as_json: bool) -> int:
    if as_json:
        print_json(answer)
    else:
        click.echo("\n".join(map(printable, lines)))
    return 0
