"""How far a run has come, and how long the rest will take, from its counts and a sample of its jobs."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean, median

from msgspec import Struct

from asyncrunner.model.records import Overview, ToolProgress
from asyncrunner.model.state import LIVE_STATES, JobState, State, Step

Counts = Mapping[str | None, dict[State, int]]  # by tool


class Seen(Struct, frozen=True, gc=False):
    """What the forecast needs of a job."""

    tool: str | None
    state: State
    reason: str | None
    submitted_at: float
    started_at: float | None
    ended_at: float | None

    @classmethod
    def of(cls, job: JobState) -> "Seen":
        attempt = job.attempt if job.attempts and job.state in ("running", "succeeded") else None
        times = (attempt.started_at, attempt.ended_at) if attempt else (None, None)
        reason = job.reason or ("waiting for a slot under `max_active`" if job.step is Step.DISPATCH else None)
        return cls(job.tool, job.state, reason, job.submitted_at, *times)


def overview(counts: Counts, sample: Sequence[Seen], earlier: Sequence[Seen], now: float, is_watched: bool) -> Overview:
    """`sample` has the first jobs of each live state and the last successes; `earlier` has those of other tools."""
    took: dict[str | None, list[float]] = defaultdict(list)
    so_far: dict[str | None, list[float]] = defaultdict(list)
    for job in (*sample, *earlier):
        if job.started_at:
            (so_far if job.state == "running" else took)[job.tool].append(
                max(0, (job.ended_at or now) - job.started_at)
            )
    tools = [
        ToolProgress(
            tool=tool,
            counts=counts[tool],
            typical_s=median(took[tool]) if took[tool] else None,
            longest_running_s=max(so_far[tool], default=None),
        )
        for tool in sorted(counts, key=lambda tool: (tool is None, tool))
    ]
    return Overview(
        seconds_left=_seconds_left(counts, took, so_far, _at_once(counts, sample, now)) if is_watched else None,
        tools=tools,
        queued_by_reason=_reasons(sample, "queued"),
        waiting_by_reason=_reasons(sample, "waiting"),
    )


def _reasons(sample: Sequence[Seen], state: State) -> dict[str, int]:
    return dict(Counter(job.reason for job in sample if job.state == state and job.reason).most_common(10))


def _seconds_left(
    counts: Counts, took: Mapping[str | None, list[float]], so_far: Mapping[str | None, list[float]], at_once: float
) -> float | None:
    """The work that is left, at the recent pace. It cannot be less than what the last job needs."""
    unfinished = {tool: count for tool, each in counts.items() if (count := sum(each[state] for state in LIVE_STATES))}
    timed = [tool for tool in unfinished if took[tool]]
    untimed = sum(count for tool, count in unfinished.items() if not took[tool])
    # A few jobs of which nothing is known yet, such as a final merge, are left out.
    if unfinished and (not (timed and at_once) or 10 * untimed > sum(sum(each.values()) for each in counts.values())):
        return None
    work, longest = 0.0, 0.0
    for tool in timed:
        of_tool = counts[tool]
        unstarted = of_tool["waiting"] + of_tool["queued"]
        rests = [_rest(seconds, took[tool]) for seconds in so_far[tool]] or [0]
        work += unstarted * fmean(took[tool]) + of_tool["running"] * fmean(rests)
        longest = max(longest, *rests, fmean(took[tool]) if unstarted else 0)
    return work and max(work / at_once, longest)


def _rest(seconds: float, took: Sequence[float]) -> float:
    """Seconds left for a running job, judged by those that ran longer. If none did, it is taken to be half way."""
    longer = [each for each in took[:100] if each > seconds]
    return fmean(longer) - seconds if longer else seconds


def _at_once(counts: Counts, sample: Sequence[Seen], now: float) -> float:
    """The mean number of jobs that have been running of late. Time that is lost between jobs lowers it."""
    running = [job.started_at for job in sample if job.state == "running" and job.started_at]
    ended = [
        (job.started_at, job.ended_at) for job in sample if job.state == "succeeded" and job.started_at and job.ended_at
    ]
    # Leave out the time before this run began, and any time whose jobs are not in the sample.
    began = min((job.submitted_at for job in sample if job.state != "succeeded"), default=now)
    began = min((start for start in (*running, *(start for start, _ in ended)) if start >= began), default=now)
    since = max(began, min((end for _, end in ended), default=now))
    all_running = sum(each["running"] for each in counts.values())
    if since >= now:
        return all_running
    busy = sum(max(0, end - max(start, since)) for start, end in ended)
    busy += all_running * fmean([max(0, now - max(start, since)) for start in running] or [0])
    return busy / (now - since)
