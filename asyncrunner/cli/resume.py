"""`asyncrunner resume`."""

import click

import asyncrunner
from asyncrunner.cli.common import asynchronous, shared_options, verbose_option
from asyncrunner.cli.running import notify_option
from asyncrunner.cli.text import plural, print_json, tally
from asyncrunner.handover.place import Place, each_job
from asyncrunner.handover.remaining import count_live
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.printable import printable
from asyncrunner.model.state import LIVE_STATES, STATES, State


@click.command()
@click.option("--detach", is_flag=True, help="Start the background runner and return, without following the jobs.")
@notify_option
@shared_options(
    uses=("config", "state", "as_json"),
    config_help="Move the jobs to this config. Default: the config that they were run with.",
)
@verbose_option
@asynchronous
async def resume(detach: bool, notify: str | None, config: str | None, state: str, as_json: bool) -> int:
    """Continue all unfinished jobs, as after a logout or a reboot.

    It starts a background runner with the jobs' original config and environment, and follows the jobs until each has
    ended or paused. If a runner is alive or no job is left, it exits 0 at once, so it is safe to call from cron.
    """
    from asyncrunner.cli.notices import Notices
    from asyncrunner.cli.resuming import carry_on, move_to
    from asyncrunner.cli.seeing_through import how_to_follow
    from asyncrunner.cli.watching import watch
    from asyncrunner.handover.state_files import StateFiles

    files, place = StateFiles(state), Place(state)
    if not files.is_used():
        return _say(f"Nothing to resume: no jobs have been run with the state in {files.path}.", {}, as_json)
    notices = Notices(files)
    async with asyncrunner.StateFolder(state) as jobs:
        had_runner, live, before = await jobs.has_runner(), await count_live(jobs), await jobs.counts()
        names = list(await _live_states(jobs)) if notify or not (detach or had_runner) else []
        if live:
            if config:
                await move_to(config, files, jobs)
            await carry_on(files, jobs)
            if notify:
                notices.add(notify, names, as_json, is_for_all=True)
        counts = await jobs.counts()

    async def as_they_are_now(jobs: JobSource) -> dict[str, State]:
        states = await _live_states(jobs)
        return {name: states.get(name) or (await jobs.get(name)).state for name in names}

    if not live:
        status = _say("Nothing to resume: every job has ended or paused.", counts, as_json)
    elif had_runner:
        status = _say(f"A runner is alive. To follow its jobs: {place.command_line('wait')}", counts, as_json)
    elif detach:
        status = _say(how_to_follow(live, place), counts, as_json)
    else:
        click.echo(f"Resumed {plural(live, 'job')} in the background. Ctrl-C only stops following.", err=as_json)
        status = await watch(place.view(), as_they_are_now, place, as_json)
    if stopped := tally({state: before[state] for state in ("paused", "failed") if before[state]}):
        click.echo(f"Left as they were: {stopped}. To see them: {place.command_line('status')}", err=as_json)
    await notices.send_what_is_left()
    return status


async def _live_states(jobs: JobSource) -> dict[str, State]:
    return {job.name: job.state async for job in each_job(jobs, state=LIVE_STATES)}


def _say(text: str, counts: dict[State, int], as_json: bool) -> int:
    if as_json:
        print_json({"counts": dict.fromkeys(STATES, 0) | counts, "jobs": []})
    click.echo(printable(text, keep="\n"), err=as_json)
    return 0
