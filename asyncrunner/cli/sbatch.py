"""`asyncrunner sbatch`."""

import os
import shutil
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

import click
from msgspec.structs import replace

import asyncrunner
from asyncrunner.cli.asking import can_ask
from asyncrunner.cli.common import SOME_FAILED, asynchronous, complain
from asyncrunner.cli.login import offer_login
from asyncrunner.cli.text import plural
from asyncrunner.handover.place import Place
from asyncrunner.model.errors import InputError
from asyncrunner.model.folder_files import DEFAULT_STATE, find_config
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.printable import printable

if TYPE_CHECKING:
    from asyncrunner.sbatch.call import Call
    from asyncrunner.sbatch.options import Options

OURS = ("config", "state", "destination")
ANSWER_S, LOOK_S = 3, 0.05  # how long to wait for Slurm to refuse the job, and how often to check


class _Unparsed(click.Command):
    """click would read the script's arguments too, and does not know sbatch's options."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.params["words"] = args
        return []

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[SBATCH OPTIONS]", "[SCRIPT [ARGUMENT]...]"]


@click.command(cls=_Unparsed)
@asynchronous
async def sbatch(words: list[str]) -> int:
    """Submit a script as sbatch does, with automatic retries.

    Tasks that run out of memory or time are resubmitted with more. It takes sbatch's options, including --wrap, --wait
    and --parsable, and reads standard input if there is no SCRIPT. It prints a job name that you can give to
    --dependency, and starts a background runner if none is alive.

    It adds the options --config FILE, --state DIR and --destination NAME, as in `asyncrunner run`.
    """
    from asyncrunner.handover.background import background_client
    from asyncrunner.sbatch import options, submitting

    given, rest = options.from_words(words, OURS)
    if given.keys() & {"help", "usage", "version"}:
        click.echo(click.get_current_context().get_help())
        return 0
    own = {name: str(given.pop(name)) for name in OURS if name in given}
    call, fields = _read_call(given, rest), {"destination": own.get("destination")}
    config, place = find_config(own.get("config")), Place(own.get("state", DEFAULT_STATE))
    for warning in call.warnings:
        click.echo(printable(f"warning: {warning}"), err=True)
    jobs = submitting.preview(call, fields)
    if config is None and not shutil.which("sbatch"):
        raise InputError("sbatch is not on PATH; run this on a login node, or give a config with `ssh`")
    if "test-only" in call.options:
        try:
            await asyncrunner.dry_run(replace(jobs[0], after=None), [], config)
        except InputError as error:
            raise submitting.as_sbatch_error(error, call) from None
        click.echo(f"{printable(call.path)} would be {plural(len(jobs), 'job')}. Nothing is submitted.", err=True)
        return 0
    if config and can_ask():
        await _offer_login_for(replace(jobs[0], after=None), config)
    async with background_client(config, place.state) as client:
        name, records = await submitting.submit_anew(call, client, fields)
    async with place.view() as folder:
        if refusal := await _refusal(folder, records[0].name):
            complain(refusal)
            return SOME_FAILED
        if "quiet" not in call.options:
            click.echo(name if "parsable" in call.options else f"Submitted batch job {printable(name)}")
        return await _wait(folder, name) if "wait" in call.options else 0


async def _offer_login_for(job: asyncrunner.Job, config: str) -> None:
    with suppress(InputError):  # the submission reports it, with sbatch's option names
        [(_, routes)] = asyncrunner.Config.load(config).preview([job])
        remote = {
            route.backend for route in routes if route.backend and route.address and route.backend_type == "slurm"
        }
        if remote or not all(route.backend for route in routes):  # a resolver may choose any
            await offer_login(remote, config)


def _read_call(given: "Options", rest: list[str]) -> "Call":
    from asyncrunner.sbatch.call import Call, read_script

    if "wrap" in given:
        if rest:
            raise InputError(f"--wrap takes no script, but {rest[0]!r} follows; put the whole command in quotes")
        return Call.read("wrap", os.fsencode(f"#!/bin/sh\n:\n{given['wrap']}\n"), [], given, os.environ)
    if rest:
        path = rest[0] if os.path.lexists(rest[0]) else shutil.which(rest[0], os.R_OK) or rest[0]
        return Call.read(rest[0], read_script(path), rest[1:], given, os.environ)
    return Call.read("sbatch", sys.stdin.buffer.read(), [], given, os.environ)


async def _refusal(source: JobSource, name: str) -> str | None:
    """Why Slurm refused the job, if it did. A misspelt partition should show at once, as it does with sbatch."""
    import asyncio

    for _ in range(round(ANSWER_S / LOOK_S)):
        job = await source.get(name)
        if job.state != "waiting" or job.reason:
            is_refused = job.state == "failed" and all(attempt.cause == "rejected" for attempt in job.attempts)
            return f"{name}: {job.reason}" if is_refused else None
        await asyncio.sleep(LOOK_S)
    for backend in await source.backends():
        if backend.problem:
            click.echo(printable(f"warning: the job is stored, and waits: {backend.problem}"), err=True)
    return None


async def _wait(source: JobSource, name: str) -> int:
    """Returns the highest of the jobs' exit codes, as `sbatch --wait` does."""
    from asyncrunner.cli.progress import Progress

    after = await source.last_event_id()
    states = await source.tasks(name) or {name: (await source.get(name)).state}
    for backend in await Progress(source, states, to_stderr=True).follow(after, await source.last_event_id()):
        complain(f"backend {backend.name}: {backend.problem}")
    failed = [await source.get(each) for each, state in states.items() if state != "succeeded"]
    return max(((job.attempts and job.attempts[-1].exit_code) or SOME_FAILED for job in failed), default=0)
