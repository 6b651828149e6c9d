"""`asyncrunner cancel` and `retry`."""

from collections import Counter
from collections.abc import AsyncIterator, Container, Sequence
from typing import Any, TypeVar

import click

from asyncrunner import JobRecord
from asyncrunner.cli import accounts, groups, naming
from asyncrunner.cli.asking import yes_option
from asyncrunner.cli.common import SOME_FAILED, asynchronous, combined, resource_options, verbose_option
from asyncrunner.cli.remote import place_options
from asyncrunner.cli.text import plural, print_json, tally
from asyncrunner.handover.place import Place, each_job, has_runner
from asyncrunner.handover.remaining import problem_of
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.outcome import CAUSES
from asyncrunner.model.packed import PackedList
from asyncrunner.model.printable import printable
from asyncrunner.model.state import RETRIABLE_STATES, State

T = TypeVar("T")

AT_ONCE = 10_000  # jobs in one request
CONFIRMING_S = 60  # how long `cancel` waits for the scheduler to confirm
AFTER_SILENCE_S = 2  # the shorter wait, once an earlier request has timed out
_NAMED = 5  # the most unchanged jobs that are listed by name


class _Answer:
    """What one cancel or retry request did to its jobs."""

    def __init__(self, jobs: list[JobRecord], affected: set[str], under_way: Container[State] = ()) -> None:
        self.affected = sum(job.name in affected for job in jobs)
        self.summaries = PackedList(dict[str, Any])
        self.unchanged: Counter[str] = Counter()  # by state
        self.first_unchanged: list[tuple[str, str]] = []
        for job in jobs:
            self.summaries.append(accounts.summary(job))
            if job.name not in affected and job.state not in under_way:
                self.unchanged[job.state] += 1
                if len(self.first_unchanged) < _NAMED:
                    self.first_unchanged.append((job.name, job.state + ", and adopted" * job.adopted))


_selection = combined(
    click.argument("names", nargs=-1),
    click.option("--tool", metavar="TOOL", help="Select the jobs of this tool."),
    click.option("--all", "everything", is_flag=True, help="Select every job that this command applies to."),
    yes_option,
    place_options,
)


@click.command()
@_selection
@verbose_option
@asynchronous
async def cancel(
    names: tuple[str, ...], tool: str | None, everything: bool, is_agreed: bool, place: Place, as_json: bool
) -> int:
    """Cancel jobs, and wait until they are gone.

    NAMES are jobs or arrays. A cancelled job is not resubmitted, unless you `retry` it by name.
    """
    unfinished: tuple[State, ...] = ("waiting", "queued", "running", "paused")
    _check_selection(names, tool, everything)
    answers: list[_Answer] = []
    left = 0
    async with place.view() as folder:
        # The newest first, or the slots that come free would go to jobs that are about to be cancelled.
        found = (job.name async for job in each_job(folder, oldest_first=False, state=unfinished, tool=tool))
        named = (
            [job.name for job in await naming.jobs_named(folder, names, unfinished, "Cancel", is_agreed)][::-1]
            if names
            else None
        )
        async for some in _in_requests(named, found):
            timeout = AFTER_SILENCE_S if left else CONFIRMING_S
            jobs = await folder.cancel(some[::-1], timeout=timeout)
            left += sum(job.state in unfinished for job in jobs)
            answers.insert(0, _Answer(jobs, {job.name for job in jobs if job.state == "cancelled"}, unfinished))
        await _report(folder, answers, "Cancelled", as_json)
        for backend in await folder.backends() if left else ():
            if backend.problem:
                click.echo(printable(problem_of(backend)), err=True)
    if left:
        click.echo(
            f"The scheduler has not confirmed the end of {plural(left, 'job')} yet. The request is stored, "
            "and the next runner on this state folder will finish it. You can also repeat this command.",
            err=True,
        )
    return SOME_FAILED if left else 0


@click.command()
@_selection
@click.option("--like", metavar="JOB", help="Select JOB's whole group in `status --failed`.")
@click.option(
    "--cause",
    type=click.Choice(CAUSES),
    metavar="CAUSE",
    multiple=True,
    help="Select jobs whose last attempt failed with this cause, such as memory or walltime. May be repeated.",
)
@click.option(
    "--exit-code",
    type=int,
    multiple=True,
    metavar="N",
    help="Select jobs whose last attempt had this exit code. May be repeated.",
)
@resource_options
@verbose_option
@asynchronous
async def retry(
    names: tuple[str, ...],
    tool: str | None,
    everything: bool,
    is_agreed: bool,
    like: str | None,
    cause: tuple[str, ...],
    exit_code: tuple[int, ...],
    place: Place,
    as_json: bool,
    **resources: Any,
) -> int:
    """Run failed or paused jobs again.

    NAMES are jobs or arrays, and may also be cancelled ones. Instead of NAMES, give --all or filters; a job must match
    every filter. The rules count each job's attempts from the start again.

    --memory and the like replace the jobs' own requests. If no runner is alive, one is started in the background.
    """
    from asyncrunner.cli.resuming import check_may_join, check_within_their_limits
    from asyncrunner.handover.state_files import StateFiles

    def is_meant(job: JobRecord) -> bool:
        last = job.attempts[-1:]
        has_cause = not cause or any(attempt.cause in cause for attempt in last)
        has_code = not exit_code or any(set(attempt.exit_codes) & set(exit_code) for attempt in last)
        return has_cause and has_code and (like is None or job.name in alike)

    _check_selection(
        names, tool, everything or like is not None or bool(cause or exit_code), "--tool, --like, --cause, --exit-code"
    )
    answers = []
    async with place.view() as folder:
        alike = set() if like is None else await groups.of_the_job_named(folder, like, "Retry", is_agreed)
        named = await naming.jobs_named(folder, names, RETRIABLE_STATES, "Retry", is_agreed) if names else None
        found = (job async for job in each_job(folder, state=("paused", "failed"), tool=tool) if is_meant(job))
        async for some in _in_requests(named, found):
            stopped = {job.name: job for job in some if job.state in RETRIABLE_STATES and not job.adopted}
            if not place.url:
                await check_may_join(StateFiles(place.state), folder, stopped.values())
                check_within_their_limits(StateFiles(place.state), stopped.values(), resources)
            answers.append(_Answer(await folder.retry([job.name for job in some], **resources), set(stopped)))
        await _report(folder, answers, "Retrying", as_json)
        if not place.url and any(answer.affected for answer in answers):
            await _see_that_they_start(folder, place, as_json)
    return 0


async def _see_that_they_start(folder: JobSource, place: Place, as_json: bool) -> None:
    from asyncrunner.cli.resuming import carry_on
    from asyncrunner.handover.earlier_runs import NotRemembered
    from asyncrunner.handover.state_files import StateFiles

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
    """The named jobs, or else those found, in portions. Yields once even if empty, so that the request is checked."""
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


async def _report(jobs: JobSource, answers: list[_Answer], verb: str, as_json: bool) -> None:
    if as_json:
        print_json({"jobs": (summary for answer in answers for summary in answer.summaries)})
    else:
        click.echo(f"{verb} {plural(sum(answer.affected for answer in answers), 'job')}.")
        unchanged = sum((answer.unchanged for answer in answers), Counter[str]())
        if unchanged.total() > _NAMED:
            click.echo(f"{unchanged.total():,} are unchanged: {tally(unchanged)}.")
            return
        states = dict(each for answer in answers for each in answer.first_unchanged)
        for name, display_name in (await jobs.display_names(states)).items():
            click.echo(printable(f"{display_name} is unchanged: {states[name]}."))
