"""`asyncrunner diagnose` and `adopt`, for jobs that were submitted by other means."""

from collections import Counter
from contextlib import suppress
from typing import Any

import click
from msgspec.structs import asdict

import asyncrunner
from asyncrunner import JobRecord
from asyncrunner.cli import accounts, failures
from asyncrunner.cli.common import BAD_INPUT, asynchronous, complain, shared_options, verbose_option
from asyncrunner.cli.remote import url_options
from asyncrunner.cli.since import ids_or_since
from asyncrunner.cli.text import plural, print_json, tally
from asyncrunner.handover.place import RESTARTING_S, Place
from asyncrunner.model.folder_files import find_config

IN_FULL = 5  # the most jobs that are explained in full. More get a table


@click.command()
@click.argument("backend")
@ids_or_since
@shared_options(uses=("config", "as_json"))
@verbose_option
@asynchronous
async def diagnose(backend: str, ids: tuple[str, ...], since: float | None, config: str | None, as_json: bool) -> int:
    """Say why jobs submitted without asyncrunner failed.

    For example: asyncrunner diagnose slurm 12345

    BACKEND is slurm, htcondor, kubernetes, or a backend's name in the config. With --since instead of ids, it covers
    all your jobs except those that asyncrunner submitted. It changes nothing.
    """
    if since is not None:
        jobs = await asyncrunner.diagnose_since(backend, since, find_config(config))
        for job in jobs if as_json else ():
            print_json(_flat(job) | {"job_name": job.job.labels.get("name")})
        if not as_json:
            failures.show(jobs)
        return 0
    known = [each.strip() for each in ids]
    while True:
        try:
            jobs = await asyncrunner.diagnose(backend, known, find_config(config))
            break
        except asyncrunner.UnknownJob as error:
            complain(error)
            known = [each for each in known if each != error.name]
    if as_json:
        for job in jobs:
            print_json(_flat(job))
    elif jobs:
        await _show(jobs)
    return 0 if len(known) == len(ids) else BAD_INPUT


@click.command()
@click.argument("backend")
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@shared_options(uses=("config", "state", "as_json"))
@url_options
@verbose_option
@asynchronous
async def adopt(backend: str, ids: tuple[str, ...], config: str | None, place: Place, as_json: bool) -> int:
    """Watch jobs submitted without asyncrunner until they end.

    Each is recorded as BACKEND-ID and diagnosed, but never resubmitted. BACKEND is slurm, htcondor, kubernetes, or a
    backend's name in the config. If `serve` or `run` is using the state folder, that process watches the jobs, with its
    own config.
    """
    from asyncrunner.cli.watching import watch
    from asyncrunner.handover.foreground import being_the_runner

    async def hand_over(_: object) -> list[JobRecord]:
        async with place.client() as client:
            return await client.adopt(backend, ids)

    if place.url or await _is_taken(place.state):
        return await watch(place.view(RESTARTING_S), hand_over, place, as_json)
    runner = being_the_runner(find_config(config), place.state, as_json)
    return await watch(runner, lambda runner: runner.adopt(backend, ids), place, as_json)


async def _is_taken(state: str) -> bool:
    with suppress(asyncrunner.StateError):
        async with asyncrunner.StateFolder(state) as folder:
            return await folder.has_runner()
    return False


def _flat(job: JobRecord) -> dict[str, Any]:
    return {"name": job.name, "state": job.state, "reason": job.reason} | asdict(job.attempts[0])


async def _show(jobs: list[JobRecord]) -> None:
    if len(jobs) <= IN_FULL:
        click.echo("\n\n".join(map(accounts.story, jobs)))
        return
    if others := [job for job in jobs if job.state != "succeeded"]:
        listing = accounts.Listing(None)
        await listing.add(others)
        listing.show()
        click.echo()
    click.echo(f"{plural(len(jobs), 'job')}: {tally(Counter(job.state for job in jobs))}. Give one id for details.")
