"""`asyncrunner logs`."""

import codecs
import sys
from typing import Any

import click

from asyncrunner.cli import naming
from asyncrunner.cli.common import asynchronous, verbose_option
from asyncrunner.cli.remote import place_options
from asyncrunner.cli.text import print_json
from asyncrunner.handover.place import Place, has_runner
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.printable import printable
from asyncrunner.model.state import LIVE_STATES


@click.command()
@click.argument("name")
@click.option("--attempt", type=int, metavar="N", help="Show this attempt. Default: the last that ran.")
@click.option("--stdout", is_flag=True, help="Show only standard output.")
@click.option("--stderr", is_flag=True, help="Show only standard error.")
@click.option(
    "--follow", "-f", is_flag=True, help="Keep showing new output until the job, or the given attempt, has ended."
)
@click.option("--raw", is_flag=True, help="Do not hide slurmstepd's harmless messages.")
@place_options
@verbose_option
@asynchronous
async def logs(name: str, stdout: bool, stderr: bool, place: Place, as_json: bool, **how: Any) -> int:
    """Show a job's standard output and standard error.

    NAME is the job's name, or a part of its name or command that no other job has.
    """
    streams: list[Any] = ["stdout", "stderr"] if stdout == stderr else ["stdout" if stdout else "stderr"]
    if as_json and how["follow"]:
        raise click.UsageError("give --json or --follow, not both")
    async with place.view() as folder:
        name = (await naming.one_job(folder, name)).name
        if as_json:
            data = {s: b"".join([chunk async for chunk in folder.logs(name, stream=s, **how)]) for s in streams}
            print_json({stream: content.decode(errors="replace") for stream, content in data.items()})
        else:
            await _show(folder, name, streams, how)
    return 0


async def _show(folder: JobSource, name: str, streams: list[Any], how: dict[str, Any]) -> None:
    import asyncio

    screen, job = _Screen(has_headings=len(streams) > 1), await folder.get(name)
    if how["follow"] and job.state in LIVE_STATES:
        if not await has_runner(folder):
            click.echo("No runner is watching, so the job's start and end will go unnoticed here.", err=True)
        while job.state in LIVE_STATES and not any(attempt.stderr for attempt in job.attempts):
            await asyncio.sleep(0.25)
            job = await folder.get(name)
    paths = [{attempt.stdout, attempt.stderr} - {None} for attempt in job.attempts]
    if any(len(each) == 1 for each in paths[(how["attempt"] or 0) - 1 :][:1]) and len(streams) > 1:  # they are one log
        streams, screen = ["stderr" if job.attempts[-1].stderr else "stdout"], _Screen(has_headings=False)

    async def copy(stream: Any) -> None:
        async for chunk in folder.logs(name, stream=stream, **how):
            screen.show(stream, chunk)

    if how["follow"] and job.state in LIVE_STATES:
        await asyncio.gather(*map(copy, streams))
    else:
        for stream in streams:
            await copy(stream)


class _Screen:
    """Writes a log unchanged to a pipe, and with its control characters escaped to a terminal."""

    def __init__(self, has_headings: bool) -> None:
        self._has_headings = has_headings
        self._decoders = {
            name: codecs.getincrementaldecoder("utf-8")("backslashreplace") for name in ("stdout", "stderr")
        }
        self._current: str | None = None
        self._is_mid_line = False

    def show(self, stream: str, chunk: bytes) -> None:
        if not sys.stdout.isatty():
            sys.stdout.buffer.write(chunk)
            sys.stdout.flush()
            return
        if self._has_headings and stream != self._current:
            click.secho("\n" * self._is_mid_line + f"--- {stream} ---", dim=True)
        self._current, self._is_mid_line = stream, not chunk.endswith(b"\n")
        click.echo(printable(self._decoders[stream].decode(chunk), keep="\n\r\t"), nl=False)
