"""A dry run: one job through the real coordinator and lifecycle, with a script in place of the scheduler."""

import asyncio
import os
import time
from collections.abc import Iterable, Sequence

from asyncrunner.config.config import Config, routing_of
from asyncrunner.config.destinations import Dynamic, Static
from asyncrunner.config.jobs import check_jobs
from asyncrunner.config.routing import Routing
from asyncrunner.diagnosis import weighing
from asyncrunner.engine.live_jobs import Board
from asyncrunner.engine.stages.resolve import Coordinator
from asyncrunner.model.errors import InputError, of_one_job, suggest
from asyncrunner.model.outcome import CAUSES, Cause, Outcome
from asyncrunner.model.records import JobRecord, record_of
from asyncrunner.model.resources import NOTHING, Resources
from asyncrunner.model.spec import Job
from asyncrunner.model.state import JobState, Step
from asyncrunner.policy import learning, lifecycle


async def dry_run(
    job: Job, failures: Iterable[str | int], config: Config | str | os.PathLike[str] | None = None
) -> JobRecord:
    """The attempts that the job would get if it failed so and then succeeded. Resolvers are called, and nothing runs.

    A failure is a cause, an exit code, or both as in `memory:50660`. The job's tool is taken to have no history.
    """
    routing = routing_of(config)
    with of_one_job():
        [(name, spec)] = check_jobs([job], routing)
    return record_of(await rehearse(routing, name, spec, [outcome_of(str(failure)) for failure in failures]))


def outcome_of(failure: str, granted: Resources = NOTHING) -> Outcome:
    words = [word.strip() for word in failure.split(":")]
    codes = tuple(int(word) for word in words if word.isascii() and word.isdecimal() and len(word) < 10)
    named: list[Cause] = [cause for cause in CAUSES if cause in words]
    if len(named) > 1 or len(named) + len(codes) != len(words) or 0 in codes:
        raise InputError(f"{failure!r} is neither a cause nor an exit code of a failure; {suggest(words[0], CAUSES)}")
    cause = named[0] if named else None
    status = codes[0] % 256 or 1 if codes else {"memory": 137, "error": 1}.get(cause or "")
    return Outcome(cause=cause, exit_code=status, reported_codes=codes, granted=granted)


class _NoJournal:
    def save_job(self, job: JobState) -> None:
        pass

    def add_event(self, job: JobState, time: float, attempt: int, cause: Cause | None) -> None:
        pass


class _SteadyCoordinator(Coordinator):
    @staticmethod
    def _pick(equals: list[Static | Dynamic]) -> Static | Dynamic:
        return equals[0]


async def rehearse(routing: Routing, name: str, spec: Job, failures: Sequence[Outcome]) -> JobState:
    """Stops when the job rests, or when a resolver is not ready. Delays are not waited out."""
    tasks: list[asyncio.Task[None]] = []
    moved = asyncio.Event()
    board = Board(_NoJournal(), lambda job: moved.set(), lambda backend: None)
    board.on_end.append(lambda job, has_new_result: moved.set())
    coordinator = _SteadyCoordinator(
        board, routing, lambda w: tasks.append(asyncio.create_task(w.run())), lambda _: True
    )
    tasks.append(asyncio.create_task(coordinator.run()))
    job, script = lifecycle.admitted(name, spec, "", time.time()), iter(failures)
    try:
        while job.step is not Step.REST and not (job.step is Step.RESOLVE and job.plan.deferrals):
            if job.step is Step.RESOLVE:
                job.plan.not_before = 0
                moved.clear()
                coordinator.add(job)
                await moved.wait()
                continue
            board.apply(job, lifecycle.batched, learning.size(job, None), None, 0, None)
            board.apply(job, lifecycle.accepted, "", None)
            board.apply(job, lifecycle.ended, outcome := next(script, Outcome(exit_code=0)))
            board.apply(job, lifecycle.diagnosed, weighing.diagnose(outcome, {}, job.attempt.placement.destination))
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    return job
