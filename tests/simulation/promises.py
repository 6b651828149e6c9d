"""What must hold after any run."""

from collections import Counter
from itertools import pairwise

from tests.simulation.scheduler import FATES
from tests.simulation.world import IN_TIME_S

CAUSE_OF = {fate.state: cause for cause, fate in FATES.items()} | {"CANCELLED": "cancelled"}


def check(world):
    for promise in PROMISES:
        promise(world)


def _runs(world):
    """Each task that started, with its attempt."""
    attempts = {each.external_id: (job, each) for job in world.records for each in job.attempts}
    for task in world.slurm.tasks:
        if task.start:
            assert task.label in attempts, f"task {task.label} ran, and is no stored attempt"
            yield task, *attempts[task.label]


def no_job_is_lost(world):
    assert +Counter(world.counts) == Counter(record.state for record in world.records)
    stored = {record.name: record for record in world.records}
    for job in world.jobs:
        assert stored[job.name].job == job, "it is not as it was submitted"
        if not job.after or stored["j0"].state == "succeeded":
            assert stored[job.name].state in ("succeeded", "failed", "cancelled")
        elif job.name in world.attempts_at_cancel:
            assert stored[job.name].state == "cancelled"
        else:  # a cancellation that a crash left unanswered may or may not have been stored
            assert stored[job.name].state in (("paused", "cancelled") if job.name in world.cancelled else ("paused",))


def chains_and_arrays_hold(world):
    later = [task for task, job, _ in _runs(world) if job.job.after]
    first_ended = [task.end for task, job, _ in _runs(world) if (job.name, job.state) == ("j0", "succeeded")]
    for task in later:
        assert first_ended and max(first_ended) <= task.start
        assert sum(other.start <= task.start < other.end for other in later) <= 2


def no_attempt_starts_twice(world):
    assert max(world.slurm.runs.values(), default=0) <= 1, "an attempt was started twice"
    for task, job, attempt in _runs(world):
        assert (task.name, task.attempt) == (job.name, attempt.number)
    for job in world.records:
        for earlier, later in pairwise(task for task in world.slurm.of(job.name) if task.start):
            assert earlier.end <= later.start, "two attempts of one job overlapped"


def nothing_is_left_or_over_the_limit(world):
    assert not [task.label for task in world.slurm.tasks if task.end is None], "a duplicate or a job is left"
    ran = [task for task in world.slurm.tasks if task.start]
    for task in ran:
        assert sum(other.start <= task.start < other.end for other in ran) <= world.max_active


def silence_is_no_verdict(world):
    """Only an attempt that Slurm has forgotten may get another cause than its true one, and never a success."""
    for task, job, attempt in _runs(world):
        true_cause = CAUSE_OF[task.state]
        may_be_forgotten = (task.name, task.attempt) in world.slurm.forgotten or not world.slurm.has_accounting
        # A cancellation does not wait for accounting to say how a job that is gone had ended.
        is_as_wished = attempt.cause == "cancelled" and job.name in world.cancelled
        assert attempt.cause == true_cause or is_as_wished or (may_be_forgotten and attempt.cause), (attempt, task)
        assert attempt.cause != "lost" or attempt is job.attempts[-1], "a lost job was rerun"
    ran = {task.label for task in world.slurm.tasks if task.start}
    for job in world.records:
        assert job.name in world.cancelled or {each.external_id for each in job.attempts} <= ran, "spent in an outage"
        assert (job.state == "succeeded") == any(each.cause is None for each in job.attempts)


def a_cancelled_job_gets_no_further_attempt(world):
    for job in world.records:
        assert len(job.attempts) <= world.attempts_at_cancel.get(job.name, len(job.attempts))


def a_rules_target_is_stored_whole(world):
    for task, job, attempt in _runs(world):
        assert task.memory_mb == attempt.memory_mb
        assert task.options.get("partition") == {"first": "small", "routed": None}[attempt.destination], (
            "a param leaked"
        )
        if attempt.number > 1:
            before = job.attempts[attempt.number - 2]
            assert attempt.memory_mb == before.memory_mb * (2 if before.cause == "memory" else 1)


def one_jobs_trouble_stays_its_own(world):
    assert world.waited_s < IN_TIME_S, "the other jobs were held up"
    for job in world.records:
        if job.state == "failed" and job.attempts[-1].decision.action == "retry":
            assert (job.tool, "a fault in a site's code" in job.reason) == ("unroutable", True)
        # A task of an array that leaves no trace at all looks like one that was cancelled while it waited.
        was_forgotten = (job.name, len(job.attempts)) in world.slurm.forgotten
        assert job.state != "cancelled" or job.name in world.cancelled or was_forgotten
    assert not world.errors


def every_decision_is_explained(world):
    assert [event[0] for event in world.events] == list(range(1, len(world.events) + 1))
    for job in world.records:
        events = [event for event in world.events if event[1] == job.name]
        assert events[-1][2] == job.state
        failures = [each for each in job.attempts if each.cause]
        assert [event[3:] for event in events if event[4]] == [(each.number, each.cause) for each in failures]
        for attempt in failures:
            assert attempt.evidence
            assert attempt.decision or (job.state == "cancelled" and attempt is job.attempts[-1])


PROMISES = (
    no_attempt_starts_twice,
    no_job_is_lost,
    chains_and_arrays_hold,
    nothing_is_left_or_over_the_limit,
    silence_is_no_verdict,
    a_cancelled_job_gets_no_further_attempt,
    a_rules_target_is_stored_whole,
    one_jobs_trouble_stays_its_own,
    every_decision_is_explained,
)
