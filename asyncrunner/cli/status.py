"""`asyncrunner status`."""

import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

import click

from asyncrunner import JobRecord
from asyncrunner.cli import accounts, groups, naming, outlook
from asyncrunner.cli.common import asynchronous
from asyncrunner.cli.remote import place_options
from asyncrunner.cli.text import CsvWriter, plural, print_hints, print_json, print_lines, tally
from asyncrunner.handover.place import Place, each_job, has_runner
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.names import as_line
from asyncrunner.model.packed import PackedList
from asyncrunner.model.printable import printable
from asyncrunner.model.state import LIVE_STATES, STATES, State

LISTED = 50
IN_BRIEF = 10  # jobs listed for a large run, so that its failures and progress stay on the screen
_MOST_PRESSING: tuple[State, ...] = ("paused", "running", "queued", "waiting")
_OF_THE_JOB = ("name", "command", "tool", "state", "cause", "error_line", "attempts")
_OF_ITS_LAST_ATTEMPT = ("memory_mb", "peak_memory_mb", "elapsed_s", "external_id", "stderr")


def complete_state(_context: click.Context, _option: click.Parameter, typed: str) -> list[str]:
    return [state for state in STATES if state.startswith(typed)]


@click.command()
@click.option("--tool", metavar="TOOL", help="Show only this tool's jobs.")
@click.option(
    "--only",
    metavar="STATE",
    shell_complete=complete_state,
    multiple=True,
    help="List only jobs in this state, such as running or failed. May be repeated.",
)
@click.option("--failed", is_flag=True, help="Group the failed jobs by cause and error line.")
@click.option("--like", metavar="JOB", help="List the jobs in JOB's group of failures.")
@click.option("--all", "everything", is_flag=True, help="List every job or group, however many.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, with a row for each job.")
@place_options
@asynchronous
async def status(
    tool: str | None,
    only: Any,
    failed: bool,
    like: str | None,
    everything: bool,
    as_csv: bool,
    place: Place,
    as_json: bool,
) -> int:
    """Show the jobs' progress, and why some failed.

    It works whether or not a runner is alive.
    """
    if as_csv and as_json:
        raise click.UsageError("give --csv or --json, not both")
    if only and (failed or like is not None):
        raise click.UsageError("give --only without --failed and --like")
    async with place.view() as source:
        chosen = each_job(source, state=only or None, tool=tool)
        if like is not None:
            chosen = _among(source, await groups.like(source, (await naming.one_job(source, like)).name), tool)
        elif failed and as_csv:
            chosen = _among(
                source, [name for group in await source.failure_groups(tool=tool) for name in group.jobs], tool
            )
        if not as_json:
            await _say_if_unwatched(source, tool, place, to_stderr=as_csv)
        if as_csv:
            await _print_csv(chosen)
        elif failed and like is None:
            await _show_groups(source, tool, place, everything, as_json)
        elif as_json:
            await _print_json(source, chosen, tool)
        elif like is not None:
            await accounts.Listing(source).show_all(chosen)
        else:
            await _show(source, tool, only, everything, place)
    return 0


async def _among(source: JobSource, names: list[str], tool: str | None) -> AsyncIterator[JobRecord]:
    wanted = set(names)
    async for job in each_job(source, state=("failed", "paused"), tool=tool):
        if job.name in wanted:
            yield job


async def _say_if_unwatched(source: JobSource, tool: str | None, place: Place, to_stderr: bool) -> None:
    counts = await source.counts(tool=tool)
    if any(counts[each] for each in LIVE_STATES) and not await has_runner(source):
        text = f"No runner is watching, so these states may be old. To go on: {place.command_line('resume')}\n"
        click.secho(text, fg="yellow", err=to_stderr)


async def _show(source: JobSource, tool: str | None, only: Sequence[State], everything: bool, place: Place) -> None:
    counts, overview = await source.counts(tool=tool), await source.overview(tool=tool)
    total, is_live = sum(counts.values()), any(counts[each] for each in LIVE_STATES)
    is_brief = total > LISTED and not everything
    listing = accounts.Listing(source)
    if is_brief:
        for each in dict.fromkeys(only or _MOST_PRESSING):
            await listing.add(
                await source.jobs(state=each, tool=tool, limit=(LISTED if only else IN_BRIEF) - listing.count)
            )
        listing.show()
    else:
        await listing.show_all(each_job(source, state=only or None, tool=tool))
    if listing.count and (unlisted := sum(counts[each] for each in set(only or counts)) - listing.count) > 0:
        click.echo(f"... and {unlisted:,} more; --all lists them")
    found = await source.failure_groups(tool=tool) if not only and (counts["failed"] or counts["paused"]) else []
    found = found if is_brief or sum(group.count for group in found) > 1 else []
    shows_tools = len(overview.tools) > 1 or (is_brief and (is_live or counts["succeeded"]))
    sections = [
        list(outlook.tools(overview)) if shows_tools else [],
        await groups.lines(source, found, place, groups.IN_BRIEF, tool),
        [f"{plural(total, 'job')}: {tally(counts) or 'none'}."],
    ]
    if is_live:
        left = outlook.time_left(overview.seconds_left) if await has_runner(source) else "no runner"
        sections[-1] += [f"{outlook.bar(counts)}, {left}", *outlook.reasons(overview), *await _outages(source)]
    click.echo("\n" * bool(listing.count) + "\n\n".join("\n".join(lines) for lines in sections if lines))
    print_hints(await groups.hints(source, found, place, tool))


async def _outages(source: JobSource) -> list[str]:
    lines = []
    for backend in await source.backends():
        if backend.problem:
            since = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(backend.since))
            of = f" of handler {backend.handler}" if backend.handler else ""
            need = " needs a login" if backend.needs_login else " needs repair" if backend.needs_repair else ""
            text = printable(f"Backend {backend.name}{of}{need}, since {since}: {backend.problem}")
            lines.append(click.style(text, fg="yellow"))
        for node in backend.bad_nodes:
            until, jobs = time.strftime("%H:%M", time.localtime(node.until)), plural(node.failed_jobs, "job")
            text = f"Avoiding node {node.name} of {backend.name} until {until}"
            text += f": {jobs} failed there, while similar jobs succeed elsewhere."
            lines.append(click.style(printable(text), fg="yellow"))
    return lines


async def _show_groups(source: JobSource, tool: str | None, place: Place, everything: bool, as_json: bool) -> None:
    found = await source.failure_groups(tool=tool)
    if as_json:
        print_json({"groups": found})
    elif not found:
        click.echo("No job has failed.")
    else:
        print_lines(iter([*await groups.lines(source, found, place, None if everything else LISTED, tool), ""]))
        name = await naming.to_type(source, found[0].jobs[0])
        like = place.command_line("status", options=["--like", name, *groups.of_tool(tool)])
        listing = [("A group's jobs", like)] * (found[0].count > 1)
        print_hints(
            [
                ("What happened", place.command_line("explain", name)),
                *listing,
                *await groups.hints(source, found, place, tool),
            ]
        )


async def _print_json(source: JobSource, jobs: AsyncIterator[JobRecord], tool: str | None) -> None:
    summaries = PackedList(dict[str, Any])
    counts, backends, is_watched = await source.counts(tool=tool), await source.backends(), await has_runner(source)
    async for job in jobs:
        summaries.append(accounts.summary(job))
    overview = await source.overview(tool=tool)
    print_json(
        {
            "counts": counts,
            "jobs": iter(summaries),
            "backends": backends,
            "has_runner": is_watched,
            "overview": overview,
        }
    )


async def _print_csv(jobs: AsyncIterator[JobRecord]) -> None:
    writer = CsvWriter([*_OF_THE_JOB, *_OF_ITS_LAST_ATTEMPT])
    async for job in jobs:
        row: list[Any] = [job.name, as_line(job.job.command), job.tool, job.state]
        if not job.attempts:
            writer.write(
                [*row, None, job.reason if job.state == "failed" else None, 0, *[None] * len(_OF_ITS_LAST_ATTEMPT)]
            )
            continue
        last, seconds = job.attempts[-1], accounts.running_time(job)
        row += [
            last.cause,
            last.error_line,
            len(job.attempts),
            last.memory_mb or last.granted.memory_mb,
            last.peak_memory_mb,
        ]
        writer.write([*row, None if seconds is None else round(seconds, 1), last.external_id, last.stderr])
