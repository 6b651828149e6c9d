"""How much an attempt asks for."""

import math
from collections.abc import Collection
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from asyncrunner.model.outcome import Cause
from asyncrunner.model.placement import ResolvedDestination, ResubmitRule
from asyncrunner.model.resources import FIELD_OF, KEY_OF, NOTHING, Resources, format_amount, overlaid
from asyncrunner.model.state import AttemptState, JobState

_LARGEST = 2**40  # keeps endless doubling within what stores and schedulers can count


class Sizing(Struct, frozen=True):
    request: Resources
    source: str | None
    is_learned: bool = False


def request_for(job: JobState, destination: ResolvedDestination) -> Resources:
    """The largest of what the job asks, had before, was grown to and is offered, within the limits."""
    basis = job.basis
    return _request(
        own=job.asked,
        previous=previous_request(job, destination),
        previously_own=basis.asked if basis else NOTHING,
        grown=job.plan.grown,
        offer=destination.request,
        memory_per_core_mb=destination.memory_per_core_mb,
        limits=destination.limits,
        moved=job.plan.target is not None,
    )


def first_request(job: JobState, destination: ResolvedDestination) -> Resources:
    """The job's request before anything has been grown or learned."""
    per_core = destination.memory_per_core_mb
    return _request(job.asked, NOTHING, NOTHING, NOTHING, destination.request, per_core, destination.limits, False)


def previous_request(job: JobState, destination: ResolvedDestination) -> Resources:
    """What the earlier attempt asked for, as far as that is a floor for the next."""
    if (basis := job.basis) is None:
        return NOTHING
    if job.plan.rule is not None:
        return basis.request
    has_succeeded = basis.diagnosis is not None and basis.diagnosis.cause is None
    is_free = has_succeeded and (destination.auto or basis.is_learned)  # so that a rerun can come down
    return overlaid(replace(basis.request, memory_mb=None) if is_free else basis.request, job.override)


def source_of(job: JobState, destination: ResolvedDestination, request: Resources) -> str | None:
    """In words, where the memory in `request` came from."""
    memory, basis = request.memory_mb, job.basis
    if memory is None:
        return None
    if job.attempts and job.attempt.outcome and memory == job.attempt.outcome.site_limits.memory_mb:
        return "the most that the site takes"
    if job.attempts and job.attempt.has_checkpointed and memory == job.attempt.request.memory_mb:
        return f"as for attempt {job.attempt.number}"
    if basis and memory == job.plan.grown.memory_mb:
        return f"the rule's growth after attempt {basis.number}"
    if memory == job.asked.memory_mb:
        return "given to `retry`" if job.override.memory_mb else "the job's own request"
    if basis and memory == previous_request(job, destination).memory_mb:
        return f"as for attempt {basis.number}"
    if memory == destination.limits.memory_mb != destination.request.memory_mb:
        return f"the limit of destination {destination.name!r}"
    if destination.auto:
        return "the start value of `memory: auto`"
    return "the resolver's answer" if destination.is_answer else f"the request of destination {destination.name!r}"


@lru_cache(maxsize=4096)  # a burst has few sizes, and its attempts then share the result
def _request(
    own: Resources,
    previous: Resources,
    previously_own: Resources,
    grown: Resources,
    offer: Resources,
    memory_per_core_mb: int | None,
    limits: Resources,
    moved: bool,
) -> Resources:
    def amount(field: str) -> int | None:
        asked = getattr(own, field)
        candidates = [asked, getattr(grown, field)]
        if asked == getattr(previously_own, field):  # else the user has changed it since, which overrides
            candidates.append(getattr(previous, field))
        if asked is None or moved:
            candidates.append(getattr(offer, field))
        return _capped(max((n for n in candidates if n is not None), default=None), getattr(limits, field))

    if memory_per_core_mb:
        offer = replace(offer, memory_mb=memory_per_core_mb * (amount("cores") or 1))
    return Resources(**{field: amount(field) for field in KEY_OF})


def capped(request: Resources, limits: Resources) -> Resources:
    return Resources(**{field: _capped(getattr(request, field), getattr(limits, field)) for field in KEY_OF})


def _capped(amount: int | None, limit: int | None) -> int | None:
    return amount if amount is None or limit is None else min(amount, limit)


def amount_had(attempt: AttemptState, field: str) -> int | None:
    requested: int | None = getattr(attempt.request, field)
    granted: int | None = getattr(attempt.outcome.granted, field) if attempt.outcome else None
    if field == "walltime_s" and requested and granted:
        return max(requested, granted)  # Slurm rounds up to minutes, so 10 s doubled would be no more
    return requested or granted


def grow(attempt: AttemptState, rule: ResubmitRule) -> Resources:
    """What the rule's growth makes of the attempt's resources. Another destination applies its own limits later."""
    limits = NOTHING if rule.target else attempt.placement.destination.limits
    grown = {}
    for field, growth in rule.growth.items():
        if (had := amount_had(attempt, field)) is not None:
            cores = (attempt.request.cores or 1) if growth.per_core else 1
            wanted = math.ceil(round(min(had * growth.multiply + growth.add * cores, _LARGEST), 6))
            allowed = _capped(_capped(wanted, growth.max and growth.max * cores), getattr(limits, field))
            grown[field] = max(allowed or 0, getattr(attempt.request, field) or 0)
    return Resources(**grown)


def why_no_growth(attempt: AttemptState, cause: Cause, fields: Collection[str], new: Resources) -> str | None:
    """None if `new` has more of what ran out, or, if that is not among `fields`, of any of them."""
    needed = [FIELD_OF[cause]] if FIELD_OF.get(cause) in fields else list(fields)
    if not needed or any((getattr(new, field) or 0) > (amount_had(attempt, field) or 0) for field in needed):
        return None
    field = needed[0]
    if (had := amount_had(attempt, field)) is None:
        return f"no {KEY_OF[field]} was requested, so there is nothing to grow"
    return f"{KEY_OF[field]} cannot grow beyond {format_amount(field, had)}"
