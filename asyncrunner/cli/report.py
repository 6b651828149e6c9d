"""`asyncrunner report`."""

import csv
import sys
from typing import Any

import click

from asyncrunner import ToolReport
from asyncrunner.cli.common import asynchronous
from asyncrunner.cli.remote import Place, place_options
from asyncrunner.cli.text import plural, print_json, printable, table
from asyncrunner.model.outcome import CAUSES
from asyncrunner.model.units import format_size

_TITLES = ("TOOL", "JOBS", "FAILED", "REQUESTED", "PEAK", "MAX PEAK", "WASTED GB-H", "RECOMMENDED", "FAILED ATTEMPTS")


@click.command()
@click.option("--tool", metavar="TOOL", help="Only this tool.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@place_options
@asynchronous
async def report(tool: str | None, as_csv: bool, place: Place, as_json: bool) -> int:
    """Sum up each tool's jobs. It shows why they failed, the memory they asked for and used, and what to ask for."""
    if as_csv and as_json:
        raise click.UsageError("give --csv or --json, not both")
    async with place.view() as folder:
        tools = await folder.report(tool=tool)
    if as_json:
        print_json({"tools": tools})
    elif as_csv:
        _print_csv(tools)
    else:
        click.echo(_table(tools) if tools else "There are no such jobs.")
    return 0


def _table(tools: list[ToolReport]) -> str:
    rows = [[click.style(title, bold=True) for title in _TITLES], *map(_row, tools)]
    notes = [
        f"{printable(each.tool or '(none)')}: {plural(each.peaks_at_limit, 'job')} peaked at the memory limit. "
        "That may be page cache, so it shows only that the limit sufficed."
        for each in tools
        if each.peaks_at_limit
    ]
    return "\n".join([*table(rows), *([""] if notes else []), *notes])


def _row(each: ToolReport) -> list[str]:
    name = printable(each.tool or "(none)")
    sizes = (each.requested_memory_mb, each.peak_memory_mb, each.max_peak_memory_mb, each.recommended_memory_mb)
    *measured, recommended = (format_size(size) if size else "-" for size in sizes)
    waste = f"{_hours(each.wasted_gb_hours)} of {_hours(each.reserved_gb_hours)}"
    failures = ", ".join(f"{count:,} {printable(cause)}" for cause, count in each.failures.items())
    return [name, f"{each.jobs:,}", f"{each.failed:,}", *measured, waste, recommended, failures or "-"]


def _hours(amount: float) -> str:
    return f"{amount:,.0f}" if amount >= 100 else f"{amount:.3f}" if amount < 1 else f"{amount:.1f}"


def _print_csv(tools: list[ToolReport]) -> None:
    fields = [field for field in ToolReport.__struct_fields__ if field not in ("failures", "peaks_at_limit")]
    causes = dict.fromkeys([*CAUSES, *(cause for each in tools for cause in each.failures)])  # a later sidecar's too
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow([*fields, *(f"failures_{printable(cause)}" for cause in causes), "peaks_at_limit"])
    for each in tools:
        failures = (each.failures.get(cause, 0) for cause in causes)
        writer.writerow([*(_inert(getattr(each, field)) for field in fields), *failures, each.peaks_at_limit])


def _inert(value: Any) -> Any:
    """A spreadsheet would run a cell that begins like a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip()[:1] in "=+-@\uff1d\uff0b\uff0d\uff20" else text
