"""`asyncrunner cancel` and `retry`."""

from collections.abc import AsyncIterator, Sequence
from typing import Any, TypeVar

import click

from asyncrunner import JobRecord
from asyncrunner.cli import accounts
from asyncrunner.cli.common import SOME_FAILED, asynchronous, combined, resource_options, verbose_option
from asyncrunner.cli.remote import Place, each_job, has_runner, jobs_named, place_options
from asyncrunner.cli.text import plural, print_json, print_lines, printable
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.outcome import CAUSES
from asyncrunner.model.packed import PackedList
from asyncrunner.model.state import State

T = TypeVar("T")

AT_ONCE = 10_000  # jobs in one request
CONFIRMING_S = 60  # for which `cancel` waits for the scheduler
AFTER_SILENCE_S = 2  # the same, once it has waited in vain
_STOPPED: tuple[State, ...] = ("paused", "failed", "cancelled")


class _Answer:
    """What one request has done to its jobs."""

    def __init__(self, jobs: list[JobRecord], affected: set[str]) -> None:
        self.affected = sum(job.name in affected for job in jobs)
        self.summaries, self.unchanged = PackedList(dict[str, Any]), PackedList(str)
        for job in jobs:
            self.summaries.append(accounts.summary(job))
            if job.name not in affected:
                adopted = ", and adopted" if job.adopted else ""
                self.unchanged.append(printable(f"{job.name} is unchanged: {job.state}{adopted}."))


_selection = combined(
    click.argument("names", nargs=-1),
    click.option("--tool", metavar="TOOL", help="Every such job of this tool."),
    click.option("--all", "everything", is_flag=True, help="Every job that this applies to."),
    place_options,
)


@click.command()
@_selection
@verbose_option
@asynchronous
async def cancel(names: tuple[str, ...], tool: str | None, everything: bool, place: Place, as_json: bool) -> int:
    """Cancel jobs, and wait until they are gone. No rule reruns them. An array's name stands for its tasks."""
    unfinished: tuple[State, ...] = ("waiting", "queued", "running", "paused")
    _check_selection(names, tool, everything)
    answers: list[_Answer] = []
    left = 0
    async with place.view() as folder:
        # The newest first, or the slots that come free would go to jobs that are about to be cancelled.
        found = (job.name async for job in each_job(folder, oldest_first=False, state=unfinished, tool=tool))
        named = [job.name for job in await jobs_named(folder, names, unfinished)][::-1] if names else None
        async for some in _in_requests(named, found):
            timeout = AFTER_SILENCE_S if left else CONFIRMING_S
            jobs = await folder.cancel(some[::-1], timeout=timeout)
            left += sum(job.state in unfinished for job in jobs)
            answers.insert(0, _Answer(jobs, {job.name for job in jobs if job.state == "cancelled"}))
    _report(answers, "Cancelled", as_json)
    if left:
        click.echo(
            f"The scheduler has not confirmed the end of {plural(left, 'job')} yet. The request is stored, "
            "and any runner on this state carries it on; so does repeating this line.",
            err=True,
        )
    return SOME_FAILED if left else 0


@click.command()
@_selection
@click.option("--cause", type=click.Choice(CAUSES), multiple=True, help="Every such job whose last attempt failed so.")
@click.option("--exit-code", type=int, multiple=True, metavar="N", help="Likewise, with this among its codes.")
@resource_options
@verbose_option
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

    An array's name stands for its tasks. Filters must all hold. Resources that are given replace the jobs' own.
    If no runner is alive, one is started in the background.
    """
    from asyncrunner.cli.resuming import check_may_join
    from asyncrunner.cli.state_files import StateFiles

    def is_meant(job: JobRecord) -> bool:
        last = job.attempts[-1:]
        has_cause = not cause or any(attempt.cause in cause for attempt in last)
        return has_cause and (not exit_code or any(set(attempt.exit_codes) & set(exit_code) for attempt in last))

    _check_selection(names, tool, everything or bool(cause or exit_code), "--tool, --cause, --exit-code")
    answers = []
    async with place.view() as folder:
        found = (job async for job in each_job(folder, state=("paused", "failed"), tool=tool) if is_meant(job))
        async for some in _in_requests(await jobs_named(folder, names, _STOPPED) if names else None, found):
            stopped = {job.name: job for job in some if job.state in _STOPPED and not job.adopted}
            if not place.url:
                await check_may_join(StateFiles(place.state), folder, stopped.values())
            answers.append(_Answer(await folder.retry([job.name for job in some], **resources), set(stopped)))
        _report(answers, "Retrying", as_json)
        if not place.url and any(answer.affected for answer in answers):
            await _see_that_they_start(folder, place, as_json)
    return 0


async def _see_that_they_start(folder: JobSource, place: Place, as_json: bool) -> None:
    from asyncrunner.cli.memory import NotRemembered
    from asyncrunner.cli.resuming import carry_on
    from asyncrunner.cli.state_files import StateFiles

    had_runner = await has_runner(folder)
    try:
        await carry_on(StateFiles(place.state), folder)
    except NotRemembered as error:
        click.echo(printable(f"No runner is alive, and none was started: {error}"), err=as_json)
    else:
        if not had_runner:
            click.echo(f"Started a runner in the background. To follow: {place.command_line('wait')}", err=as_json)


def _check_selection(names: tuple[str, ...], tool: str | None, everything: bool, filters: str = "--tool") -> None:
    if bool(names) == (tool is not None or everything):
        raise click.UsageError(f"give either the jobs' names, or {filters} or --all")


async def _in_requests(named: Sequence[T] | None, found: AsyncIterator[T]) -> AsyncIterator[Sequence[T]]:
    """The jobs that are named, or else those that are found. With none, there is still a request to be checked."""
    if named is not None:
        yield named
        return
    some: list[T] = []
    async for job in found:
        if len(some) == AT_ONCE:
            yield some
            some = []
        some.append(job)
    yield some


def _report(answers: list[_Answer], verb: str, as_json: bool) -> None:
    if as_json:
        print_json({"jobs": (summary for answer in answers for summary in answer.summaries)})
    else:
        click.echo(f"{verb} {plural(sum(answer.affected for answer in answers), 'job')}.")
        print_lines(line for answer in answers for line in answer.unchanged)
