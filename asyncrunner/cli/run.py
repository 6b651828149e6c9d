"""`asyncrunner run`."""

from typing import TYPE_CHECKING, Any

import click

from asyncrunner import JobRecord
from asyncrunner.cli.common import asynchronous, find_config, shared_options
from asyncrunner.cli.job_options import JobsCommand, hand_over, job_options, jobs_given, say_what_is_skipped
from asyncrunner.cli.remote import Place

if TYPE_CHECKING:
    from asyncrunner import Runner


@click.command(cls=JobsCommand)
@job_options
@shared_options(uses=("config", "state", "as_json"))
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
    from asyncrunner.cli.watching import being_the_runner, watch

    jobs, place = jobs_given(files, command, fields), Place(state)

    async def submit(runner: "Runner") -> list[JobRecord]:
        records = await hand_over(jobs, runner, again)
        say_what_is_skipped(records, place, as_json)
        return records

    return await watch(being_the_runner(find_config(config), state, as_json), submit, place, as_json, again)
