"""What an attempt's use of memory and processor time adds to its diagnosis."""

import re
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from asyncrunner.diagnosis.catalogue import built_in
from asyncrunner.diagnosis.scanner import Clues
from asyncrunner.diagnosis.weighing import CANNOT_RUN
from asyncrunner.model.outcome import IDLE_SHARE, Diagnosis, Evidence
from asyncrunner.model.state import AttemptState, JobState
from asyncrunner.model.units import format_duration, format_size

NEAR = 0.1  # a peak within this share of the request is near it. Well above, the limit is not enforced
FAR_BELOW = 0.25  # of the request. Java's default heap is at least this share, and grows with the request
BELOW = 0.5  # of the request, for a heap whose size is set with -Xmx
SAME = 0.25  # the share by which two peaks may differ and count as the same

# Errors of runtimes that limit their own heap. Other programs may fail in one large allocation, whatever their peak.
_HEAP_ERROR = re.compile(r"heap|gc overhead|allowed memory size|vector memory", re.I)
_FOLLOWS_THE_REQUEST = re.compile(r"ASYNCRUNNER_MEMORY_MB|SLURM_MEM_PER|GALAXY_MEMORY_MB|MaxRAMPercentage")
_JAVA_HEAP_CAP = re.compile(r"-Xmx(\d{1,9})([mg])\b", re.I)


class Measures(Struct, frozen=True, kw_only=True):
    """How far a backend's figures can be trusted."""

    peak_without_cache: bool = False
    cpu_of_killed_processes: bool = False


def with_usage(diagnosis: Diagnosis, job: JobState, logs: Mapping[str, Clues], measures: Measures) -> Diagnosis:
    attempt = job.attempt
    if diagnosis.cause == "error" and measures.peak_without_cache and (near := _near_its_request(attempt, logs)):
        return Diagnosis("memory", "probable", (near, *diagnosis.evidence))
    if diagnosis.cause == "memory" and (cap := _capped_heap(diagnosis, job)):
        return replace(diagnosis, evidence=(*diagnosis.evidence, cap), is_heap_capped=True)
    if diagnosis.cause == "walltime" and measures.cpu_of_killed_processes and (idle := _idleness(attempt)):
        return replace(diagnosis, evidence=(*diagnosis.evidence, idle), was_idle=True)
    return diagnosis


def _idleness(attempt: AttemptState) -> Evidence | None:
    assert attempt.outcome
    cpu_s, seconds = attempt.outcome.cpu_s, attempt.seconds_running
    if cpu_s is None or cpu_s >= IDLE_SHARE * seconds:
        return None
    used = f"{cpu_s:.1f} s of CPU in {format_duration(round(seconds))}"
    return Evidence("usage", f"it was idle, with {used}; `stall` ends such an attempt early, and gives it no more time")


def _near_its_request(attempt: AttemptState, logs: Mapping[str, Clues]) -> Evidence | None:
    assert attempt.outcome
    peak, request = attempt.outcome.peak_memory_mb, _memory_of(attempt)
    if not (peak and request and abs(peak - request) <= NEAR * request) or attempt.outcome.exit_code in CANNOT_RUN:
        return None
    if any(clues.finding or built_in().is_unrelated_ending(clues.last_line) for clues in logs.values()):
        return None
    if attempt.outcome.exit_code in (None, 0, *dict(attempt.placement.destination.hints.exit_codes)):
        return None
    return Evidence(
        "usage", f"it failed for no known reason, after a peak of {format_size(peak)} of its {format_size(request)}"
    )


def _capped_heap(diagnosis: Diagnosis, job: JobState) -> Evidence | None:
    """Evidence that the program caps its own heap: a second heap error, although the job had more memory."""
    attempt, earlier = job.attempt, job.basis
    if not (earlier and earlier.diagnosis and _is_heap_error(diagnosis) and _is_heap_error(earlier.diagnosis)):
        return None
    before, now, destination = _memory_of(earlier), _memory_of(attempt), attempt.placement.destination
    words = repr((job.spec.command, job.spec.env, destination.env, destination.setup))
    if not (before and now and now > before) or _FOLLOWS_THE_REQUEST.search(words):
        return None
    assert earlier.outcome and attempt.outcome
    first, second = earlier.outcome.measured_peak_mb, attempt.outcome.measured_peak_mb
    cap = _JAVA_HEAP_CAP.search(words)
    if first and second:
        if second > (BELOW if cap else FAR_BELOW) * now or abs(second - first) > SAME * first:
            return None
        earlier_peak, peak = (
            f"{format_size(first)} of {format_size(before)}",
            f"{format_size(second)} of {format_size(now)}",
        )
        return Evidence("usage", f"it peaked at {earlier_peak}, and then at {peak}")
    # The attempts were too short to be measured.
    if cap and int(cap[1]) * (1024 if cap[2] in "gG" else 1) <= BELOW * now:
        return Evidence("usage", f"it has {cap[0]}, whatever it is given")
    return None


def _is_heap_error(diagnosis: Diagnosis) -> bool:
    return diagnosis.cause == "memory" and bool(_HEAP_ERROR.search(diagnosis.error_line or ""))


def _memory_of(attempt: AttemptState) -> int | None:
    assert attempt.outcome
    return attempt.request.memory_mb or attempt.outcome.granted.memory_mb
