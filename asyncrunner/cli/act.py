"""`asyncrunner cancel` and `retry`."""

from collections.abc import Callable
from typing import Any

import click

from asyncrunner import JobRecord
from asyncrunner.cli import accounts
from asyncrunner.cli.common import SOME_FAILED, asynchronous, resource_options, shared_options
from asyncrunner.cli.remote import Place, has_runner, place_options
from asyncrunner.cli.text import plural, print_json, printable
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.outcome import CAUSES
from asyncrunner.model.state import State


def _selection(function: Callable[..., Any]) -> Callable[..., Any]:
    function = shared_options(uses=("state", "as_json"))(place_options(function))
    function = click.option("--all", "everything", is_flag=True, help="Every job that this applies to.")(function)
    function = click.option("--tool", metavar="TOOL", help="Every such job of this tool.")(function)
    return click.argument("names", nargs=-1)(function)


@click.command()
@_selection
@asynchronous
async def cancel(names: tuple[str, ...], tool: str | None, everything: bool, place: Place, as_json: bool) -> int:
    """Cancel jobs, and wait until they are gone. No rule reruns them."""
    unfinished: tuple[State, ...] = ("waiting", "queued", "running", "paused")
    _check_selection(names, tool, everything)
    async with place.view() as folder:
        jobs = await folder.cancel(names or [job.name for job in await folder.jobs(state=unfinished, tool=tool)])
    left = [job for job in jobs if job.state in unfinished]
    _report(jobs, [job for job in jobs if job.state == "cancelled"], "Cancelled", as_json)
    if left:
        click.echo(
            f"The scheduler has not confirmed the end of {plural(len(left), 'job')} yet. The request is stored, "
            "and any runner on this state carries it on; so does repeating this line.",
            err=True,
        )
    return SOME_FAILED if left else 0


@click.command()
@_selection
@click.option("--cause", type=click.Choice(CAUSES), multiple=True, help="Every such job whose last attempt failed so.")
@click.option("--exit-code", type=int, multiple=True, metavar="N", help="Likewise, with this among its codes.")
@resource_options
@asynchronous
async def retry(
    names: tuple[str, ...],
    tool: str | None,
    everything: bool,
    cause: tuple[str, ...],
    exit_code: tuple[int, ...],
    place: Place,
    as_json: bool,
    **resources: Any,
) -> int:
    """Give paused or failed jobs a new attempt. It has new budgets. Cancelled ones can be retried by name.

    Filters must all hold. Resources that are given replace the jobs' own.
    """

    def is_meant(job: JobRecord) -> bool:
        last = job.attempts[-1:]
        has_cause = not cause or any(attempt.cause in cause for attempt in last)
        return has_cause and (not exit_code or any(set(attempt.exit_codes) & set(exit_code) for attempt in last))

    _check_selection(names, tool, everything or bool(cause or exit_code), "--tool, --cause, --exit-code")
    async with place.view() as folder:
        chosen = await _named(folder, names) or [
            *filter(is_meant, await folder.jobs(state=("paused", "failed"), tool=tool))
        ]
        stopped = {job.name for job in chosen if job.state in ("paused", "failed", "cancelled") and not job.adopted}
        jobs = await folder.retry([job.name for job in chosen], **resources)
        _report(jobs, [job for job in jobs if job.name in stopped], "Retrying", as_json)
        if stopped and not await has_runner(folder):
            click.echo("No runner is alive. To start them, repeat the `run` or `serve` line.", err=as_json)
    return 0


def _check_selection(names: tuple[str, ...], tool: str | None, everything: bool, filters: str = "--tool") -> None:
    if bool(names) == (tool is not None or everything):
        raise click.UsageError(f"give either the jobs' names, or {filters} or --all")


async def _named(folder: JobSource, names: tuple[str, ...]) -> list[JobRecord]:
    return [await folder.get(name) for name in names]


def _report(jobs: list[JobRecord], affected: list[JobRecord], verb: str, as_json: bool) -> None:

    if as_json:
        print_json({"jobs": [accounts.summary(job) for job in jobs]})
        return
    click.echo(f"{verb} {plural(len(affected), 'job')}.")
    names = {job.name for job in affected}
    for job in jobs:
        if job.name not in names:
            click.echo(f"{printable(job.name)} is unchanged: {job.state}{', and adopted' if job.adopted else ''}.")
