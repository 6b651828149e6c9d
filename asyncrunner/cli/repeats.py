"""Noticing a file that is run again without its earlier --cwd or --env, which would make all its jobs anew."""

import shlex
from contextlib import suppress

import asyncrunner
from asyncrunner import Job, JobRecord, StateError, UnknownJob
from asyncrunner.cli.asking import confirm
from asyncrunner.cli.job_options import warn
from asyncrunner.cli.state_files import StateFiles
from asyncrunner.cli.work import Work
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.names import GENERATED_NAME, as_line, identity
from asyncrunner.model.records import LARGEST_PAGE


async def check_is_meant(work: Work, state: str, is_agreed: bool) -> None:
    """A job without a name is known by its command, cwd and env. Raises InputError unless the user wants new ones."""
    if work.can_be_compared and StateFiles(state).is_used():
        with suppress(StateError):  # the runner will say it better, or migrate it
            async with asyncrunner.StateFolder(state) as stored:
                pair = await _new_and_old(work, stored)
            if pair:
                _ask(work, *pair, is_agreed)


async def _new_and_old(work: Work, stored: JobSource) -> tuple[Job, Job] | None:
    """One of the work's jobs that would be new, and an earlier job with its command. It looks at the first and last."""
    pages = [await stored.page(limit=LARGEST_PAGE, oldest_first=order) for order in (True, False)]
    records: list[JobRecord] = [
        job for job in pages[0].jobs + pages[1].jobs[::-1] if GENERATED_NAME.fullmatch(job.name)
    ]
    earlier, known = {as_line(each.job.command): each.job for each in records}, {each.name for each in records}
    for job in work.jobs() if records else ():
        if (
            job.name is None
            and (old := earlier.get(as_line(job.command)))
            and (name := f"{identity(job)}-1") not in known
        ):
            try:
                await stored.get(name)
            except UnknownJob:
                return job, old
    return None


def _ask(work: Work, new: Job, old: Job, is_agreed: bool) -> None:
    """Another folder or value is given on purpose, as by a loop. One that is left out is probably forgotten."""
    left_out = [f"--cwd {shlex.quote(old.cwd)}"] if old.cwd and not new.cwd else []
    left_out += [f"--env {name}=..." for name in old.env if name not in new.env]
    if left_out and not is_agreed:
        options = " ".join(left_out)
        problem = f"{work.path} was run before with {options}, and without that its lines are other jobs"
        confirm(problem, "Run them all anew?", f"add {options} to go on with the earlier ones, or --yes for new ones")
    elif not left_out:
        warn(f"{work.path} was run before with another --cwd or --env, so these are new jobs")
