"""`asyncrunner report`."""

import math
from collections.abc import Iterator

import click
from msgspec.structs import asdict

from asyncrunner import ToolReport
from asyncrunner.cli.common import asynchronous
from asyncrunner.cli.remote import place_options
from asyncrunner.cli.text import CsvWriter, plural, print_json, table
from asyncrunner.handover.place import Place
from asyncrunner.model.outcome import CAUSES
from asyncrunner.model.printable import printable
from asyncrunner.model.units import format_duration, format_exact_size, format_size

_TITLES = (
    *("TOOL", "JOBS", "FAILED"),
    *("MEMORY", "PEAK", "MAX"),
    *("WALLTIME", "TOOK", "MAX"),
    *("CORES", "USED", "WASTED GB-H"),
)


@click.command()
@click.option("--tool", metavar="TOOL", help="Report only this tool.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV instead of a table.")
@place_options
@asynchronous
async def report(tool: str | None, as_csv: bool, place: Place, as_json: bool) -> int:
    """Compare what each tool's jobs requested with what they used.

    It covers memory, time and cores, and recommends #SBATCH lines for the next run.
    """
    if as_csv and as_json:
        raise click.UsageError("give --csv or --json, not both")
    async with place.view() as folder:
        tools = await folder.report(tool=tool)
    if as_json:
        print_json({"tools": tools})
    elif as_csv:
        _print_csv(tools)
    else:
        click.echo("\n".join(_lines(tools)) if tools else "There are no such jobs.")
    return 0


def _lines(tools: list[ToolReport]) -> Iterator[str]:
    yield from table([[click.style(title, bold=True) for title in _TITLES], *map(_row, tools)])
    if any(each.filled_in for each in tools):
        yield "* filled in by the scheduler"
    for each in tools:
        if advice := list(_advice(each)):
            yield from ("", *advice)


def _name(each: ToolReport) -> str:
    return printable(each.tool or "(none)")


def _row(each: ToolReport) -> list[str]:
    memory, *peaks = map(_size, (each.requested_memory_mb, each.peak_memory_mb, each.max_peak_memory_mb))
    walltime, *times = map(_time, (each.requested_walltime_s, each.elapsed_s, each.max_elapsed_s))
    mark = dict.fromkeys(each.filled_in, "*")
    used = "-" if each.used_cores is None else f"{each.used_cores:.1f}"
    return [
        *(_name(each), f"{each.jobs:,}", f"{each.failed:,}"),
        *(memory + mark.get("memory", ""), *peaks),
        *(walltime + mark.get("walltime", ""), *times),
        f"{each.cores or '-'}{mark.get('cores', '')}",
        used if each.cpu_efficiency is None else f"{used} ({each.cpu_efficiency:.0%})",
        f"{_hours(each.wasted_gb_hours)} of {_hours(each.reserved_gb_hours)}",
    ]


def _advice(each: ToolReport) -> Iterator[str]:
    """Lines that can be pasted into a script: #SBATCH lines and comments."""
    failures = ", ".join(f"{count:,} {printable(cause)}" for cause, count in each.failures.items())
    if not (failures or each.succeeded):
        return
    yield f"# {_name(each)}" + (
        f": {plural(sum(each.failures.values()), 'failed attempt')} ({failures})" * bool(failures)
    )
    more = _need_more(each.jobs_needing_more_memory, _size(each.max_needed_memory_mb))
    if size := each.recommended_memory_mb:
        yield f"#SBATCH --mem={format_exact_size(size)}{more and f'  # {more}'}"
    elif more or each.succeeded:
        yield f"# No --mem, since no peak of a successful job was measured{more and f'. {more}'}"
    more = _need_more(each.jobs_needing_more_time, _time(each.max_needed_walltime_s))
    if seconds := each.recommended_walltime_s:
        yield f"#SBATCH --time={_as_slurm_time(seconds)}{more and f'  # {more}'}"
    elif more:
        yield f"# No --time, since no job has succeeded. {more}"
    if each.peaks_at_limit:
        yield f"# {plural(each.peaks_at_limit, 'job')} peaked at the memory limit, perhaps with page cache: less may do"


def _need_more(count: int, most: str) -> str:
    if count == 1:
        return f"1 job needs more: at least {most}"
    return f"{count:,} jobs need more, the largest at least {most}" if count else ""


def _as_slurm_time(seconds: int) -> str:
    days, minutes = divmod(math.ceil(seconds / 60), 24 * 60)
    return f"{f'{days}-' if days else ''}{minutes // 60:02}:{minutes % 60:02}:00"


def _size(mib: int | None) -> str:
    return format_size(mib) if mib else "-"


def _time(seconds: float | None) -> str:
    """Rounded down to its two largest units, as in 2h5m."""
    if seconds is None:
        return "-"
    step = 3600 if seconds >= 86400 else 60 if seconds >= 3600 else 0
    return format_duration(seconds // step * step if step else seconds)


def _hours(amount: float) -> str:
    return f"{amount:,.0f}" if amount >= 100 else f"{amount:.3f}" if amount < 1 else f"{amount:.1f}"


def _print_csv(tools: list[ToolReport]) -> None:
    fields = [field for field in ToolReport.__struct_fields__ if field != "failures"]
    at = fields.index("peaks_at_limit")  # columns keep their places as fields and causes are added
    causes = dict.fromkeys([*CAUSES, *(cause for each in tools for cause in each.failures)])  # a later sidecar's too
    counts = [f"failures_{cause}" for cause in causes if cause != "checkpointed"]
    first = counts.index("failures_error") + 1
    titles = [*fields[:at], *counts[:first], *fields[at:], *counts[first:]]
    writer = CsvWriter(titles)
    for each in tools:
        values = asdict(each) | {"filled_in": " ".join(each.filled_in) or None}
        values |= {f"failures_{cause}": each.failures.get(cause, 0) for cause in causes}
        writer.write([values[title] for title in titles])
