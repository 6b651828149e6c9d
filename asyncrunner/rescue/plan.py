"""Which failed jobs are rescued, and why each of the others is not."""

import os
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

import asyncrunner
from asyncrunner import InputError, Job, JobRecord, Submission, UnknownJob
from asyncrunner.model.state import LIVE_STATES, State
from asyncrunner.rescue import reruns
from asyncrunner.rescue.later import Later
from asyncrunner.rescue.records import grouped, id_of, rescuer_of, tool_of
from asyncrunner.rescue.reruns import Rerun
from asyncrunner.sbatch.jobs import script_settings

if TYPE_CHECKING:
    from asyncrunner import Client, Runner


class Choices(Struct, frozen=True):
    destination: str | None = None
    force: bool = False
    unquoted: bool = False


class Taken(Struct, frozen=True):
    failed: JobRecord
    rerun: Rerun
    forecast: str  # what the rules make of the failure


class Skipped(Struct, frozen=True):
    failed: JobRecord
    why: str
    is_refused: bool = False  # the rules would retry it, and its work is still undone


class Plan(Struct):
    taken: list[Taken] = []
    resumed: list[Job] = []  # those of an earlier rescue that have not ended
    skipped: list[Skipped] = []

    async def submit(self, runner: "Runner | Client") -> dict[str, State]:
        for call in {each.rerun.job.script: each.rerun.call for each in self.taken}.values():
            if call:
                await runner.add_script(call.text, **script_settings(call))
        records = await runner.submit_many([*self.resumed, *(each.rerun.job for each in self.taken)])
        return {job.name: job.state for job in records}


class Planner:
    """Decides what to rescue. It changes nothing, and makes no state folder."""

    def __init__(self, config: str | None, state: str, choices: Choices) -> None:
        self._config = config
        self._state = state
        self._choices = choices
        self._plan = Plan()
        self._ours: list[JobRecord] = []  # the state folder's jobs of the same tools

    async def plan(self, failed: Sequence[JobRecord], recent: Sequence[JobRecord] | None) -> Plan:
        """`recent` are all the user's jobs since the failures, unless these were asked for by their ids."""
        if not (failed := await self._not_rescued_here(failed)):
            return self._plan
        backend = failed[0].attempts[0].backend
        submissions = await asyncrunner.submissions(backend, [id_of(job).text for job in failed], self._config)
        is_insisted_on = self._choices.force and recent is None
        if recent is None:
            since = min(job.attempts[0].queued_at or 0 for job in failed)
            recent = await asyncrunner.diagnose_since(backend, since, self._config)
        beside_the_state = os.path.realpath(os.path.dirname(os.path.abspath(os.path.expanduser(self._state))))
        later, found = Later(recent, self._ours, beside_the_state), self._reruns(failed, submissions)
        needed = []
        for job in failed:
            submission, rerun = submissions[id_of(job).text], found[job.name]
            command = submission.line or str(job.job.command)
            if isinstance(rerun, Rerun) and rerun.file_is_as_new and later.shares_its_file(job, command):
                doubt = f"{rerun.file_is_as_new} may have been rewritten for the next job; --force runs it as it is now"
                found[job.name] = replace(rerun, doubts=[*rerun.doubts, doubt])
            successor = later.successor(job, submission, rerun if isinstance(rerun, Rerun) else None)
            if submission.rescued_by:
                self._plan.skipped.append(Skipped(job, f"it was rescued before, as {submission.rescued_by}"))
            elif successor and not successor.doubt:
                self._plan.skipped.append(Skipped(job, successor.in_words()))
            else:
                if successor and isinstance(rerun, Rerun) and not is_insisted_on:
                    found[job.name] = ". Also, ".join([successor.in_words(), *rerun.doubts])
                needed.append(job)
        for job, judged in zip(needed, await self._judged(needed, found), strict=True):
            self._decide(job, judged, found[job.name])
        return self._plan

    async def _not_rescued_here(self, failed: Sequence[JobRecord]) -> list[JobRecord]:
        known: dict[str, JobRecord] = {}
        with suppress(asyncrunner.StateError):  # there is none yet, or else the runner will say what is wrong
            async with asyncrunner.StateFolder(self._state) as folder:
                for job in failed:
                    with suppress(UnknownJob):
                        known[job.name] = await folder.get(rescuer_of(job))
                for tool in {tool_of(job) for job in failed}:
                    self._ours += await folder.jobs(tool=tool)
        for job in (job for job in failed if job.name in known):
            ours = known[job.name]
            if (ours.job.rescues, ours.job.backend) != (id_of(job).text, job.backend):
                why = f"another job is already named {ours.name}; use another state folder"
                self._plan.skipped.append(Skipped(job, why, is_refused=True))
            elif ours.state in LIVE_STATES:
                self._plan.resumed.append(ours.job)
            elif ours.state == "succeeded":
                self._plan.skipped.append(Skipped(job, "it was rescued before, and has succeeded"))
            else:
                why = f"it was rescued before, as {ours.name}, whose state is {ours.state}"
                self._plan.skipped.append(
                    Skipped(job, f"{why} ({ours.reason})" if ours.reason else why, is_refused=True)
                )
        return [job for job in failed if job.name not in known]

    def _reruns(self, failed: Sequence[JobRecord], submissions: dict[str, Submission]) -> dict[str, Rerun | str]:
        """For each failed job, by name: its rerun, or why there can be none."""
        found: dict[str, Rerun | str] = {}
        destination, unquoted = self._choices.destination, self._choices.unquoted
        for tasks in grouped(failed, lambda job: id_of(job).text.partition("_")[0]).values():
            submission, made = submissions[id_of(tasks[0]).text], list[Rerun | str]()
            try:
                if submission.problem:
                    raise InputError(submission.problem)
                if submission.job:
                    made.append(reruns.of_held_job(tasks[0], submission, destination))
                else:
                    made += reruns.of_script(tasks, submission, destination, unquoted)
            except InputError as error:
                made += [str(error)] * len(tasks)
            found |= {job.name: each for job, each in zip(tasks, made, strict=True)}
        return found

    async def _judged(self, failed: Sequence[JobRecord], found: dict[str, Rerun | str]) -> list[JobRecord]:
        """Applies the rules to each failure.

        A job that cannot be rerun gets a stand-in, to see if it would be retried.
        """
        while True:
            jobs = [each.job if isinstance(each := found[job.name], Rerun) else self._stand_in(job) for job in failed]
            try:
                return await asyncrunner.dry_run_rescue(jobs, self._config)
            except InputError as error:
                position, *keys = error.keys or [""]
                problem = InputError(error.problem, *keys)
                if not isinstance(position, int):
                    raise
                if not isinstance(unfit := found[failed[position].name], Rerun):
                    raise problem from None  # even the stand-in is refused, so the config is at fault
                for name, each in found.items():  # the tasks of an array share their call
                    if each is unfit or (isinstance(each, Rerun) and unfit.call and each.call is unfit.call):
                        found[name] = str(problem)

    def _stand_in(self, job: JobRecord) -> Job:
        fields = reruns.identity(job, self._choices.destination) | reruns.sizes(job)
        return Job(command="false", tool=tool_of(job), **fields)

    def _decide(self, job: JobRecord, judged: JobRecord, rerun: Rerun | str) -> None:
        decision, account = judged.attempts[0].decision, (judged.reason or "").removeprefix("attempt 1 ")
        if not decision:
            self._plan.skipped.append(Skipped(job, "it has just been started again"))
        elif decision.action != "retry":
            why = "; ".join((f"it {account}", "no rule retries that", *decision.notes))
            self._plan.skipped.append(Skipped(job, why))
        elif isinstance(rerun, str):
            self._plan.skipped.append(Skipped(job, rerun, is_refused=True))
        elif rerun.doubts and not self._choices.force:
            self._plan.skipped.append(Skipped(job, ". Also, ".join(rerun.doubts), is_refused=True))
        else:
            self._plan.taken.append(Taken(job, rerun, account))
