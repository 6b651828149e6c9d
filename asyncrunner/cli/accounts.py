"""Jobs in words: a row for a list, and the full story for `explain`."""

import time
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

import click

from asyncrunner import AttemptRecord, Decision, JobRecord
from asyncrunner.cli.text import coloured, plural, print_lines, shortened, table
from asyncrunner.handover.place import PAGE
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.names import as_line
from asyncrunner.model.outcome import IN_WORDS, Cause
from asyncrunner.model.packed import PackedList
from asyncrunner.model.printable import printable
from asyncrunner.model.resources import KEY_OF, Resources, format_amount, format_resources
from asyncrunner.model.state import LIVE_STATES
from asyncrunner.model.units import format_duration, format_size

_TITLES = ("NAME", "TOOL", "STATE", "ATTEMPTS", "TIME", "NOTE")


def summary(job: JobRecord) -> dict[str, Any]:
    return {
        "name": job.name,
        "tool": job.tool,
        "state": job.state,
        "attempt": len(job.attempts),
        "cause": job.attempts[-1].cause if job.attempts else None,
        "reason": job.reason,
    }


def running_time(job: JobRecord) -> float | None:
    """The seconds that the job's last attempt has run."""
    last = job.attempts[-1] if job.attempts else None
    if last is None or not last.started_at or not (last.ended_at or job.state == "running"):
        return None
    return max(0, (last.ended_at or time.time()) - last.started_at)


class Listing:
    """A table of any number of jobs. Its columns' widths are known only once all have been added."""

    def __init__(self, source: JobSource | None) -> None:
        """`source` supplies the jobs' display names. Without one, their names are shown."""
        self._source = source
        self._rows = PackedList(list[str])
        self._rows.append([click.style(title, bold=True) for title in _TITLES])
        self.count = 0

    async def add(self, jobs: Sequence[JobRecord]) -> None:
        display_names = await self._source.display_names(job.name for job in jobs) if self._source else {}
        for job in jobs:
            texts = (
                display_names.get(job.name, job.name),
                job.tool or "-",
                job.reason or shortened(as_line(job.job.command)),
            )
            name, tool, note = map(printable, texts)
            took = "-" if (seconds := running_time(job)) is None else format_duration(seconds)
            self._rows.append([name, tool, coloured(job.state), str(len(job.attempts)), took, note])
        self.count += len(jobs)

    def lines(self) -> Iterator[str]:
        return table(self._rows if self.count else [])

    def show(self) -> None:
        print_lines(self.lines())

    async def show_all(self, jobs: AsyncIterator[JobRecord]) -> None:
        some = []
        async for job in jobs:
            some.append(job)
            if len(some) == PAGE:
                await self.add(some)
                some = []
        await self.add(some)
        self.show()


def story(job: JobRecord, display_name: str | None = None) -> str:
    display_name = display_name or job.name
    asides = [each for each in (job.name if display_name != job.name else None, job.tool) if each]
    tool = f" ({printable(', '.join(asides))})" if asides else ""
    is_over = job.state not in LIVE_STATES
    verb = {"cancelled": "was ", "succeeded": "", "failed": ""}.get(job.state, "is ")
    is_told_by_reason = len(job.attempts) == 1 and job.state == "failed"
    has_tries = is_over and job.attempts and not (job.adopted or is_told_by_reason)
    tries = f" after {plural(len(job.attempts), 'attempt')}" if has_tries else ""
    reason = f": {printable(job.reason)}" if job.reason and job.state != "cancelled" else "."
    parts = [f"{click.style(printable(display_name), bold=True)}{tool} {verb}{coloured(job.state)}{tries}{reason}"]
    parts[0] += f"\n  $ {printable(as_line(job.job.command))}" if job.job.command else ""
    parts += [_paragraph(_headline(attempt, job.state), attempt, job.adopted) for attempt in job.attempts]
    return "\n\n".join(parts)


def _headline(attempt: AttemptRecord, state: str) -> str:
    if attempt.bundle and attempt.cause == "preempted":
        fate = "was interrupted"
    elif attempt.cause:
        fate = f"{'probably ' if attempt.certainty == 'probable' else ''}{_in_words(attempt.cause)}"
    elif attempt.ended_at:
        fate = "succeeded" if attempt.exit_code == 0 else "has ended"
    else:
        fate = f"is {state}" if attempt.external_id else "is being submitted"
    took = attempt.started_at and attempt.ended_at and attempt.ended_at - attempt.started_at
    return f"Attempt {attempt.number} {fate}{f' after {format_duration(took)}' if took and took > 0 else ''}."


def rehearsal(job: JobRecord) -> str:
    parts = [_paragraph(f"Attempt {each.number} {_in_words(each.cause)}.", each, False) for each in job.attempts]
    reason = f": {printable(job.reason)}" if job.reason else "."
    return "\n\n".join([*parts, f"The job's state would be {coloured(job.state)}{reason}"])


def _in_words(cause: Cause | None) -> str:
    return IN_WORDS.get(cause, f"failed ({cause})") if cause else "succeeded"


def _paragraph(headline: str, attempt: AttemptRecord, adopted: bool) -> str:
    rows = [[click.style(label, dim=True), printable(text)] for label, text in _details(attempt, adopted)]
    return "\n".join([click.style(printable(headline), bold=True), *table(rows, indent="  ")])


def _details(attempt: AttemptRecord, adopted: bool) -> Iterator[tuple[str, str]]:
    if attempt.command:
        yield "command", as_line(attempt.command)
    request = format_resources(Resources(**{field: getattr(attempt, field) for field in KEY_OF}))
    yield "asked", f"{request or 'for the defaults'} on {attempt.destination}"
    filled_in = {field: getattr(attempt.granted, field) for field in KEY_OF if getattr(attempt, field) is None}
    if given := format_resources(Resources(**filled_in)):
        yield "given", f"{given} by the scheduler"
    if attempt.sized_by:
        yield "size from", attempt.sized_by
    if attempt.external_id:
        place = [f"as {attempt.backend} job {attempt.external_id}"]
        if attempt.bundle:
            place = [f"in a bundle, {attempt.backend} job {attempt.bundle},"]
        place += [f"of handler {attempt.handler}"] if attempt.handler else []
        place += [f"on cluster {attempt.cluster}"] if attempt.cluster else []
        place += [f"on {attempt.node}"] if attempt.node else []
        moment = attempt.started_at or attempt.queued_at
        place += [time.strftime("at %Y-%m-%d %H:%M:%S", time.localtime(moment))] if moment else []
        place += [f"(restarted {plural(attempt.restarts, 'time')} by the scheduler)"] if attempt.restarts else []
        yield "ran" if attempt.started_at else "queued", " ".join(place)
    if attempt.started_at and attempt.ended_at:
        yield "peak", _peak(attempt)
    if attempt.cpu_s is not None:
        yield "CPU time", format_duration(attempt.cpu_s)
    if attempt.exit_codes:
        yield "exit code", ", ".join(map(str, attempt.exit_codes))
    for evidence in attempt.evidence:
        yield "evidence", f"{evidence.source}: {evidence.text}"
    if attempt.decision and not adopted:
        yield from (("note", note) for note in attempt.decision.notes)
        yield from _decision(attempt.decision)
    if attempt.stderr and attempt.started_at:
        yield "stderr", attempt.stderr


def _peak(attempt: AttemptRecord) -> str:
    if attempt.peak_memory_mb is None:
        return "not measured"
    return f"{'at least ' if attempt.cause == 'memory' else ''}{format_size(attempt.peak_memory_mb)}"


def _decision(decision: Decision) -> Iterator[tuple[str, str]]:
    if decision.rule is None:
        if decision.action == "fail":
            yield "rule", f"no {'other rule' if decision.notes else 'rule'} matched, so the job ends here"
        if not decision.changes:
            return
    else:
        yield "rule", decision.rule
    changes = []
    for key, change in decision.changes.items():
        if key == "delay_s":
            changes.append(f"after {format_duration(change)}")
        elif key in KEY_OF:
            changes.append(f"{KEY_OF[key]} {format_amount(key, change['from'])} -> {format_amount(key, change['to'])}")
        elif isinstance(change, dict) and change.keys() >= {"from", "to"}:
            changes.append(f"{key} {change['from']} -> {change['to']}")
        else:  # from a later sidecar
            changes.append(f"{key} {change}")
    outcome = {"retry": f"try again: {', '.join(changes) or 'unchanged'}", "pause": "pause the job", "fail": "give up"}
    yield "decision", outcome.get(decision.action, decision.action)
