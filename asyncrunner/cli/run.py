"""`asyncrunner run`."""

from typing import TYPE_CHECKING, Any

import click

from asyncrunner.cli.common import asynchronous, find_config, shared_options, verbose_option
from asyncrunner.cli.job_options import JobsCommand, command_given, job_options, say_what_is_skipped, states_of
from asyncrunner.cli.remote import Place

if TYPE_CHECKING:
    from asyncrunner import Runner


@click.command(cls=JobsCommand)
@job_options
@shared_options(uses=("config", "state", "as_json"))
@verbose_option
@asynchronous
async def run(
    files: tuple[str, ...],
    command: list[str],
    again: bool,
    config: str | None,
    state: str,
    as_json: bool,
    **fields: Any,
) -> int:
    """Run jobs until each has ended or paused.

    JOBS_FILE is .jsonl, .yaml, or text with one command a line; the options then fill in what its jobs leave out.
    Ctrl-C leaves the jobs running, and the same line resumes.
    """
    from asyncrunner.cli.watching import Chosen, being_the_runner, watch

    job, place = command_given(files, command, fields), Place(state)

    async def submit(runner: "Runner") -> Chosen:
        if job:
            states = states_of([await runner.submit(job, again=again)])
        else:
            states = await runner.submit_file(files[0], again=again, **fields)
        say_what_is_skipped(states, place, as_json)
        return states

    return await watch(being_the_runner(find_config(config), state, as_json), submit, place, as_json, again)
