"""`asyncrunner status` and `explain`."""

import time
from typing import Any

import click
import msgspec

from asyncrunner.cli import accounts
from asyncrunner.cli.common import asynchronous
from asyncrunner.cli.remote import Place, each_job, has_runner, place_options
from asyncrunner.cli.text import plural, print_json, printable, tally
from asyncrunner.model.packed import PackedList
from asyncrunner.model.state import LIVE_STATES, STATES, State

LISTED = 50
_MOST_PRESSING: tuple[State, ...] = ("paused", "failed", "running", "queued", "waiting", "cancelled", "succeeded")


def _states(_context: click.Context, _option: click.Parameter, typed: str) -> list[str]:
    return [state for state in STATES if state.startswith(typed)]


@click.command()
@click.option("--tool", metavar="TOOL", help="Only this tool's jobs.")
@click.option(
    "--only",
    metavar="STATE",
    shell_complete=_states,
    multiple=True,
    help="List only jobs in this state. May be repeated.",
)
@click.option("--all", "everything", is_flag=True, help=f"List every job, not just {LISTED}.")
@place_options
@asynchronous
async def status(tool: str | None, only: Any, everything: bool, place: Place, as_json: bool) -> int:
    """Count and list the jobs, whether or not a runner is alive."""
    summaries, listing, listed = PackedList(dict[str, Any]), accounts.Listing(), 0
    async with place.view() as folder:
        counts, backends = await folder.counts(tool=tool), await folder.backends()
        is_watched = await has_runner(folder)
        if everything or as_json or sum(counts.values()) <= LISTED:
            async for job in each_job(folder, state=only or None, tool=tool):
                listed += 1
                if as_json:
                    summaries.append(accounts.summary(job))
                else:
                    listing.add(job)
        else:
            for each in dict.fromkeys(only or [*_MOST_PRESSING, *counts]):
                for job in await folder.jobs(state=each, tool=tool, limit=LISTED - listed):
                    listed += 1
                    listing.add(job)
    if as_json:
        print_json({"counts": counts, "jobs": iter(summaries), "backends": backends, "has_runner": is_watched})
        return 0
    if listed:
        listing.show()
    unlisted = sum(counts[each] for each in set(only or counts)) - listed
    if unlisted > 0:
        click.echo(f"... and {unlisted:,} more; --all lists them")
    click.echo(f"\n{plural(sum(counts.values()), 'job')}: {tally(counts) or 'none'}.")
    if any(counts[each] for each in LIVE_STATES):
        for backend in backends:
            if backend.problem:
                since = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(backend.since))
                of = f" of handler {backend.handler}" if backend.handler else ""
                mending = " needs mending" if backend.needs_repair else ""
                click.secho(
                    printable(f"Backend {backend.name}{of}{mending}, since {since}: {backend.problem}"), fg="yellow"
                )
        if not is_watched:
            click.echo(f"No runner is watching, so these states may be old. To go on: {place.command_line('resume')}")
    return 0


@click.command()
@click.argument("name")
@place_options
@asynchronous
async def explain(name: str, place: Place, as_json: bool) -> int:
    """Tell a job's story. That is each attempt, why it failed, and what was done about it."""
    async with place.view() as folder:
        job = await folder.get(name)
    if as_json:
        print_json(msgspec.structs.asdict(job) | {"job": msgspec.structs.asdict(job.job)})
    else:
        click.echo(accounts.story(job))
    return 0
