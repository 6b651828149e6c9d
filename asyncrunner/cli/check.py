"""`asyncrunner check`."""

from typing import Any

import click
from msgspec.structs import asdict

import asyncrunner
from asyncrunner.cli import accounts
from asyncrunner.cli.common import (
    BAD_INPUT,
    PATH,
    SOME_FAILED,
    asynchronous,
    resource_options,
    shared_options,
    verbose_option,
)
from asyncrunner.cli.text import plural, print_json
from asyncrunner.model.folder_files import find_config
from asyncrunner.model.printable import printable


@click.command()
@click.argument("file", type=PATH, metavar="[CONFIG]", required=False)
@click.option("--connect", is_flag=True, help="Also test each backend, from the login to a test submission.")
@click.option(
    "--failures",
    metavar="LIST",
    help="Simulate the rules on a job with these causes or exit codes, as in memory,memory,42.",
)
@click.option("--tool", metavar="TOOL", help="The simulated job's tool.")
@click.option("--destination", metavar="NAME", help="The simulated job's destination.")
@resource_options
@shared_options(uses=("config", "as_json"))
@verbose_option
@asynchronous
async def check(
    file: str | None, connect: bool, failures: str | None, config: str | None, as_json: bool, **fields: Any
) -> int:
    """Check a config, or Galaxy's job_conf, for mistakes.

    It runs no job. With --failures it shows the attempts that the rules would give a job; --tool, --destination,
    --memory and the like describe that job.

    Exit status: 2 if there are errors, 1 if there are only warnings.
    """
    if failures is None and any(fields.values()):
        raise click.UsageError("a job's options need --failures, as in `--failures memory,memory`")
    if (path := find_config(file or config)) is None and failures is None:
        raise click.UsageError("there is no asyncrunner.yaml here; name the config")
    nothing = asyncrunner.ConfigReport(destinations=1, rules=0, problems=[])
    report = await asyncrunner.check_config(path, connect=connect) if path else nothing
    errors = sum(problem.severity == "error" for problem in report.problems)
    job, words = None, failures.split(",") if failures and failures.strip() else []
    if failures is not None and not errors:
        job = await asyncrunner.dry_run(asyncrunner.Job(name="dry-run", command="true", **fields), words, path)
    if as_json:
        print_json(
            asdict(report) | ({"state": job.state, "reason": job.reason, "attempts": job.attempts} if job else {})
        )
    else:
        for backend, steps in report.steps_passed.items():
            for step in steps:
                click.echo(f"{printable(backend)}: {step}: {click.style('ok', fg='green')}")
        for problem in report.problems:
            severity = click.style(problem.severity, fg="red" if problem.severity == "error" else "yellow", bold=True)
            place = f"{problem.file}:{problem.line}" if problem.line else problem.file
            click.echo(f"{printable(place)}: {severity}: {printable(problem.message)}")
        if report.problems:
            click.echo(f"{plural(errors, 'error')}, {plural(len(report.problems) - errors, 'warning')}.")
        elif path:
            counts = f"{plural(report.destinations, 'destination')}, {_rules(report)}"
            click.echo(f"{printable(path)}: {counts}, no problems{'; every backend answers' if connect else ''}.")
        if job:
            click.echo(f"\n{accounts.rehearsal(job)}")
            if (unused := len(words) - len(job.attempts)) > 0:
                cure = "--memory, --walltime, --tool and --destination describe another job"
                click.echo(f"{plural(unused, 'more failure')} in the list would not be reached; {cure}.")
    return BAD_INPUT if errors else SOME_FAILED if report.problems else 0


def _rules(report: asyncrunner.ConfigReport) -> str:
    own = [plural(report.rules, "rule")] if report.rules else []
    usual = [f"the {report.default_rules} default rules"] if report.default_rules else []
    return " and ".join(own + usual) or "no rules"
