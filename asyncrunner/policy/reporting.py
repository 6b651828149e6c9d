"""Sums jobs up by tool."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import median_high

from asyncrunner.model.outcome import CAUSES, Cause
from asyncrunner.model.records import ToolReport
from asyncrunner.model.state import AttemptState, JobState, State
from asyncrunner.policy.learning import PEAKS_KEPT, enough, limit_reached, need_of

_GB_HOUR = 1024 * 3600  # in MiB seconds


class _Tally:
    def __init__(self) -> None:
        self.states: Counter[State] = Counter()
        self.failures: Counter[Cause] = Counter()
        self.attempts = 0
        self.requests: list[int] = []  # of the attempts that succeeded
        self.other_requests: list[int] = []
        self.peaks: list[int] = []
        self.needs: list[int] = []
        self.sufficed: list[int] = []  # the limits of those that peaked at theirs
        self.reserved = self.wasted = 0.0

    def add(self, job: JobState, attempt: AttemptState) -> None:
        self.attempts += 1
        if not (attempt.outcome and attempt.diagnosis):
            return
        cause, request = attempt.diagnosis.cause, attempt.request.memory_mb or attempt.outcome.granted.memory_mb
        peak = None if cause else attempt.outcome.measured_peak_mb
        if cause and (cause != "cancelled" or attempt.started_at):  # one that was taken back has not failed
            self.failures[cause] += 1
        if peak:
            self.peaks.append(peak)
            if limit := limit_reached(attempt):
                self.sufficed.append(limit)
            else:
                self.needs.append(need_of(job, attempt) or peak)
        if request and attempt.started_at and attempt.ended_at:
            seconds = max(0, attempt.ended_at - attempt.started_at)
            (self.other_requests if cause else self.requests).append(request)
            self.reserved += request * seconds
            # All that a failed attempt held is waste. Without a peak, none is known of a success.
            self.wasted += (request if cause else max(0, request - (peak or request))) * seconds

    def report(self, tool: str | None) -> ToolReport:
        requests = self.requests or self.other_requests
        return ToolReport(
            tool=tool,
            jobs=self.states.total(),
            succeeded=self.states["succeeded"],
            failed=self.states["failed"],
            attempts=self.attempts,
            failures={cause: self.failures[cause] for cause in CAUSES if self.failures[cause]},
            requested_memory_mb=median_high(requests) if requests else None,
            peak_memory_mb=median_high(self.peaks) if self.peaks else None,
            max_peak_memory_mb=max(self.peaks, default=None),
            reserved_gb_hours=round(self.reserved / _GB_HOUR, 6),
            wasted_gb_hours=round(self.wasted / _GB_HOUR, 6),
            recommended_memory_mb=enough(self.needs[-PEAKS_KEPT:], self.sufficed[-PEAKS_KEPT:]),
            peaks_at_limit=len(self.sufficed),
        )


def by_tool(jobs: Iterable[JobState]) -> list[ToolReport]:
    """The most wasteful first."""
    tallies: dict[str | None, _Tally] = defaultdict(_Tally)
    for job in jobs:
        tally = tallies[job.tool]
        tally.states[job.state] += 1
        for attempt in job.attempts:
            tally.add(job, attempt)
    return sorted((tally.report(tool) for tool, tally in tallies.items()), key=lambda each: -each.wasted_gb_hours)
