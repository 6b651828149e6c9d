"""`asyncrunner rescue`."""

from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import click

import asyncrunner
from asyncrunner import JobRecord
from asyncrunner.cli import failures
from asyncrunner.cli.common import SOME_FAILED, asynchronous, verbose_option
from asyncrunner.cli.running import Running, running_options
from asyncrunner.cli.since import ids_or_since
from asyncrunner.cli.text import plural, print_json
from asyncrunner.model.outcome import CAUSES
from asyncrunner.model.printable import printable
from asyncrunner.rescue.records import grouped, id_of, name_of, tool_of

if TYPE_CHECKING:
    from asyncrunner.rescue.plan import Plan


@click.command()
@click.argument("backend")
@ids_or_since
@click.option(
    "--cause",
    "causes",
    multiple=True,
    type=click.Choice(CAUSES),
    metavar="CAUSE",
    help="Only jobs that failed with this cause, such as memory or walltime. May be repeated.",
)
@click.option(
    "--name",
    "names",
    multiple=True,
    metavar="NAME",
    help="Only jobs with this name at the scheduler, as in 'align*'. May be repeated.",
)
@click.option("--destination", metavar="NAME", help="The destination or tag of the config whose rules apply.")
@click.option("--dry-run", is_flag=True, help="Say what would be done, and change nothing.")
@click.option(
    "--force", is_flag=True, help="Also rerun jobs whose script or variables may have changed since submission."
)
@click.option(
    "--unquoted",
    is_flag=True,
    help="Confirm that no argument on the jobs' sbatch lines contained a space. Slurm does not keep quotes.",
)
@running_options
@verbose_option
@asynchronous
async def rescue(
    backend: str,
    ids: tuple[str, ...],
    since: float | None,
    causes: tuple[str, ...],
    names: tuple[str, ...],
    dry_run: bool,
    running: Running,
    **choices: Any,
) -> int:
    """Rerun failed jobs that were submitted without asyncrunner.

    For example: asyncrunner rescue slurm --since yesterday

    Each job that the rules would retry is rerun with more of what ran out. BACKEND is slurm, htcondor, or a backend's
    name in the config. Repeating the command resumes, and never rescues a job twice.
    """
    from asyncrunner.rescue.plan import Choices, Planner

    if since is None:
        jobs = await asyncrunner.diagnose(backend, ids, running.config)
    else:
        jobs = await asyncrunner.diagnose_since(backend, since, running.config)
    click.echo(failures.summary(jobs), err=running.as_json)
    failed = [job for job in jobs if job.state == "failed"]
    chosen = [job for job in failed if _is_chosen(job, causes, names)]
    if len(chosen) < len(failed):
        click.echo(f"--cause and --name leave {len(chosen):,} of them.", err=running.as_json)
    planner = Planner(running.config, running.place.state, Choices(**choices))
    plan = await planner.plan(chosen, None if since is None else jobs)
    _show(plan, dry_run, running.as_json)
    status = SOME_FAILED if any(each.is_refused for each in plan.skipped) else 0
    if not dry_run and (plan.taken or plan.resumed):
        return await running.see_through(plan.submit) or status
    if running.as_json:
        print_json(_as_json(plan))
    return status


def _is_chosen(job: JobRecord, causes: tuple[str, ...], names: tuple[str, ...]) -> bool:
    is_named = any(name == own or fnmatchcase(own, name) for name in names for own in (name_of(job), tool_of(job)))
    return (is_named or not names) and (not causes or job.attempts[0].cause in causes)


def _show(plan: "Plan", dry_run: bool, to_stderr: bool) -> None:
    def say(line: str) -> None:
        click.echo(printable(line), err=to_stderr)

    def named(jobs: list[JobRecord]) -> str:
        return f"{failures.in_brief(map(id_of, jobs))} ({name_of(jobs[0])})"

    for (_, why), skipped in grouped(plan.skipped, lambda each: (id_of(each.failed).array, each.why)).items():
        say(f"{'Cannot rescue' if skipped[0].is_refused else 'Skipped'} {named([s.failed for s in skipped])}: {why}")
    for taken in grouped(plan.taken, lambda each: (id_of(each.failed).array, *each.rerun.notes)).values():
        say(f"{'Would rescue' if dry_run else 'Rescuing'} {named([each.failed for each in taken])}:")
        for note in taken[0].rerun.notes:
            say(f"  {note}")
        for each in taken if dry_run else ():
            say(f"  {each.rerun.job.name}: {each.forecast}")
    if plan.resumed:
        say(f"{'Would resume' if dry_run else 'Resuming'} {plural(len(plan.resumed), 'job')} of an earlier rescue.")
    elif not plan.taken:
        say("Nothing is rescued.")


def _as_json(plan: "Plan") -> dict[str, Any]:
    return {
        "rescued": [
            {"id": id_of(each.failed).text, "name": each.rerun.job.name, "reason": each.forecast} for each in plan.taken
        ],
        "resumed": [job.name for job in plan.resumed],
        "skipped": [
            {"id": id_of(each.failed).text, "reason": each.why, "refused": each.is_refused} for each in plan.skipped
        ],
    }
