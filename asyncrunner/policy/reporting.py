"""Sums jobs up by tool."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import median_high

from asyncrunner.model.outcome import CAUSES, Cause, Outcome
from asyncrunner.model.records import ToolReport
from asyncrunner.model.resources import FIELD_OF
from asyncrunner.model.state import AttemptState, JobState, State
from asyncrunner.policy.learning import PEAKS_KEPT, enough, limit_reached, need_of
from asyncrunner.policy.sizing import amount_had

TIME_HEADROOM = 1.5  # more than for memory, since the node and its load change a running time
_GB_HOUR = 1024 * 3600  # in MiB seconds


class _Requests:
    """The requests for one resource, each with whether the scheduler chose the amount."""

    def __init__(self) -> None:
        self._of_successes: list[tuple[int, bool]] = []
        self._of_others: list[tuple[int, bool]] = []

    def add(self, amount: int | None, asked: int | None, cause: Cause | None) -> None:
        if amount:
            (self._of_others if cause else self._of_successes).append((amount, amount != asked))

    def median(self) -> tuple[int | None, bool]:
        requests = self._of_successes or self._of_others
        return median_high(requests) if requests else (None, False)


class _Needs:
    """What each job is known to need of memory or of time: as much as it used, and more than it ran out at."""

    def __init__(self, cause: Cause) -> None:
        self._cause = cause
        self._needs: list[tuple[int, bool]] = []  # with whether it ran out at that

    def add(self, job: JobState, used: float | None) -> None:
        too_little = 0
        for attempt in job.attempts:
            if attempt.diagnosis and attempt.diagnosis.cause in (self._cause, None):
                had = amount_had(attempt, FIELD_OF[self._cause]) or 0
                if attempt.diagnosis.cause:
                    too_little = max(too_little, had)
                elif 0 < had <= too_little:  # it has since succeeded with no more, as after a fix
                    too_little = 0
        if used or too_little:
            self._needs.append(max((math.ceil(used or 0), False), (too_little, True)))

    def over(self, recommended: int | None) -> int:
        return sum(need > (recommended or 0, False) for need in self._needs)

    def most(self) -> int | None:
        return max(self._needs)[0] if self._needs else None


class _Cpu:
    """CPU time and reserved time are summed before dividing, so that each job weighs as much as it reserved."""

    def __init__(self) -> None:
        self._used = self._elapsed = 0.0
        self._used_of_held = self._held = 0.0  # where the number of cores is known

    def add(self, cpu_s: float, seconds: float, cores: int | None) -> None:
        self._used += cpu_s
        self._elapsed += seconds
        if cores:
            self._used_of_held += cpu_s
            self._held += cores * seconds

    def used_cores(self) -> float | None:
        return round(self._used / self._elapsed, 4) if self._elapsed else None

    def efficiency(self) -> float | None:
        return round(self._used_of_held / self._held, 4) if self._held else None


class _Tally:
    def __init__(self) -> None:
        self.states: Counter[State] = Counter()
        self.failures: Counter[Cause] = Counter()
        self.attempts = 0
        self.requests = {key: _Requests() for key in ("memory", "walltime", "cores")}
        self.peaks: list[int] = []
        self.needs: list[int] = []
        self.sufficed: list[int] = []  # the limits of the jobs that peaked at their limit
        self.times: list[float] = []  # of the attempts that succeeded
        self.memory_needs, self.time_needs = _Needs("memory"), _Needs("walltime")
        self.cpu = _Cpu()
        self.reserved = self.wasted = 0.0

    def add(self, job: JobState) -> None:
        self.states[job.state] += 1
        self.attempts += len(job.attempts)
        need = elapsed = None
        for attempt in job.attempts:
            if not (attempt.outcome and attempt.diagnosis):
                continue
            cause = attempt.diagnosis.cause
            seconds = max(0, attempt.ended_at - attempt.started_at) if attempt.started_at and attempt.ended_at else None
            if not cause:
                need, elapsed = self._add_peak(job, attempt, attempt.outcome), seconds
            # Else it was cancelled while queued.
            elif cause != "checkpointed" and (cause != "cancelled" or attempt.started_at):
                self.failures[cause] += 1
            if seconds is not None:
                self._add_run(attempt, attempt.outcome, cause, seconds)
        self.memory_needs.add(job, need)
        self.time_needs.add(job, elapsed)

    def _add_peak(self, job: JobState, success: AttemptState, outcome: Outcome) -> int | None:
        """Returns the peak, unless it is unknown or only shows the limit."""
        if not (peak := outcome.measured_peak_mb):
            return None
        self.peaks.append(peak)
        if limit := limit_reached(success):
            self.sufficed.append(limit)
            return None
        self.needs.append(need_of(job, success) or peak)
        return peak

    def _add_run(self, attempt: AttemptState, outcome: Outcome, cause: Cause | None, seconds: float) -> None:
        asked, granted = attempt.request, outcome.granted
        memory, cores = asked.memory_mb or granted.memory_mb, granted.cores or asked.cores
        self.requests["memory"].add(memory, asked.memory_mb, cause)
        self.requests["walltime"].add(asked.walltime_s or granted.walltime_s, asked.walltime_s, cause)
        self.requests["cores"].add(cores, asked.cores, cause)
        if memory:
            self.reserved += memory * seconds
            # All that a failed attempt reserved is waste. A success without a peak counts as none.
            self.wasted += (
                memory if cause not in (None, "checkpointed") else max(0, memory - (outcome.measured_peak_mb or memory))
            ) * seconds
        if not cause:  # Slurm may miss the CPU time of processes that it kills
            self.times.append(round(seconds, 3))
            if outcome.cpu_s is not None:
                self.cpu.add(outcome.cpu_s, seconds, cores)

    def report(self, tool: str | None) -> ToolReport:
        medians = {key: requests.median() for key, requests in self.requests.items()}
        memory = enough(self.needs[-PEAKS_KEPT:], self.sufficed[-PEAKS_KEPT:])
        walltime = _enough_time(max(self.times)) if self.times else None
        return ToolReport(
            tool=tool,
            jobs=self.states.total(),
            succeeded=self.states["succeeded"],
            failed=self.states["failed"],
            attempts=self.attempts,
            failures={cause: self.failures[cause] for cause in CAUSES if self.failures[cause]},
            requested_memory_mb=medians["memory"][0],
            peak_memory_mb=median_high(self.peaks) if self.peaks else None,
            max_peak_memory_mb=max(self.peaks, default=None),
            reserved_gb_hours=round(self.reserved / _GB_HOUR, 6),
            wasted_gb_hours=round(self.wasted / _GB_HOUR, 6),
            recommended_memory_mb=memory,
            peaks_at_limit=len(self.sufficed),
            jobs_needing_more_memory=self.memory_needs.over(memory),
            max_needed_memory_mb=self.memory_needs.most(),
            requested_walltime_s=medians["walltime"][0],
            elapsed_s=median_high(self.times) if self.times else None,
            max_elapsed_s=max(self.times, default=None),
            recommended_walltime_s=walltime,
            jobs_needing_more_time=self.time_needs.over(walltime),
            max_needed_walltime_s=self.time_needs.most(),
            cores=medians["cores"][0],
            used_cores=self.cpu.used_cores(),
            cpu_efficiency=self.cpu.efficiency(),
            filled_in=[key for key, (_, is_filled_in) in medians.items() if is_filled_in],
        )


def _enough_time(longest: float) -> int:
    """In whole minutes, as Slurm counts, and above an hour in steps of 15 minutes."""
    seconds = max(1, longest * TIME_HEADROOM)
    step = 60 if seconds <= 3600 else 900
    return math.ceil(seconds / step) * step


def by_tool(jobs: Iterable[JobState]) -> list[ToolReport]:
    """The most wasteful first."""
    tallies: dict[str | None, _Tally] = defaultdict(_Tally)
    for job in jobs:
        tallies[job.tool].add(job)
    return sorted((tally.report(tool) for tool, tally in tallies.items()), key=lambda each: -each.wasted_gb_hours)
