"""What a tool's earlier jobs say about its next: the level, `memory: auto`, scouts and the brake.

The model is deliberately simple, since having history early matters far more than how it is used.
"""

import math
from collections.abc import Sequence
from statistics import median

from msgspec.structs import replace

from asyncrunner.model.history import History, Level
from asyncrunner.model.outcome import Diagnosis, Outcome
from asyncrunner.model.placement import Auto, ResolvedDestination
from asyncrunner.model.resources import Resources
from asyncrunner.model.state import BRAKE_IS_ON, AttemptState, JobState
from asyncrunner.model.units import format_size
from asyncrunner.policy import rules, sizing
from asyncrunner.policy.sizing import Sizing

STRIKES = 3  # jobs that must run out of memory at one size to raise the level
STRIKES_LAST = 100  # successes after which strikes are forgotten, so that rare outliers do not raise the level
PEAKS_TO_LOWER = 10
PEAKS_KEPT = 100
AT_THE_LIMIT = 0.95  # a peak from this share of the limit on counts as the limit itself
_MOST_STEPS = 100


def headroom(peaks: Sequence[int]) -> float:
    """The margin, as a share of the highest peak: a tenth, and more while the peaks are few or differ widely."""
    spread = 1 - median(peaks) / max(peaks)
    return 0.1 + 0.15 / len(peaks) + 0.5 * spread / math.sqrt(len(peaks))


def recommend(peaks: Sequence[int]) -> int:
    """The highest peak plus its headroom, rounded up a little so that jobs can share a batch.

    Not a percentile: the jobs that need most also run longest, and each of their failures costs a whole run.
    """
    size = math.ceil(round(max(peaks) * (1 + headroom(peaks)), 6))
    step = 1 << max(0, size.bit_length() - 5)
    return -(-size // step) * step


def limit_reached(success: AttemptState) -> int | None:
    """The attempt's memory limit, if its peak reached that limit. Such a peak shows only that the limit sufficed.

    Schedulers count the page cache, and any job that reads or writes much fills that up to whatever limit it has.
    """
    assert success.outcome
    peak, limit = success.outcome.peak_memory_mb, success.request.memory_mb or success.outcome.granted.memory_mb
    # A peak well above the limit is real, and shows that the limit is not enforced.
    return limit if peak and limit and AT_THE_LIMIT * limit <= peak <= limit / AT_THE_LIMIT else None


def enough(peaks: Sequence[int], sufficed: Sequence[int]) -> int | None:
    """The memory to ask for, given earlier jobs' peaks and the limits that sufficed for jobs that peaked at theirs."""
    return max(recommend(peaks) if peaks else 0, *sufficed, 0) or None


def need_of(job: JobState, success: AttemptState) -> int | None:
    """The job's measured peak, or a larger size at which it had run out, since samples can miss a spike."""
    need = success.outcome and success.outcome.measured_peak_mb
    for earlier in reversed(job.attempts[: success.number - 1]):
        if not (need and earlier.diagnosis and earlier.diagnosis.cause):
            break
        if earlier.diagnosis.cause == "memory":
            need = max(need, min(earlier.request.memory_mb or 0, success.request.memory_mb or 0))
    return need or None


# Learning


def note_attempt(history: History, job: JobState) -> None:
    """Learns from the job's latest attempt, once that is diagnosed and the decision made."""
    attempt = job.attempt
    assert attempt.outcome and attempt.diagnosis
    if attempt.diagnosis.cause is None:
        _note_success(history, need_of(job, attempt), limit_reached(attempt), attempt.outcome.unsampled_share)
    elif attempt.diagnosis.is_heap_capped:  # so the failures that raised the level were not for lack of memory
        history.level, history.strikes = None, {}
    elif attempt.diagnosis.cause == "memory" and job.plan.after == attempt.number:
        _note_strike(history, job, attempt)


def note_end(history: History, job: JobState) -> None:
    """Counts a job's success or failure for the brake. A brake that is on stays on, however running jobs end."""
    brake = job.plan.placement and job.plan.placement.destination.brake
    if brake and not why_braked(job, history):
        history.failed.append(job.state == "failed")
        del history.failed[: -brake.of]


def _note_success(history: History, peak: int | None, limit: int | None, unsampled_share: float) -> None:
    history.successes, history.is_level_new = history.successes + 1, False
    if history.successes % STRIKES_LAST == 0:
        history.strikes.clear()
    if peak is None:
        return
    if not limit:
        history.peaks.append(peak)
    if limit or any(history.sufficed):
        history.sufficed.append(limit or 0)
    del history.peaks[:-PEAKS_KEPT], history.sufficed[:-PEAKS_KEPT]
    # A job may have gone on growing after its last sample, which for a short one is a large part of its peak.
    history.since_level.append(round(peak / (1 - unsampled_share)))
    del history.since_level[:-PEAKS_TO_LOWER]
    if (level := history.level) and len(history.since_level) == PEAKS_TO_LOWER:
        highest = max(history.since_level)
        # Lower the level only by a lot, or it would fall to where the next few jobs fail, and rise again.
        if (lower := math.ceil(1.25 * highest)) <= 0.75 * level.memory_mb:
            why = f"lowered, since {PEAKS_TO_LOWER} jobs in a row peaked at {format_size(highest)} or less"
            history.level, history.since_level = replace(level, memory_mb=lower, why=why), []


def _note_strike(history: History, job: JobState, attempt: AttemptState) -> None:
    assert attempt.outcome and attempt.diagnosis and attempt.diagnosis.certainty
    destination, level, grown = attempt.placement.destination, history.level, job.plan.grown.memory_mb
    size = attempt.request.memory_mb or attempt.outcome.granted.memory_mb
    # An attempt below the level was sized before the level rose. Ignoring it lets a burst raise the level only once.
    if not (size and grown and grown > size and _may_lift(destination)) or (level and size < level.memory_mb):
        return
    if job.name not in (names := history.strikes.setdefault(size, [])):
        names.append(job.name)
    scouts = destination.scouts.jobs if destination.scouts and history.successes < destination.scouts.jobs else STRIKES
    if len(names) < min(STRIKES, scouts):
        history.strikes = dict(list(history.strikes.items())[-STRIKES_LAST:])
        return
    is_unset = attempt.request.memory_mb is None
    history.level = Level(
        memory_mb=grown,
        why=f"{len(names)} of its jobs ran out of memory at {format_size(size)}",
        certainty=attempt.diagnosis.certainty,
        exit_codes=tuple(attempt.outcome.exit_codes),
        seconds_running=attempt.seconds_running,
        granted_mb=size if is_unset else level.granted_mb if level else None,
        backend=destination.backend if is_unset else level.backend if level else None,
    )
    history.is_level_new, history.since_level = True, []
    history.strikes = {other: each for other, each in history.strikes.items() if other >= grown}


# Using it


def size(job: JobState, history: History | None) -> Sizing:
    """The size of the job's next attempt."""
    assert job.plan.placement
    destination = job.plan.placement.destination
    request = sizing.request_for(job, destination)
    result = Sizing(request, sizing.source_of(job, destination, request))
    if history is None or job.is_unlearned:
        return result
    is_auto = destination.auto is not None and job.asked.memory_mb is None and bool(history.peaks or history.sufficed)
    if destination.auto and is_auto:
        result = _from_peaks(job, destination, destination.auto, history, result)
    # `memory: auto` goes by peaks rather than the level, unless no job has succeeded since the level rose.
    if history.level and _may_lift(destination) and (history.is_level_new or not is_auto):
        lifted = _as_far_as_rules_go(job, result.request, history.level)
        if lifted and lifted > (result.request.memory_mb or 0):
            return Sizing(replace(request, memory_mb=lifted), f"the tool's level: {history.level.why}", True)
    return result


def scouts_deadline(job: JobState, history: History, others_under_way: int) -> float | None:
    """Until when the job waits for its tool's scouts, if it has to."""
    assert job.plan.placement
    scouts = job.plan.placement.destination.scouts
    if scouts is None or job.attempts or not 0 < scouts.jobs - history.successes <= others_under_way:
        return None
    return job.submitted_at + scouts.wait_s


def why_braked(job: JobState, history: History) -> str | None:
    if not (brake := job.plan.placement and job.plan.placement.destination.brake):
        return None
    recent = history.failed[-brake.of :]
    if sum(recent) < round(brake.share * brake.of, 6):
        return None
    return f"{BRAKE_IS_ON}: {sum(recent)} of the last {len(recent)} jobs of tool {job.tool!r} failed"


def _may_lift(destination: ResolvedDestination) -> bool:
    return destination.learn and not destination.is_answer


def _from_peaks(job: JobState, destination: ResolvedDestination, auto: Auto, history: History, plain: Sizing) -> Sizing:
    estimate = enough(history.peaks, history.sufficed) or 0
    if estimate in history.sufficed:
        source = f"auto: {format_size(estimate)} sufficed for a job of the tool that peaked at that limit"
    else:
        highest, more = format_size(max(history.peaks)), headroom(history.peaks)
        source = f"auto: {more:.0%} over {highest}, the highest peak in {len(history.peaks)} of the tool's jobs"
    for bound, word in ((auto.ceiling_mb, "ceiling"), (destination.limits.memory_mb, "limit")):
        if bound and max(estimate, auto.floor_mb) > bound:
            estimate, source = bound, f"auto: its {word}"
    if estimate < auto.floor_mb and estimate != destination.limits.memory_mb:
        estimate, source = auto.floor_mb, "auto: its floor"
    if sizing.previous_request(job, destination).memory_mb and estimate <= (plain.request.memory_mb or 0):
        return plain
    return Sizing(replace(plain.request, memory_mb=estimate), source, estimate > (plain.request.memory_mb or 0))


def _as_far_as_rules_go(job: JobState, request: Resources, level: Level) -> int | None:
    """Raises memory towards the level, as far as the job's own rules would if it failed as the earlier jobs did.

    The rules' counts of retries are not used up here. They bound the cost of failures, not the size, and applying them
    would leave every job to fail in turn below a high level.
    """
    placement = job.plan.placement
    assert placement
    memory = request.memory_mb or (level.granted_mb if level.backend == placement.destination.backend else None)
    if memory is None or memory >= level.memory_mb:
        return None
    *codes, status = level.exit_codes or (None,)
    outcome = Outcome(exit_code=status, reported_codes=tuple(filter(None, codes)))
    attempt = AttemptState(
        number=len(job.attempts) + 1,
        placement=placement,
        request=request,
        queued_at=0,
        started_at=0,
        ended_at=level.seconds_running,
        diagnosis=Diagnosis("memory", level.certainty),
    )
    supposed, lifted = replace(job, attempts=(*job.attempts, attempt)), None
    for _ in range(_MOST_STEPS):
        attempt.request = replace(request, memory_mb=lifted or memory)
        attempt.outcome = replace(outcome, peak_memory_mb=lifted or memory)
        _, plan = rules.decide(supposed, attempt, now=0)
        grown = plan.grown.memory_mb if plan and plan.target in (None, placement.destination.name) else None
        if not grown or grown <= (lifted or memory):
            break
        if (lifted := grown) >= level.memory_mb:
            break
    return lifted and min(lifted, level.memory_mb, placement.destination.limits.memory_mb or lifted)
