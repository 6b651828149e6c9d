"""How far a run has come, in words."""

from collections.abc import Iterator, Mapping
from typing import Any

import click

from asyncrunner import Overview
from asyncrunner.cli.text import shortened, table, tally
from asyncrunner.model.printable import printable
from asyncrunner.model.state import LIVE_STATES
from asyncrunner.model.units import format_duration

_BAR = 24
_TOOLS, _REASONS = 15, 3


def bar(counts: Mapping[Any, int]) -> str:
    total = sum(counts.values())
    done = total - sum(counts[state] for state in (*LIVE_STATES, "paused"))
    filled = _BAR * done // total
    drawn = click.style("#" * filled, fg="green") + click.style("-" * (_BAR - filled), dim=True)
    return f"[{drawn}] {100 * done // total}%"


def time_left(seconds: float | None) -> str:
    if seconds is None:
        return "no estimate of the time left yet"
    unit = 3600 if seconds >= 10 * 3600 else 60 if seconds >= 150 else 5 if seconds >= 20 else 1
    return f"about {format_duration(max(1, round(seconds / unit)) * unit)} left"


def tools(overview: Overview) -> Iterator[str]:
    """The lines of a table of tools. Those with unfinished jobs come first."""
    rows = [[click.style(title, bold=True) for title in ("TOOL", "A JOB TAKES", "OLDEST RUNNING", "JOBS")]]
    for each in sorted(overview.tools, key=lambda each: not any(map(each.counts.get, LIVE_STATES)))[:_TOOLS]:
        times = (
            "-" if seconds is None else format_duration(seconds) for seconds in (each.typical_s, each.longest_running_s)
        )
        rows.append([printable(each.tool or "-"), *times, tally(each.counts)])
    yield from table(rows)
    if overview.tools[_TOOLS:]:
        yield f"... and {len(overview.tools) - _TOOLS:,} more; --tool picks one"


def reasons(overview: Overview) -> Iterator[str]:
    for state, counts in (("queued", overview.queued_by_reason), ("waiting", overview.waiting_by_reason)):
        for reason, count in list(counts.items())[:_REASONS]:
            words = reason if reason.startswith(state) else f"{state}: {reason}"
            yield f"{count:,} {printable(shortened(words, 110))}"
