"""Every way in which a job's state can change.

Each transition takes a job, the time and what happened, and changes the job. The job's `step` is then the engine's
instruction. A transition that does not apply in the current step does nothing, which is how repeated and late reports
come to count once.

    (AFTER) -> RESOLVE -> DISPATCH -> SUBMIT -> WATCH -> (REMOVE) -> DIAGNOSE -> REST
                  ^-------------------------------------------------------'
"""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Concatenate, ParamSpec

from msgspec.structs import replace

from asyncrunner.model.outcome import Decision, Diagnosis, Evidence, Outcome, refusal
from asyncrunner.model.placement import Placement
from asyncrunner.model.resources import KEY_OF, NOTHING, Resources, excess, format_resources, overlaid
from asyncrunner.model.spec import Job, own_request, routing_keys
from asyncrunner.model.state import (
    IN_FLIGHT,
    RUNNING_IT,
    WAITING,
    AttemptState,
    Batch,
    Files,
    JobState,
    Plan,
    State,
    Step,
)
from asyncrunner.model.units import format_duration
from asyncrunner.policy import accounts, chains, rules, sizing
from asyncrunner.policy.sizing import Sizing

P = ParamSpec("P")
Transition = Callable[Concatenate[JobState, float, P], None]

MAX_DEFERRAL = 60  # seconds between tries, while a resolver says NotReady or a scheduler turns the job away
AFTER_FALSE_STARTS = (5, 20, 50)  # seconds to each further try
MOST_CONTINUATIONS = 100  # after checkpoints
MOST_INTERRUPTIONS = 3  # in a row, in bundles, before a job goes as a plain one


def _during(*steps: Step) -> Callable[[Transition[P]], Transition[P]]:
    def decorate(transition: Transition[P]) -> Transition[P]:
        @wraps(transition)
        def guarded(job: JobState, now: float, /, *args: P.args, **kwargs: P.kwargs) -> None:
            if job.step in steps:
                transition(job, now, *args, **kwargs)

        return guarded

    return decorate


# What users do


def admitted(name: str, spec: Job, origin: str, now: float) -> JobState:
    return JobState(
        name=name,
        tool=spec.tool,
        array=spec.array,
        spec_or_json=spec,
        origin=origin,
        submitted_at=now,
        state="waiting",
        step=Step.AFTER if spec.after else Step.RESOLVE,
        reason=chains.in_words(spec.after) if spec.after else None,
        plan=Plan(),
    )


def adopted(name: str, spec: Job, attempt: AttemptState, now: float) -> JobState:
    return JobState(
        name=name,
        tool=None,
        spec_or_json=spec,
        origin="",
        submitted_at=now,
        state="queued",
        step=Step.WATCH,
        plan=Plan(placement=attempt.placement),
        attempts=(attempt,),
        adopted=True,
    )


def amended(job: JobState, now: float, spec: Job, origin: str) -> None:
    """The same job was submitted again, with changes that apply from its next attempt."""
    rerouted = routing_keys(spec) != routing_keys(job.spec)
    if own_request(spec) != own_request(job.spec):
        job.override = NOTHING
    is_changed, has_other_after, job.origin = spec != job.spec, spec.after != job.spec.after, origin
    job.set_spec(spec)
    plan = Plan(after=job.plan.after) if rerouted and job.plan.rule is None else replace(job.plan)
    if job.step is Step.AFTER or (has_other_after and (job.step in WAITING or job.is_blocked)):
        _begin(job, plan)
    elif is_changed and job.step in WAITING:
        _wait(job, plan, job.reason)


def replaced(job: JobState, now: float, spec: Job, origin: str, why: str | None) -> None:
    """Replaces the spec, so that no earlier attempt counts as the result. `why` is for a job that was at rest."""
    if spec.command != job.spec.command:
        for attempt in job.attempts:
            attempt.command = attempt.command or job.spec.command
    was_at_rest = job.step is Step.REST and not job.is_blocked
    amended(job, now, spec, origin)
    if was_at_rest:
        _start_afresh(job)
        job.reason = "; ".join(filter(None, (why and f"it {why}{RUNNING_IT}again", job.reason))) or None
    elif job.step in WAITING:
        job.reason = f"it has changed and had not started{RUNNING_IT}as it is now"
    elif job.step in IN_FLIGHT:  # it has joined a batch since the submission was checked
        cancelled(job, now)
        job.is_stale, job.pausing = True, "it has changed"


def given_to(job: JobState, now: float, handler: str) -> None:
    job.handler = handler


def cancelled(job: JobState, now: float) -> None:
    job.is_stale = False
    if job.step in WAITING or job.state == "paused":
        _rest(job, "cancelled", None)
    elif job.step is not Step.REST:
        job.cancelling, job.pausing, job.reason = True, None, "being cancelled"
        if job.step is Step.WATCH:
            job.step = Step.REMOVE


@_during(Step.REST)
def retried(job: JobState, now: float, resources: Resources = NOTHING) -> None:
    """Starts afresh with new budgets. The job keeps the size that it has grown to, unless `resources` are given."""
    if job.adopted:
        return
    job.override, job.is_unlearned = overlaid(job.override, resources), resources.memory_mb is not None
    _start_afresh(job)


# Predecessors


@_during(Step.AFTER)
def judged(job: JobState, now: float, verdict: chains.Verdict) -> None:
    if verdict.action == "start":
        _wait(job, job.plan, None)
    else:
        _rest(job, "paused" if verdict.action == "pause" else "cancelled", verdict.text)
        job.is_blocked = True


def outdated(job: JobState, now: float) -> None:
    """A predecessor is about to change. So the job waits for it again, and any earlier result is void."""
    if job.step in WAITING or job.is_blocked:
        _begin(job, replace(job.plan))
    elif job.step is Step.REST:
        if job.state != "cancelled":
            _start_afresh(job)
    elif not job.cancelling or job.pausing:
        cancelled(job, now)
        job.is_stale, job.pausing = True, "a job that it comes after is run again"


# Finding a destination


def follows_the_config(job: JobState) -> bool:
    """Whether a new config can change the job's placement. A resolver's answer stands, as does a retry in place."""
    plan = job.plan
    return job.step in WAITING and bool(plan.placement and not plan.answered and (plan.target or plan.rule is None))


@_during(Step.RESOLVE, Step.DISPATCH)
def reopened(job: JobState, now: float) -> None:
    _wait(job, replace(job.plan, placement=None, alternatives=()), job.reason)


@_during(Step.RESOLVE)
def deferred(job: JobState, now: float, why: str) -> None:
    wait = min(2**job.plan.deferrals, MAX_DEFERRAL)
    _wait(job, replace(job.plan, not_before=now + wait, delay=wait, deferrals=min(job.plan.deferrals + 1, 30)), why)


@_during(Step.RESOLVE)
def unresolved(job: JobState, now: float, state: State, why: str) -> None:
    _rest(job, state, why)


@_during(Step.RESOLVE)
def placed(
    job: JobState,
    now: float,
    placement: Placement,
    answered: bool = False,
    alternatives: tuple[Placement, ...] = (),
    choices: int = 1,
) -> None:
    destination, basis = placement.destination, job.basis
    plan = job.plan = _with_placement(job.plan, placement, answered, alternatives, choices)
    job.step = Step.DISPATCH
    if plan.deferrals:
        job.reason = None
    own = job.asked
    if not job.attempts and (external_id := job.spec.rescues):
        _take_over(job, placement, external_id)
    elif too_much := excess(own, destination.limits):
        job.attempts += (AttemptState(number=len(job.attempts) + 1, placement=placement, request=own, asked=own),)
        _rejected(job, now, refusal("limits", f"the job's {too_much} on destination {destination.name!r}"))
    elif basis and plan.rule is not None:
        assert basis.diagnosis and basis.diagnosis.cause and job.attempt.decision
        request, decision = sizing.request_for(job, destination), job.attempt.decision
        growth = basis.placement.destination.rules[plan.rule].growth
        if obstacle := sizing.why_no_growth(basis, basis.diagnosis.cause, growth, request):
            _follow(job, *_next_rule(job, now, f"on {destination.name!r}, {obstacle}", decision.notes))
        elif not (job.attempt.was_interrupted or job.attempt.has_checkpointed):
            changes = rules.changes_between(basis, destination.name, request, decision.changes.get("delay_s", 0))
            if job.wanted_handler == job.handler != basis.handler:
                changes["handler"] = {"from": basis.handler, "to": job.handler}
            job.attempt.decision = replace(decision, changes=changes)


def _take_over(job: JobState, placement: Placement, external_id: str) -> None:
    """Makes the rescued job attempt 1. That keeps its own size, but the destination's rules judge its end."""
    request, per_core = job.asked, placement.destination.memory_per_core_mb
    if per_core and job.spec.params and request.memory_mb is None:
        request = replace(request, memory_mb=per_core * (request.cores or 1))
    attempt = AttemptState(
        number=1,
        placement=placement,
        request=request,
        asked=job.asked,
        own_files=Files(folder="", cwd=""),
        own_id=external_id,
    )
    job.attempts, job.step = (attempt,), Step.WATCH
    _show(job, "waiting", f"looking up job {external_id}")


@lru_cache(maxsize=16)  # so that jobs that are alike share the plan
def _with_placement(
    plan: Plan, placement: Placement, answered: bool, alternatives: tuple[Placement, ...], choices: int
) -> Plan:
    return replace(plan, placement=placement, answered=answered, alternatives=alternatives, choices=choices)


@_during(Step.DISPATCH)
def diverted(job: JobState, now: float, alternative: Placement) -> None:
    """The job's backend does not answer, so it moves to another destination of its tag."""
    assert job.plan.placement
    others = (*(each for each in job.plan.alternatives if each is not alternative), job.plan.placement)
    _wait(job, replace(job.plan, placement=alternative, alternatives=others), job.reason)


@_during(*WAITING, Step.SUBMIT, Step.WATCH, Step.DIAGNOSE)
def explained(job: JobState, now: float, why: str) -> None:
    """Sets the reason for which the job waits."""
    _show(job, job.state, why)


@_during(Step.DISPATCH, Step.SUBMIT, Step.WATCH)
def braked(job: JobState, now: float, why: str) -> None:
    """The tool's brake pauses the job. A queued attempt is cancelled, and a running one is left alone."""
    if job.step is Step.DISPATCH:
        _rest(job, "paused", why)
    elif job.state != "running" and not job.cancelling:
        cancelled(job, now)
        job.pausing = job.reason = why


# Submitting


@_during(Step.DISPATCH)
def batched(job: JobState, now: float, size: Sizing, batch: Batch, files: Files | None) -> None:
    """The job becomes the batch's next member."""
    assert job.plan.placement
    attempt = AttemptState(
        number=len(job.attempts) + 1,
        placement=job.plan.placement,
        request=size.request,
        asked=job.asked,
        sized_by=size.source,
        is_learned=size.is_learned,
        handler=job.handler,
        batch_key=batch.key,
        batch=batch,
        index=batch.size,
        own_files=None if files == batch.files else files,
    )
    batch.size += 1
    job.attempts += (attempt,)
    job.step = Step.SUBMIT


@_during(Step.SUBMIT)
def unbatched(job: JobState, now: float) -> None:
    """Its batch was given up, and it goes in a later one. No attempt is spent."""
    job.attempts = job.attempts[:-1]
    if job.cancelling:
        _rest(job, "paused" if job.pausing else "cancelled", job.pausing)
    else:
        job.step = Step.DISPATCH


@_during(Step.DISPATCH, Step.SUBMIT)
def set_apart(job: JobState, now: float) -> None:
    """The job cannot go in a bundle, and goes as a scheduler job of its own."""
    unbatched(job, now)
    if job.step is Step.DISPATCH:
        job.plan = replace(job.plan, is_apart=True)


@_during(Step.SUBMIT)
def turned_away(job: JobState, now: float, why: str, is_alone: bool) -> None:
    """The scheduler may take the job later. One that is turned away alone again and again gets a delay."""
    unbatched(job, now)
    if job.step is Step.DISPATCH:
        times = max(1, job.plan.turned_away) + is_alone
        job.plan, job.reason = replace(job.plan, turned_away=times), why
        if times > 3:
            delay = min(2 ** min(times - 3, 30), MAX_DEFERRAL)
            _wait(job, replace(job.plan, not_before=now + delay, delay=delay), why)


@_during(Step.SUBMIT)
def refused(job: JobState, now: float, outcome: Outcome) -> None:
    _rejected(job, now, outcome)


@_during(Step.SUBMIT)
def accepted(job: JobState, now: float, at: float | None = None) -> None:
    """`at` is the time for its whole batch."""
    job.attempt.queued_at = at or now
    job.pack_spec()
    job.step = Step.REMOVE if job.cancelling else Step.WATCH
    _show(job, "queued", None)


# Watching


@_during(Step.WATCH, Step.REMOVE)
def queued(job: JobState, now: float, reason: str | None, restarts: int) -> None:
    job.attempt.restarts = restarts
    _show(job, "queued", reason)


@_during(Step.WATCH, Step.REMOVE)
def running(
    job: JobState, now: float, since: float | None, node: str | None, restarts: int, bundle: str | None
) -> None:
    attempt = job.attempt
    attempt.started_at, attempt.node, attempt.restarts, attempt.bundle = since or now, node, restarts, bundle
    _show(job, "running", None)


@_during(Step.WATCH)
def over(job: JobState, now: float, outcome: Outcome) -> None:
    """The attempt is over for us, but the scheduler still has it. Nothing follows until it is gone."""
    job.attempt.outcome, job.step = outcome, Step.REMOVE


@_during(Step.WATCH)
def forestalled(job: JobState, now: float, why: str) -> None:
    """Another job has taken over the attempt that this one was to rescue. It pauses once that attempt is diagnosed."""
    job.cancelling, job.pausing = True, why


@_during(Step.WATCH)
def withdrawn(job: JobState, now: float, takes_any_node: bool) -> None:
    """Withdraws a queued attempt to submit it anew, where the scheduler cannot change its excluded nodes."""
    told = Evidence("asyncrunner", "it was withdrawn, to be given other nodes")
    over(job, now, Outcome(cause="preempted", evidence=(told,), rerun="anywhere" if takes_any_node else "elsewhere"))


def may_be_put_back(job: JobState, outcome: Outcome, is_false_start: bool) -> bool:
    if job.step is Step.REMOVE:
        return job.attempt.was_interrupted and not (outcome.started or job.cancelling)
    return is_false_start and job.step is Step.WATCH and job.plan.false_starts < len(AFTER_FALSE_STARTS)


@_during(Step.WATCH, Step.REMOVE)
def put_back(job: JobState, now: float, outcome: Outcome) -> None:
    """After a false start, or a withdrawal. No command has run, so no attempt is spent."""
    outcome, job.attempts = job.attempt.outcome or outcome, job.attempts[:-1]
    if outcome.rerun:
        _wait(
            job, replace(job.plan, is_apart=outcome.rerun == "apart", takes_any_node=outcome.rerun == "anywhere"), None
        )
        return
    delay, unfit = AFTER_FALSE_STARTS[job.plan.false_starts], (*job.plan.unfit_nodes, *filter(None, [outcome.node]))
    plan = replace(
        job.plan, not_before=now + delay, delay=delay, false_starts=job.plan.false_starts + 1, unfit_nodes=unfit
    )
    _wait(job, plan, f"{outcome.evidence[0].text} Trying again after {format_duration(delay)}")


@_during(Step.WATCH, Step.REMOVE)
def ended(job: JobState, now: float, outcome: Outcome, sampling_s: float = 0) -> None:
    """`sampling_s` is the time between the scheduler's looks at a job's memory."""
    attempt = job.attempt
    if attempt.outcome and outcome.cause in ("cancelled", "lost"):
        outcome = attempt.outcome  # our own removal is not the cause
    attempt.started_at = outcome.started_at or attempt.started_at
    attempt.ended_at = outcome.ended_at or now
    attempt.node, attempt.bundle = outcome.node or attempt.node, outcome.bundle
    seconds = attempt.ended_at - (attempt.started_at or attempt.ended_at)
    unsampled = sampling_s and sampling_s / max(seconds, sampling_s)
    attempt.outcome = replace(
        outcome, started_at=None, ended_at=None, node=None, bundle=None, unsampled_share=unsampled
    )
    job.step = Step.DIAGNOSE


@_during(Step.DIAGNOSE)
def diagnosed(job: JobState, now: float, diagnosis: Diagnosis) -> None:
    attempt = job.attempt
    assert attempt.outcome
    attempt.diagnosis, attempt.outcome = diagnosis, replace(attempt.outcome, evidence=())
    if diagnosis.cause and (hidden := attempt.outcome.hidden_exit_code):
        attempt.outcome = replace(attempt.outcome, exit_code=hidden)
    if diagnosis.cause is None:
        _rest(job, "succeeded", _warning(attempt.outcome))
    elif job.cancelling:
        if attempt.outcome.cause in ("cancelled", "lost"):  # else it had ended before the cancellation
            why = Evidence("asyncrunner", job.pausing or "cancelled on request")
            attempt.diagnosis = Diagnosis("cancelled", "certain", (why,))
        _rest(job, "paused" if job.pausing else "cancelled", job.pausing)
    elif job.adopted:
        _follow(job, Decision(action="fail"), None)
    elif attempt.was_interrupted:
        _rerun(job)
    elif attempt.has_checkpointed:
        _continue(job, now)
    elif diagnosis.cause == "rejected" and (plan := _within_site_limits(job)):
        job.is_unlearned = True
        request = sizing.request_for(replace(job, plan=plan), attempt.placement.destination)
        note = f"the site takes at most {format_resources(_lowered(attempt.request, request))}"
        changes = rules.changes_between(attempt, None, request, 0)
        attempt.decision = Decision(action="retry", changes=changes, notes=(note,))
        _wait(job, plan, f"{_account(job)}; {accounts.what_follows(attempt.decision)}, the most that the site takes")
    elif diagnosis.cause == "rejected" and attempt.is_learned:
        # The user did not ask for the learned size, so the job gets a try without it.
        job.is_unlearned = True
        attempt.decision = Decision(action="retry", notes=("the learned size was refused, so it is left out",))
        _wait(job, replace(job.plan), f"{_account(job)}; trying again without the learned size")
    elif diagnosis.cause == "rejected" and _was_grown(job):
        # Only the increase was refused, so the next rule for the earlier failure applies.
        decision, plan = _next_rule(job, now, f"{format_resources(attempt.request)} was refused", ())
        if decision.rule is None:
            decision, plan = rules.decide(job, attempt, now, notes=decision.notes)
        _follow(job, decision, plan)
    else:
        _follow(job, *rules.decide(job, attempt, now))


# Shared moves


def _rejected(job: JobState, now: float, outcome: Outcome) -> None:
    job.attempt.outcome, job.attempt.ended_at, job.step = outcome, now, Step.DIAGNOSE
    diagnosed(job, now, Diagnosis("rejected", "certain", outcome.evidence))


def _rerun(job: JobState) -> None:
    """Reruns an interrupted attempt at the same size. That was not the job's fault, so no rule is used."""
    attempt, most = job.attempt, job.attempt.placement.destination.max_attempts
    assert attempt.outcome
    if job.attempts_spent >= most:
        _follow(job, Decision(action="fail", notes=(f"max_attempts ({most}) is reached",)), None)
        return
    in_a_row = sum(each.was_interrupted for each in job.attempts[-MOST_INTERRUPTIONS:])
    is_apart = attempt.outcome.rerun == "apart" or in_a_row == MOST_INTERRUPTIONS
    how = "as a scheduler job of its own" if is_apart else "in another bundle" if job.plan.is_bundled else "elsewhere"
    attempt.decision = Decision(action="retry", notes=(f"it is run again {how}, whatever the rules say",))
    _wait(job, replace(job.plan, not_before=0, is_apart=is_apart), f"{_account(job)}; trying again {how}")


def _continue(job: JobState, now: float) -> None:
    """A checkpoint is no failure, so no rule is asked or used up, and the size stays."""
    attempt = job.attempt
    if len(job.attempts) - job.budget_from - job.attempts_spent > MOST_CONTINUATIONS:
        note = f"it has continued {MOST_CONTINUATIONS} times; `retry` gives it as many more"
        _follow(job, *rules.decide(job, attempt, now, notes=(note,)))
        return
    attempt.decision = Decision(action="retry", notes=("it continues from its checkpoint, whatever the rules say",))
    job.is_unlearned = True
    _wait(job, replace(job.plan, not_before=0, grown=attempt.request), f"{_account(job)}; continuing")


def _warning(outcome: Outcome) -> str | None:
    if not outcome.hidden_exit_code:
        return None
    return (
        f"warning: a command in a pipeline failed (exit codes {outcome.pipeline_in_words}); `pipefail` fails such jobs"
    )


def _within_site_limits(job: JobState) -> Plan | None:
    """After an increase was refused, a plan for the most that the site takes, if that is still an increase."""
    attempt, basis = job.attempt, job.basis
    assert attempt.outcome
    most = _lowered(attempt.request, sizing.capped(attempt.request, attempt.outcome.site_limits))
    if most == NOTHING or job.attempts_spent >= attempt.placement.destination.max_attempts:
        return None
    plan = replace(job.plan, grown=overlaid(job.plan.grown, most), not_before=0)
    request = sizing.request_for(replace(job, plan=plan), attempt.placement.destination)
    if excess(request, attempt.outcome.site_limits):  # it is the job or its destination that asks for too much
        return None
    if basis and plan.rule is not None:
        assert basis.diagnosis and basis.diagnosis.cause
        growth = basis.placement.destination.rules[plan.rule].growth
        return None if sizing.why_no_growth(basis, basis.diagnosis.cause, growth, request) else plan
    return plan


def _lowered(old: Resources, new: Resources) -> Resources:
    return Resources(**{field: getattr(new, field) for field in KEY_OF if getattr(new, field) != getattr(old, field)})


def _was_grown(job: JobState) -> bool:
    basis = job.basis
    return basis is not None and job.plan.rule is not None and _has_more(job.attempt.request, basis.request)


def _has_more(one: Resources, other: Resources) -> bool:
    return any((getattr(one, field) or 0) > (getattr(other, field) or 0) for field in KEY_OF)


def _next_rule(job: JobState, now: float, why: str, notes: tuple[str, ...]) -> tuple[Decision, Plan | None]:
    basis, position = job.basis, job.plan.rule
    assert basis and position is not None
    note = rules.passed_over(basis.placement.destination.rules[position], why)
    return rules.decide(job, basis, now, first=position + 1, notes=(*notes, note))


def _follow(job: JobState, decision: Decision, plan: Plan | None) -> None:
    attempt = job.attempt
    assert attempt.diagnosis
    attempt.decision = decision
    if attempt.diagnosis.cause == "rejected" and not (plan or _was_grown(job)):
        job.override = NOTHING  # or the resources given to `retry` would get every later try refused
    account = _account(job)
    if attempt.diagnosis.cause == "rejected" and _was_grown(job):
        assert job.basis
        account = f"{accounts.account(job.basis)}; {account}"
    if plan:
        assert plan.rule is not None
        rule = job.attempts[plan.after - 1].placement.destination.rules[plan.rule]
        attempt.charged_to = rule if rule.times else None
        if job.plan.is_apart and any(each.was_interrupted for each in job.attempts):  # it would be interrupted again
            plan = replace(plan, is_apart=True)
        _wait(job, plan, f"{account}; {accounts.what_follows(decision)}")
    elif decision.action == "pause":
        _rest(job, "paused", account)
    else:
        _rest(job, "cancelled" if attempt.diagnosis.cause == "cancelled" else "failed", account)


def _account(job: JobState) -> str:
    return accounts.account(job.attempt, _was_grown(job)) + accounts.cure_for_missing_file(job)


def _show(job: JobState, state: State, reason: str | None) -> None:
    job.state = state
    if not job.cancelling:
        job.reason = reason


def _wait(job: JobState, plan: Plan, reason: str | None) -> None:
    job.state, job.step, job.plan, job.reason, job.is_blocked = "waiting", Step.RESOLVE, plan, reason, False


def _begin(job: JobState, plan: Plan) -> None:
    _wait(job, plan, None)
    if after := job.spec.after:
        job.step, job.reason = Step.AFTER, chains.in_words(after)


def _start_afresh(job: JobState) -> None:
    job.budget_from, job.is_stale = len(job.attempts), False
    sized = (a.number for a in reversed(job.attempts) if not (a.diagnosis and a.diagnosis.cause == "rejected"))
    _begin(job, Plan(after=next(sized, 0)))


def _rest(job: JobState, state: State, reason: str | None) -> None:
    job.state, job.step, job.reason, job.cancelling, job.pausing = state, Step.REST, reason, False, None
    job.is_blocked = False
    if job.is_stale:
        _start_afresh(job)
