"""Following some jobs until they rest, as their runner or not, and summing them up."""

import asyncio
import logging
import os
import sys
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, redirect_stdout
from typing import TYPE_CHECKING, TypeVar

import click
from msgspec.structs import replace

import asyncrunner
from asyncrunner import JobRecord, StateError, UnknownJob
from asyncrunner.cli import accounts
from asyncrunner.cli.common import BAD_INPUT, LISTED, SOME_FAILED, complain
from asyncrunner.cli.progress import Progress
from asyncrunner.cli.remote import Place
from asyncrunner.cli.text import plural, print_json, tally
from asyncrunner.model.handler import DATABASE_VARIABLE
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.state import STATES, State

if TYPE_CHECKING:
    from asyncrunner import Runner

J = TypeVar("J", bound=JobSource)


@asynccontextmanager
async def being_the_runner(config: str | None, state: str, as_json: bool) -> AsyncIterator["Runner"]:
    """It listens as a sidecar does, so that other commands can hand it jobs meanwhile."""
    from asyncrunner.sidecar.server import serving

    async with AsyncExitStack() as stack:
        if as_json:
            stack.enter_context(redirect_stdout(sys.stderr))  # a resolver may print
        runner = asyncrunner.Runner(config, state, resume=False)
        os.environ.pop(DATABASE_VARIABLE, None)  # jobs inherit the environment
        await stack.enter_async_context(runner)
        try:
            await stack.enter_async_context(serving(runner, state))
        except StateError as error:
            logging.getLogger("asyncrunner").warning("`submit` and `adopt` will not find this run: %s", error)
        yield runner


async def watch(
    source: AbstractAsyncContextManager[J],
    begin: Callable[[J], Awaitable[list[JobRecord]]],
    place: Place,
    as_json: bool,
    again: bool = False,
) -> int:
    """Returns the exit status."""
    async with source as jobs:
        is_runner = isinstance(jobs, asyncrunner.Runner)
        try:
            after = await jobs.last_event_id()
            records = {job.name: job for job in await begin(jobs)}
            progress = Progress(jobs, list(records.values()), to_stderr=as_json)
            broken = await progress.follow(after, await jobs.last_event_id())
        except asyncio.CancelledError:
            hints = (
                f"\n  To resume:  run the same line{', but without --again' if again else ' again'}"
                f"\n  To cancel:  {place.command_line('cancel', '--all')}"
            )
            click.echo(f"\nStopped watching. Jobs that have started keep running.{hints * is_runner}", err=True)
            raise
        results = await _final_records(jobs, records, progress.states)
    for backend in broken:
        complain(f"backend {backend.name}: {backend.problem}. The jobs are kept: the same line resumes them")
    _summarise(results, place, as_json)
    return BAD_INPUT if broken else 0 if all(job.state == "succeeded" for job in results) else SOME_FAILED


async def _final_records(jobs: JobSource, first: dict[str, JobRecord], states: dict[str, State]) -> list[JobRecord]:
    is_most = len(first) > LISTED and 50 * len(first) > sum((await jobs.counts()).values())
    found = {job.name: job for job in await jobs.jobs()} if is_most else {}
    for name in first.keys() - found.keys():
        try:
            found[name] = await jobs.get(name)
        except UnknownJob:  # pruned meanwhile
            found[name] = replace(first[name], state=states[name], reason=None)
    return [found[name] for name in first]


def _summarise(jobs: list[JobRecord], place: Place, as_json: bool) -> None:
    counts = dict.fromkeys(STATES, 0) | Counter(job.state for job in jobs)
    if as_json:
        print_json({"counts": counts, "jobs": [accounts.summary(job) for job in jobs]})
        return
    warned = [job for job in jobs if job.state == "succeeded" and job.reason]
    troubled = [job for job in jobs if job.state in ("failed", "paused", "cancelled")] + warned
    if troubled:
        click.echo(f"\n{accounts.listing(troubled[:LISTED])}")
        if len(troubled) > LISTED:
            click.echo(f"... and {len(troubled) - LISTED:,} more: {place.command_line('status', '--all')}")
    attempts = sum(len(job.attempts) for job in jobs)
    warnings = f" There {'is' if len(warned) == 1 else 'are'} {plural(len(warned), 'warning')}." if warned else ""
    click.echo(f"\n{plural(len(jobs), 'job')}, {plural(attempts, 'attempt')}: {tally(counts) or 'none'}.{warnings}")
    if example := next(iter(troubled or [job for job in jobs if len(job.attempts) > 1]), None):
        click.echo(f"What happened: {place.command_line('explain', example.name)}")
    if len(jobs) == 1 and any(attempt.started_at for attempt in jobs[0].attempts):
        click.echo(f"Its output:    {place.command_line('logs', jobs[0].name)}")
    if paused := next((job for job in jobs if job.state == "paused"), None):
        click.echo(f"To go on:      {place.command_line('retry', paused.name)}, then the same line again")
