"""Putting things on a terminal. Users' text goes through `printable`, so that it cannot act as a control sequence."""

import csv
import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import click
import msgspec

from asyncrunner.model.portions import portions
from asyncrunner.model.printable import printable

_COLOURS = {"succeeded": "green", "failed": "red", "cancelled": "yellow", "paused": "yellow", "running": "cyan"}
_WIDEST_COLUMN = 40


def shortened(text: str, most: int = 60) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def coloured(state: str) -> str:
    return click.style(printable(state), fg=_COLOURS.get(state))


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def tally(counts: Mapping[Any, int]) -> str:
    return ", ".join(f"{count:,} {coloured(state)}" for state, count in counts.items() if count)


def table(rows: Iterable[Sequence[str]], indent: str = "") -> Iterator[str]:
    """The table's lines. `rows` is iterated twice. No cell is shortened, so that names can be copied."""
    widths: list[int] = []
    for row in rows:
        lengths = [min(_length(cell), _WIDEST_COLUMN) for cell in row]
        widths = list(map(max, widths or lengths, lengths))
    for row in rows:
        cells = (cell + " " * (width - _length(cell)) for cell, width in zip(row, widths, strict=True))
        yield indent + "  ".join(cells).rstrip()


def _length(cell: str) -> int:
    return len(click.unstyle(cell) if "\x1b" in cell else cell)


def print_lines(lines: Iterator[str]) -> None:
    for some in portions(lines, 1000):
        click.echo("\n".join(some))


def print_hints(hints: Sequence[tuple[str, str]]) -> None:
    """Each hint is a purpose and the command to type for it."""
    print_lines(table([[f"{purpose}:", line] for purpose, line in hints]))


class CsvWriter:
    """To standard output. A text that a spreadsheet would run as a formula gets a `'` before it."""

    def __init__(self, header: Iterable[str]) -> None:
        self._writer = csv.writer(sys.stdout, lineterminator="\n")
        self.write(header)

    def write(self, row: Iterable[Any]) -> None:
        self._writer.writerow(_inert(cell) if isinstance(cell, str) else cell for cell in row)


def _inert(cell: str) -> str:
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@\uff1d\uff0b\uff0d\uff20")) else text


def print_json(document: Mapping[str, Any]) -> None:
    """Prints ASCII only, which is safe on a terminal. A value that is an iterator is streamed as a list."""
    for position, (key, value) in enumerate(document.items()):
        click.echo(f"{', ' if position else '{'}{json.dumps(key)}: ", nl=False)
        if isinstance(value, Iterator):
            click.echo("[", nl=False)
            for number, some in enumerate(portions(value, 1000)):
                click.echo(f"{', ' if number else ''}{json.dumps(some)[1:-1]}", nl=False)
            click.echo("]", nl=False)
        else:
            click.echo(json.dumps(msgspec.to_builtins(value)), nl=False)
    click.echo("}")
