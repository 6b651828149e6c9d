"""Comparing a jobs file with its earlier run.

A job without a name is identified by its command, cwd and env. So an edited line is a new job, and every line is a new
job if an earlier --cwd is left out.
"""

import shlex
from contextlib import suppress

import asyncrunner
from asyncrunner import Job, JobRecord, StateError, UnknownJob
from asyncrunner.cli.asking import confirm
from asyncrunner.cli.job_options import warn
from asyncrunner.cli.text import plural
from asyncrunner.cli.work import Work
from asyncrunner.handover.place import Place
from asyncrunner.handover.state_files import StateFiles
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.names import GENERATED_NAME, as_line, identity
from asyncrunner.model.records import LARGEST_PAGE
from asyncrunner.model.state import LIVE_STATES

_NAMED = 10


async def check_is_meant(work: Work, place: Place, is_agreed: bool) -> None:
    """Asks, or raises InputError, if a forgotten --cwd or --env would make all the file's jobs new ones."""
    if not (work.can_be_compared and StateFiles(place.state).is_used()):
        return
    with suppress(StateError):  # the runner will report the problem, or migrate the state
        async with asyncrunner.StateFolder(place.state) as stored:
            pages = [await stored.page(limit=LARGEST_PAGE, oldest_first=order) for order in (True, False)]
            ends = pages[0].jobs + pages[1].jobs[::-1]
            if earlier := list({job.name: job for job in ends if GENERATED_NAME.fullmatch(job.name)}.values()):
                jobs = {identity(job): job for job in work.jobs() if job.name is None}
                if pair := await _new_and_old(jobs, earlier, stored):
                    _ask(work, *pair, is_agreed)
                await _warn_of_lines_that_are_gone(work, jobs, earlier, stored, place)


def _identity_of(job: JobRecord) -> str:
    return job.name.partition("-")[0]


async def _new_and_old(jobs: dict[str, Job], earlier: list[JobRecord], stored: JobSource) -> tuple[Job, Job] | None:
    """One of the jobs that would be new, and an earlier job with its command."""
    by_command, known = {as_line(each.job.command): each.job for each in earlier}, set(map(_identity_of, earlier))
    for key, job in jobs.items():
        if key not in known and (old := by_command.get(as_line(job.command))):
            try:
                await stored.get(f"{key}-1")
            except UnknownJob:
                return job, old
    return None


def _ask(work: Work, new: Job, old: Job, is_agreed: bool) -> None:
    """A changed --cwd or --env is deliberate, as in a loop, and gets a warning. A missing one needs confirming."""
    left_out = [f"--cwd {shlex.quote(old.cwd)}"] if old.cwd and not new.cwd else []
    left_out += [f"--env {name}=..." for name in old.env if name not in new.env]
    if left_out and not is_agreed:
        options = " ".join(left_out)
        problem = f"{work.path} was run before with {options}, and without that its lines are other jobs"
        confirm(problem, "Run them all anew?", f"add {options} to go on with the earlier ones, or --yes for new ones")
    elif not left_out:
        warn(f"{work.path} was run before with another --cwd or --env, so these are new jobs")


async def _warn_of_lines_that_are_gone(
    work: Work, jobs: dict[str, Job], earlier: list[JobRecord], stored: JobSource, place: Place
) -> None:
    """`retry --all` and `resume` would still run their jobs. Jobs with the same submission time came from one file."""
    moments = {each.submitted_at for each in earlier if _identity_of(each) in jobs}
    gone = [each for each in earlier if each.submitted_at in moments and _identity_of(each) not in jobs]
    for verb, what, states in (
        ("forget", "failed job", ("failed",)),
        ("cancel", "unfinished job", (*LIVE_STATES, "paused")),
    ):
        if names := [each.name for each in gone if each.state in states]:
            first = await stored.display_names(names[:_NAMED])
            listed = ", ".join(first.values()) + ", ..." * (len(names) > _NAMED)
            line = place.command_line(verb, *names[:_NAMED])
            warn(f"{work.path} no longer has the line of {plural(len(names), what)} ({listed}); to drop: {line}")
