"""A dry run: one job through the real coordinator and lifecycle, with a script in place of the scheduler."""

import asyncio
import os
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from asyncrunner.config.config import Config, routing_of
from asyncrunner.config.destinations import Dynamic, Static
from asyncrunner.config.jobs import check_jobs
from asyncrunner.config.routing import Routing
from asyncrunner.diagnosis import weighing
from asyncrunner.engine import layout
from asyncrunner.engine.live_jobs import LiveJobs, NoJournal
from asyncrunner.engine.stages.resolve import ResubmitCoordinator
from asyncrunner.engine.worker import stop_all
from asyncrunner.model.clock import Clock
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
    """Return the record that `job` would get if its attempts failed as listed in `failures`, and the next succeeded.

    Each failure is a cause such as "memory", an exit code, or both, as in "memory:50660". Nothing runs, but resolvers
    are called. The job's tool is treated as having no history.
    """
    routing = routing_of(config)
    failures = [failures] if isinstance(failures, str) else failures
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
    status = codes[0] % 256 or 1 if codes else {"memory": 137, "error": 1, "transient": 1}.get(cause or "")
    return Outcome(cause=cause, exit_code=status, reported_codes=codes, granted=granted)


class _SteadyCoordinator(ResubmitCoordinator):
    """Always picks a tag's first destination, so that a dry run gives the same result each time."""

    @staticmethod
    def _pick(equals: list[Static | Dynamic]) -> Static | Dynamic:
        return equals[0]


async def rehearse(routing: Routing, name: str, spec: Job, failures: Sequence[Outcome]) -> JobState:
    """Runs until the job has ended or paused, or a resolver is not ready. Delays are skipped."""
    live = LiveJobs(NoJournal(), Clock())
    coordinator = _SteadyCoordinator(live, routing, lambda backend: True, lambda destination, askers: None)
    task = asyncio.create_task(coordinator.run())
    await asyncio.sleep(0)  # lets the task start, so that cancelling it also ends its calls to resolvers
    job, script = lifecycle.admitted(name, replace(spec, rescues=None), "", live.clock.now()), iter(failures)
    try:
        while job.step is not Step.REST and not (job.step is Step.RESOLVE and job.plan.deferrals):
            if job.step is Step.RESOLVE:
                job.plan = replace(job.plan, not_before=0)
                live.take_news()
                coordinator.take([job])
                await live.has_news.wait()
                continue
            size, outcome = learning.size(job, None), next(script, Outcome(exit_code=0))
            live.apply(job, lifecycle.batched, size, layout.new_batch(job, size.request, "", 0), None)
            live.apply(job, lifecycle.accepted)
            live.apply(job, lifecycle.ended, outcome)
            live.apply(job, lifecycle.diagnosed, weighing.diagnose(outcome, {}, job.attempt.placement.destination))
    finally:
        await stop_all({task})
    return job
