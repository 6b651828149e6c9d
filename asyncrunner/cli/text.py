"""Putting things on a terminal. Users' text goes through `printable`, so that it cannot act as a control sequence."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import click
import msgspec

# Control characters, those that reverse the text's direction, and bytes that were not UTF-8.
_ACTIVE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = {"succeeded": "green", "failed": "red", "cancelled": "yellow", "paused": "yellow", "running": "cyan"}
_WIDEST_COLUMN = 40


def printable(text: str, keep: str = "") -> str:
    return _ACTIVE.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)


def coloured(state: str) -> str:
    return click.style(state, fg=_COLOURS.get(state))


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def tally(counts: Mapping[Any, int]) -> str:
    return ", ".join(f"{count:,} {coloured(state)}" for state, count in counts.items() if count)


def table(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    """Nothing is cut: a name must be fit to copy."""
    lengths = [[len(click.unstyle(cell)) for cell in row] for row in rows]
    widths = [min(max(column), _WIDEST_COLUMN) for column in zip(*lengths, strict=True)]
    return "\n".join(
        indent + "  ".join(cell + " " * (width - n) for cell, n, width in zip(row, ns, widths, strict=True)).rstrip()
        for row, ns in zip(rows, lengths, strict=True)
    )


def print_json(value: Any) -> None:
    click.echo(json.dumps(msgspec.to_builtins(value)))  # in ASCII, so no character in it is live
