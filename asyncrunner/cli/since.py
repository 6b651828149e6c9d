"""Choosing a scheduler's jobs by their ids, or by when they ended."""

from collections.abc import Callable
from datetime import datetime, time, timedelta
from functools import wraps
from typing import Any

import click

from asyncrunner.model.errors import InputError
from asyncrunner.model.units import parse_duration

_DAYS_AGO = {"today": 0, "yesterday": 1}
_EXAMPLES = "write yesterday, today, 3h, 2d, 2025-03-14 or '2025-03-14 18:00'"


def moment(text: str, now: datetime) -> float:
    """The time as seconds since the epoch, in this machine's time zone unless the text names one. Raises InputError."""
    word = text.strip().lower()
    try:
        if word in _DAYS_AGO:
            found = datetime.combine(now.date() - timedelta(days=_DAYS_AGO[word]), time()).timestamp()
        elif word[-1:].isalpha() and ":" not in word:
            found = now.timestamp() - parse_duration(word)
        else:
            found = datetime.fromisoformat(word.upper()).timestamp()
    except (ValueError, OverflowError, OSError):
        raise InputError(f"{text!r} is not a time; {_EXAMPLES}") from None
    if found > now.timestamp():
        raise InputError(f"{text!r} is in the future; {_EXAMPLES}")
    return max(found, 86400)  # Slurm reads the time 0 as unset


def ids_or_since(function: Callable[..., Any]) -> Callable[..., Any]:
    @click.argument("ids", metavar="[ID]...", nargs=-1)
    @click.option(
        "--since",
        metavar="WHEN",
        help="Instead of ids, select all your jobs from this time on: yesterday, today, 3h, 2d or '2025-03-14 18:00'.",
    )
    @wraps(function)
    def command(ids: tuple[str, ...], since: str | None, **arguments: Any) -> Any:
        if bool(ids) == (since is not None):
            raise click.UsageError("give either the jobs' ids or a time, as in: --since yesterday")
        try:
            start = None if since is None else moment(since, datetime.now())
        except InputError as error:
            raise click.UsageError(f"--since: {error}") from None
        return function(ids=ids, since=start, **arguments)

    return command
