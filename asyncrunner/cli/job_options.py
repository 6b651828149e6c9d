"""Jobs on the command line, as `run` and `submit` take them."""

import os
import re
from collections.abc import Iterable
from typing import Any

import click

from asyncrunner import Job, JobRecord
from asyncrunner.cli.common import LISTED, PATH, combined, resource_options
from asyncrunner.cli.remote import Place
from asyncrunner.cli.text import plural, printable
from asyncrunner.model.state import LIVE_STATES, State


class JobsCommand(click.Command):
    """Keeps what follows `--` apart, which click would mix with the jobs file."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:split])
        ctx.params["command"] = args[split + 1 :]
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "(JOBS_FILE | -- COMMAND...)"]


job_options = combined(
    click.argument("files", nargs=-1, type=PATH),
    click.option("--name", metavar="NAME", help="The job's name. Default: a hash of its command."),
    click.option("--tool", metavar="TOOL", help="Groups it with jobs that behave alike."),
    click.option("--destination", metavar="NAME", help="A destination or tag of the config."),
    resource_options,
    click.option("--cwd", metavar="DIR", help="Where it runs, on the backend's file system."),
    click.option("--env", metavar="NAME=VALUE", multiple=True, help="May be repeated."),
    click.option("--pipefail", is_flag=True, default=None, help="Fail if any member of a pipeline fails."),
    click.option("--again", is_flag=True, help="Also rerun the jobs that have ended or paused."),
)


def command_given(files: tuple[str, ...], command: list[str], fields: dict[str, Any]) -> Job | None:
    """None for a jobs file, whose defaults are then in `fields`."""
    if len(files) + bool(command) != 1:
        example = f"asyncrunner {click.get_current_context().info_name} -- echo hello"
        raise click.UsageError(f"give one jobs file, or a command after `--`, as in: {example}")
    for setting in fields["env"]:
        if "=" not in setting:
            raise click.UsageError(f"--env takes NAME=VALUE, not {setting!r}")
    fields["env"] = dict(setting.split("=", 1) for setting in fields["env"])
    if command:
        is_shell_line = len(command) == 1 and re.search(r"[\s;|&<>$]", command[0]) and not os.path.isfile(command[0])
        return Job(command=command[0] if is_shell_line else command, **fields)
    if fields["name"]:
        raise click.UsageError("--name is for one command; name the jobs of a file in the file")
    return None


def states_of(jobs: Iterable[JobRecord]) -> dict[str, State]:
    return {job.name: job.state for job in jobs}


def say_what_is_skipped(states: dict[str, State], place: Place, to_stderr: bool) -> None:
    skipped = [name for name, state in states.items() if state not in LIVE_STATES]
    if skipped:
        names = ", ".join(printable(f"{name} ({states[name]})") for name in skipped[:LISTED])
        more = f" and {len(skipped) - LISTED:,} more" if len(skipped) > LISTED else ""
        click.echo(
            f"Skipped {plural(len(skipped), 'job')} as finished: {names}{more}. To rerun, add --again.", err=to_stderr
        )
        if len({states[name] == "succeeded" for name in skipped}) == 2:
            click.echo(
                f"For the failed ones alone: {place.command_line('retry', '--all')}, then this line.", err=to_stderr
            )
