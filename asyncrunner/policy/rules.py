"""Choosing the rule for a failed attempt."""

import random
from typing import Any

from msgspec.structs import replace

from asyncrunner.model.outcome import HEAP_IS_CAPPED, Decision
from asyncrunner.model.placement import Growth, ResubmitRule
from asyncrunner.model.resources import KEY_OF, Resources
from asyncrunner.model.state import AttemptState, JobState, Plan
from asyncrunner.policy import sizing
from asyncrunner.policy.conditions import Failure
from asyncrunner.policy.expressions import EvaluationError

DEFAULT_MAX_ATTEMPTS = 20
DEFAULT_RULES = (
    ResubmitRule(condition="memory_limit_reached and failures <= 3", growth={"memory_mb": Growth(multiply=2)}),
    ResubmitRule(condition="walltime_reached and failures <= 2", growth={"walltime_s": Growth(multiply=2)}),
    ResubmitRule(condition="cause in ['node_failure', 'preempted'] and failures <= 3"),
    ResubmitRule(condition="cause == 'transient' and failures <= 2", delay="30 * failures"),
    ResubmitRule(condition="cause == 'stalled' and failures <= 1"),
)


def decide(
    job: JobState, attempt: AttemptState, now: float, first: int = 0, notes: tuple[str, ...] = ()
) -> tuple[Decision, Plan | None]:
    """Apply the first of the attempt's rules, from position `first`, that matches and can do what it says."""
    failure, destination = Failure(job, attempt, now), attempt.placement.destination
    for position, rule in enumerate(destination.rules[first:], first):
        try:
            if not failure.matches(rule.condition):
                continue
        except EvaluationError as error:
            notes += (passed_over(rule, f"it could not be computed: {error}"),)
            continue
        if rule.times and failure.count_charged_to(rule) >= rule.times:
            notes += (passed_over(rule, f"its `times` ({rule.times}) are used up"),)
            continue
        if rule.action != "retry":
            return Decision(action=rule.action, rule=rule.condition, notes=notes), None
        # Another destination may raise the cap, by its `env`.
        if failure.diagnosis.is_heap_capped and "memory_mb" in rule.growth and not rule.target:
            notes += (passed_over(rule, HEAP_IS_CAPPED),)
            continue
        grown = sizing.grow(attempt, rule)
        # Where nothing was requested, another destination may still offer more.
        growing = [field for field in rule.growth if not rule.target or getattr(grown, field)]
        if obstacle := sizing.why_no_growth(attempt, failure.cause, growing, grown):
            notes += (passed_over(rule, obstacle),)
            continue
        if job.attempts_spent >= destination.max_attempts:
            notes += (passed_over(rule, f"max_attempts ({destination.max_attempts}) is reached"),)
            continue
        return _retry(failure, rule, position, grown, now, notes)
    return Decision(action="fail", notes=notes), None


def _retry(
    failure: Failure, rule: ResubmitRule, position: int, grown: Resources, now: float, notes: tuple[str, ...]
) -> tuple[Decision, Plan]:
    attempt, delay = failure.attempt, 0.0
    try:
        delay = failure.seconds(rule.delay) if rule.delay else 0
    except EvaluationError as error:
        notes += (f"the delay `{rule.delay}` was left out: {error}",)
    if delay and rule.jitter:  # seeded by the name, so that jobs spread out but a decision is repeatable
        delay *= 1 + rule.jitter * random.Random(f"{failure.job.name} {attempt.number}").uniform(-1, 1)
    plan = Plan(
        after=attempt.number,
        rule=position,
        grown=grown,
        target=rule.target,
        not_before=now + delay if delay else 0,
        delay=delay,
        placement=None if rule.target else attempt.placement,
    )
    # The next request, as far as it is known before the destination is resolved.
    expected = replace(attempt.request, **{field: n for field in rule.growth if (n := getattr(grown, field))})
    changes = changes_between(attempt, rule.target, expected, delay)
    return Decision(action="retry", rule=rule.condition, changes=changes, notes=notes), plan


def passed_over(rule: ResubmitRule, why: str) -> str:
    return f"rule `{rule.condition}` was passed over: {why}"


def changes_between(attempt: AttemptState, destination: str | None, request: Resources, delay: float) -> dict[str, Any]:
    pairs = {field: (getattr(attempt.request, field), getattr(request, field)) for field in KEY_OF}
    if destination:
        pairs["destination"] = (attempt.placement.destination.name, destination)
    changes: dict[str, Any] = {key: {"from": old, "to": new} for key, (old, new) in pairs.items() if old != new}
    if delay:
        changes["delay_s"] = delay
    return changes
