"""Jobs on the command line, as `run` and `submit` take them."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import click

from asyncrunner import JobRecord
from asyncrunner.cli.common import PATH, combined, resource_options
from asyncrunner.cli.text import plural
from asyncrunner.handover.place import Place
from asyncrunner.model.errors import under
from asyncrunner.model.printable import printable
from asyncrunner.model.state import State
from asyncrunner.sbatch import values

# sbatch's options, each with the field that it sets and its parser.
AS_SBATCH_READS = {"mem": ("memory", values.size), "time": ("walltime", values.walltime)}


class JobsCommand(click.Command):
    """Keeps what follows `--` apart, which click would mix with the jobs file."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        split = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:split])
        ctx.params["command"] = args[split + 1 :]
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "(SCRIPT [ARGS...] | JOBS_FILE | -- COMMAND...)"]


job_options = combined(
    click.argument("files", nargs=-1, type=PATH),
    click.option(
        "--each",
        metavar="SHEET",
        type=PATH,
        help="Make a job for each row of this CSV or TSV file, filling each {column} in the command.",
    ),
    click.option("--name", metavar="NAME", help="The job's name. Default: a hash of its command."),
    click.option(
        "--tool",
        metavar="TOOL",
        help="A name for jobs that behave alike, such as bwa. Memory needs are learned per tool.",
    ),
    click.option(
        "--on",
        "backend",
        metavar="BACKEND",
        help="Where to run: slurm, htcondor, kubernetes, local, or a backend's name in the config.",
    ),
    click.option("--destination", metavar="NAME", help="The destination or tag in the config to run on."),
    resource_options,
    click.option("--mem", metavar="SIZE", help="Like --memory, in sbatch's format: 4000 means 4000 MiB."),
    click.option("--time", metavar="TIME", help="Like --walltime, in sbatch's format: 90 means 90 minutes."),
    click.option("--partition", metavar="NAME", help="The Slurm partition."),
    click.option("--account", metavar="NAME", help="The Slurm account."),
    click.option(
        "--param",
        metavar="KEY=VALUE",
        multiple=True,
        help="Any other scheduler option, as in qos=long. May be repeated.",
    ),
    click.option("--cwd", metavar="DIR", help="The job's working directory, on the backend's file system."),
    click.option(
        "--env", metavar="NAME=VALUE", multiple=True, help="Set an environment variable for the job. May be repeated."
    ),
    click.option(
        "--after",
        metavar="NAME",
        multiple=True,
        help="Start only after this job, array or tool:NAME has succeeded. May be repeated.",
    ),
    click.option(
        "--outputs",
        metavar="FILE",
        multiple=True,
        help="An output file or folder, to be renamed to FILE.attemptN before a retry. May be repeated.",
    ),
    click.option("--scouts", metavar="N", help="Run N jobs first, and hold the rest until N have succeeded."),
    click.option(
        "--brake", metavar="SHARE[/N]", help="Pause the rest when too many jobs fail. 50%/20 means half of the last 20."
    ),
    click.option("--bundle", is_flag=True, default=None, help="Pack many short jobs into each scheduler job."),
    click.option(
        "--stall",
        metavar="TIME",
        help="Stop an attempt that writes nothing and uses almost no CPU for this long, as in 30m.",
    ),
    click.option(
        "--checkpoint",
        metavar="SIGNAL@TIME",
        help="Signal the job this long before its time limit, as in USR1@2m, and resubmit it to continue.",
    ),
    click.option("--pipefail", is_flag=True, default=None, help="Fail the job if any command of its pipeline fails."),
    click.option("--again", is_flag=True, help="Also rerun the jobs that have ended or paused."),
)


def command_of(words: list[str]) -> str | list[str]:
    is_shell_line = len(words) == 1 and re.search(r"[\s;|&<>$]", words[0]) and not os.path.isfile(words[0])
    return words[0] if is_shell_line else words


def fields_of(options: dict[str, Any]) -> dict[str, Any]:
    """The options that were given, as a Job's fields. `mem` and `time` are left for `as_sbatch_reads`."""
    fields: dict[str, Any] = {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in options.items()
        if value not in (None, ())
    }
    for option, (key, _) in AS_SBATCH_READS.items():
        if option in fields and key in fields:
            raise click.UsageError(f"give --{option} or --{key}, not both")
    if "env" in fields:
        fields["env"] = _pairs(fields["env"], "--env takes NAME=VALUE")
    given = _pairs(fields.pop("param", []), "--param takes KEY=VALUE, as in qos=long or exclusive=true")
    params = {key: _typed(value) for key, value in given.items()}
    for key in ("partition", "account"):
        if key in fields:
            if key in params or not fields[key].strip():
                raise click.UsageError(f"give the {key} once, and with a name, as in --{key} main")
            params[key] = fields.pop(key)
    if "brake" in fields and fields["brake"] != "false":
        fields["brake"] = dict(zip(("share", "of"), fields["brake"].split("/", 1), strict=False))
    return fields | ({"params": params} if params else {})


def as_sbatch_reads(fields: dict[str, Any]) -> dict[str, Any]:
    """With `mem` and `time` turned into a Job's fields."""
    fields = fields.copy()
    for option, (key, read) in AS_SBATCH_READS.items():
        if option in fields:
            with under(f"--{option}"):
                fields[key] = read(fields.pop(option))
            if fields[key] is None:  # 0 means all the node's memory or no time limit, which only Slurm offers
                fields["params"] = (fields.get("params") or {}) | {option: "0"}
    return fields


def _pairs(settings: list[str], usage: str) -> dict[str, str]:
    for setting in settings:
        if "=" not in setting:
            raise click.UsageError(f"{usage}, not {setting!r}")
    return dict(setting.split("=", 1) for setting in settings)


def _typed(value: str) -> Any:
    """The value of a --param: JSON if it is true, false, a whole number, a list or an object, and otherwise text."""
    if re.fullmatch(r"true|false|0|[1-9][0-9]{0,17}|[\[{].*", value, re.S):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def warn(text: str) -> None:
    click.echo(f"{click.style('warning:', fg='yellow', bold=True)} {printable(text)}", err=True)


def states_of(jobs: Iterable[JobRecord]) -> dict[str, State]:
    return {job.name: job.state for job in jobs}


def say_what_is_skipped(states: dict[str, State], place: Place, to_stderr: bool) -> None:
    counts, retry = Counter(states.values()), place.command_line("retry", "--all")
    words: dict[State, tuple[str, str]] = {
        "succeeded": ("had succeeded", "--again reruns every job that has ended."),
        "failed": ("had failed", f"To retry: {retry}"),
        "paused": ("had been paused", f"To go on: {retry}"),
        "cancelled": ("had been cancelled", "To rerun them, give `retry` their names."),
    }
    for state, (past, cure) in words.items():
        if counts[state]:
            is_worth_saying = state != "succeeded" or counts[state] == len(states)
            click.echo(
                f"Skipped {plural(counts[state], 'job')} that {past}.{f' {cure}' * is_worth_saying}", err=to_stderr
            )
