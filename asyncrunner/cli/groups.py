"""Showing groups of failed jobs, and the commands that retry a group."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import click

from asyncrunner import FailureGroup, InputError, UnknownJob
from asyncrunner.cli import naming
from asyncrunner.cli.text import plural
from asyncrunner.handover.place import Place
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.outcome import HEAP_IS_CAPPED
from asyncrunner.model.printable import printable
from asyncrunner.model.resources import FIELD_OF, KEY_OF, format_amount

IN_BRIEF = 10  # groups
_EXAMPLES = 3
_WIDEST_MESSAGE = 72


async def lines(
    jobs: JobSource, groups: Sequence[FailureGroup], place: Place, most: int | None, tool: str | None = None
) -> list[str]:
    shown, others = groups[:most], groups[len(groups[:most]) :]
    display_names = await jobs.display_names(name for group in shown for name in group.jobs[:_EXAMPLES])
    messages = [printable(group.message) for group in shown]
    width = max((len(message) for message in messages if len(message) <= _WIDEST_MESSAGE), default=0)
    found = []
    for group, message in zip(shown, messages, strict=True):
        examples = [display_names[name] for name in group.jobs[:_EXAMPLES]]
        separator = ", " if any(" " in each for each in examples) else " "
        listed = separator.join(examples) + " ..." * (group.count > _EXAMPLES)
        count = click.style(f"{group.count:,}".rjust(len(f"{groups[0].count:,}")), fg="red")
        found.append(f"{count}  {message.ljust(width)}   {printable(listed)}")
    if others:
        rest = f"{plural(sum(group.count for group in others), 'job')} in {plural(len(others), 'smaller group')}"
        found.append(f"... and {rest}: {place.command_line('status', options=['--failed', '--all', *of_tool(tool)])}")
    return found


async def hints(
    jobs: JobSource,
    groups: Sequence[FailureGroup],
    place: Place,
    tool: str | None = None,
    wholes: Mapping[str, int] = {},
) -> list[tuple[str, str]]:
    """Retry commands for the largest group, and for the largest that ran out of memory or time.

    If the groups hold only this run's jobs, `wholes` has each one's full size, by the name of its first job.
    """

    async def retrying(group: FailureGroup, *more: str, note: str = "") -> str:
        name, others = await naming.to_type(jobs, group.jobs[0]), wholes.get(group.jobs[0], group.count) - group.count
        if group.count == 1 and (others or not more):
            line = place.command_line("retry", name, options=more)
        else:
            line = place.command_line("retry", options=["--like", name, *of_tool(tool), *more])
            note = "; ".join(
                filter(None, (note, f"it also takes {plural(others, 'job')} of other runs" * bool(others)))
            )
        return f"{line}  # {note}" if note else line

    found = []
    curable = (group for group in groups if HEAP_IS_CAPPED not in group.message)
    short = next((group for group in curable if group.cause in ("memory", "walltime")), None)
    for group in [group for group in groups if group is not short][:1]:
        found.append(("To retry a group" if len(groups) > 1 else "To retry", await retrying(group)))
    with suppress(UnknownJob):  # pruned meanwhile
        if short and short.cause:
            last, field = (await jobs.get(short.jobs[0])).attempts[-1], FIELD_OF[short.cause]
            had = getattr(last, field) or getattr(last.granted, field)
            more = [f"--{KEY_OF[field]}", format_amount(field, 2 * had) if had else "AMOUNT"]
            note = "once `limits` in the config allows it" * ("(your limit)" in short.message)
            found.append((f"With more {KEY_OF[field]}", await retrying(short, *more, note=note)))
    return found


def of_tool(tool: str | None) -> list[str]:
    return [] if tool is None else ["--tool", tool]


async def of_the_job_named(jobs: JobSource, text: str, verb: str, is_agreed: bool) -> set[str]:
    """The names in the group of the job that the user means. It asks before relying on a partial name."""
    named = await naming.jobs_named(jobs, [text], ("failed", "paused"), f"{verb} the group of", is_agreed)
    return set(await like(jobs, named[0].name if named else text))


async def like(jobs: JobSource, name: str) -> list[str]:
    """The names in this job's group."""
    for group in await jobs.failure_groups():
        if name in group.jobs:
            return group.jobs
    raise InputError(
        f"the job {name!r} has not failed, so it is in no group; `asyncrunner status --failed` shows those"
    )
