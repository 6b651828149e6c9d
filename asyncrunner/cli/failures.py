"""A short summary of many jobs that were submitted without asyncrunner."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import click

from asyncrunner import JobRecord
from asyncrunner.cli.text import plural, print_lines, table, tally
from asyncrunner.model.outcome import IN_WORDS
from asyncrunner.model.printable import printable
from asyncrunner.rescue.records import Id, grouped, id_of, name_of

_KINDS = 5  # kinds of failure that are shown, in the summary and for each array
_RANGES = 12
_LONGEST_QUOTE = 80


def show(jobs: Sequence[JobRecord]) -> None:
    """Jobs and arrays that wholly succeeded are only counted."""
    arrays = grouped(jobs, lambda job: id_of(job).array).values()
    if rows := [row for tasks in arrays if any(job.state != "succeeded" for job in tasks) for row in _rows(tasks)]:
        print_lines(table([[click.style(title, bold=True) for title in ("ID", "NAME", "STATE", "NOTE")], *rows]))
        click.echo()
    click.echo(summary(jobs))


def summary(jobs: Sequence[JobRecord]) -> str:
    kinds = _by_kind(jobs)
    parts = [
        f"{len(alike):,} {kind}" + (f" ({_task_name(alike[0])} ...)" if len(alike) > 1 else "")
        for kind, alike in kinds[:_KINDS]
    ]
    if others := sum(len(alike) for _, alike in kinds[_KINDS:]):
        parts.append(f"{others:,} in other ways")
    failed = f"{sum(len(alike) for _, alike in kinds):,} failed: {', '.join(parts)}" if kinds else "none failed"
    return printable(f"{plural(len(jobs), 'job')}, {failed}")


def in_brief(ids: Iterable[Id]) -> str:
    """The ids of one array's tasks, as in `12_[3,7-9]`."""
    first, *others = listed = sorted(ids, key=lambda each: each.task or 0)
    if not others:
        return first.text
    indices = [each.task or 0 for each in listed]
    runs = [[index for _, index in run] for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0])]
    ranges = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:_RANGES]]
    return f"{first.array}{first.separator}[{','.join(ranges)}{',...' if runs[_RANGES:] else ''}]"


def _rows(tasks: Sequence[JobRecord]) -> Iterator[list[str]]:
    first, kinds = tasks[0], _by_kind(tasks)
    name, states = printable(name_of(first)), tally(Counter(job.state for job in tasks))
    if len(tasks) == 1:
        note = kinds[0][0] if kinds else first.reason if first.state == "queued" else None
        yield [id_of(first).text, name, states.removeprefix("1 "), printable(note or "")]
        return
    yield [id_of(first).array, name, plural(len(tasks), "task"), states]
    for kind, alike in kinds[:_KINDS]:
        yield [f"  {in_brief(map(id_of, alike))}", "", tally({"failed": len(alike)}), printable(kind)]
    if others := [job for _, alike in kinds[_KINDS:] for job in alike]:
        yield [f"  {in_brief(map(id_of, others))}", "", tally({"failed": len(others)}), "in other ways"]


def _by_kind(jobs: Sequence[JobRecord]) -> list[tuple[str, list[JobRecord]]]:
    """The failed jobs by kind of failure, the most common first. In a tie, plain errors come last."""
    kinds = grouped((job for job in jobs if job.state == "failed"), _kind)
    return sorted(kinds.items(), key=lambda each: (-len(each[1]), each[1][0].attempts[0].cause == "error"))


def _kind(job: JobRecord) -> str:
    attempt = job.attempts[0]
    if attempt.cause and attempt.cause != "error":
        return IN_WORDS[attempt.cause].removeprefix("ran ").removeprefix("was ")
    for evidence in attempt.evidence:
        if evidence.source in ("stderr", "stdout"):
            return f'"{evidence.text[:_LONGEST_QUOTE]}{"..." if evidence.text[_LONGEST_QUOTE:] else ""}"'
    return "with an error" if attempt.exit_code is None else f"with exit code {attempt.exit_code}"


def _task_name(job: JobRecord) -> str:
    index = id_of(job).task
    return name_of(job) if index is None else f"{name_of(job)}_{index}"
