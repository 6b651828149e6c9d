"""Following jobs until they have ended or paused, whether or not this process is their runner."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

import click

import asyncrunner
from asyncrunner import BackendHealth, JobRecord
from asyncrunner.cli.common import BAD_INPUT, SOME_FAILED, complain
from asyncrunner.cli.job_options import states_of
from asyncrunner.cli.progress import Progress
from asyncrunner.cli.summary import Summary
from asyncrunner.handover.place import Place
from asyncrunner.handover.remaining import problem_of
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.state import State

J = TypeVar("J", bound=JobSource)
Chosen = list[JobRecord] | dict[str, State]  # the jobs to follow: if there may be many, only their states by name


async def watch(
    source: AbstractAsyncContextManager[J],
    begin: Callable[[J], Awaitable[Chosen]],
    place: Place,
    as_json: bool,
    again: bool = False,
) -> int:
    """Returns the exit status."""
    async with source as jobs:
        is_runner = isinstance(jobs, asyncrunner.Runner)
        try:
            after = await jobs.last_event_id()
            chosen = await begin(jobs)
            first = {} if isinstance(chosen, dict) else {job.name: job for job in chosen}
            states = chosen if isinstance(chosen, dict) else states_of(chosen)
            progress = Progress(jobs, states, to_stderr=as_json)
            broken = await progress.follow(after, await jobs.last_event_id())
        except asyncio.CancelledError:
            hints = (
                f"\n  To resume:  {place.command_line('resume')}, or the same line{' without --again' * again}"
                f"\n  To cancel:  {place.command_line('cancel', '--all')}"
            )
            click.echo(f"\nStopped watching. Jobs that have started keep running.{hints * is_runner}", err=True)
            raise
        summary = await Summary.of(jobs, states, place, first)
    complain_of(broken)
    summary.show(as_json)
    return BAD_INPUT if broken else 0 if summary.is_success else SOME_FAILED


def complain_of(broken: Iterable[BackendHealth]) -> None:
    for backend in broken:
        complain(f"{problem_of(backend)}. The jobs are kept: the same line resumes them")
