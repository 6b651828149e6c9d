"""What users are told: snapshots that stay the same when the stored form changes."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from asyncrunner.model.errors import InputError
from asyncrunner.model.log_files import log_path
from asyncrunner.model.open_ended import Open
from asyncrunner.model.outcome import Cause, Certainty, Decision, Diagnosis, Evidence, Outcome
from asyncrunner.model.resources import NOTHING, Resources, excess
from asyncrunner.model.spec import Job, copy_of
from asyncrunner.model.state import AttemptState, JobState, State

LARGEST_PAGE = 1000
_NO_OUTCOME, _NO_DIAGNOSIS = Outcome(), Diagnosis()


class AttemptRecord(Struct, frozen=True, kw_only=True, gc=False):
    """One attempt of a job: its request, where it ran, how it ended and why.

    Times are seconds since the epoch, `_mb` is MiB, and None means unknown. `cause` is None unless the attempt failed.
    `external_id` is the scheduler's id, and `stdout` and `stderr` are paths on the backend's file system.
    """

    number: int
    destination: str
    backend: str
    handler: str | None
    external_id: str | None
    cluster: str | None
    cores: int | None
    memory_mb: int | None
    walltime_s: int | None
    disk_mb: int | None
    gpus: int | None
    sized_by: str | None
    node: str | None
    restarts: int
    queued_at: float | None
    started_at: float | None
    ended_at: float | None
    exit_code: int | None
    exit_codes: list[int]
    peak_memory_mb: int | None
    cause: Open[Cause] | None
    certainty: Open[Certainty] | None
    evidence: list[Evidence]
    decision: Decision | None
    stdout: str | None
    stderr: str | None
    error_line: str | None = None
    cpu_s: float | None = None
    granted: Resources = NOTHING  # what the scheduler says that it gave, which includes its own defaults
    command: str | list[str] | None = None  # only if the job has since been given another
    bundle: str | None = None  # the id of the scheduler job in which it ran, if it shared one


class JobRecord(Struct, frozen=True, kw_only=True, gc=False):
    """A snapshot of a job and its attempts. `job` is what was submitted, and `reason` says why it waits or failed."""

    name: str
    tool: str | None
    state: Open[State]
    reason: str | None
    backend: str | None
    handler: str | None
    submitted_at: float
    adopted: bool
    job: Job
    attempts: list[AttemptRecord]


class Submission(Struct, frozen=True, kw_only=True):
    """What a scheduler still knows about how a job was submitted without asyncrunner."""

    problem: str | None = None  # why it cannot be run again
    rescued_by: str | None = None  # a description of the job that has already rerun it
    is_here: bool = True  # the scheduler is reached without SSH
    line: str = ""  # on Slurm: the sbatch command line, without its quotes
    script: bytes | None = None  # Slurm's copy of the script
    script_from: Literal["controller", "accounting"] | None = None
    path: str | None = None  # of the script or program, if the scheduler says
    files: dict[str, "FileNow"] = {}  # files that may be the script or program, by path
    job: Job | None = None  # on HTCondor: the job, rebuilt from its ClassAd


class FileNow(Struct, frozen=True, kw_only=True):
    """A file on the submit host as it is now, which may not be as it was at the submission."""

    changed_at: int
    text: bytes = b""  # if it is a script


class Route(Struct, frozen=True, kw_only=True):
    """A destination to which a job's first attempt may go. `backend` is None if a resolver will choose it."""

    destination: str
    backend: str | None = None
    backend_type: str | None = None
    address: str | None = None  # in words, if the backend is not on this machine
    request: Resources  # before any adjustment from the tool's history
    limits: Resources = NOTHING
    params: dict[str, Any] = {}
    is_bundled: bool = False


class JobPage(Struct, frozen=True, kw_only=True):
    """One page of jobs. `next` is the `cursor` for the following page, or None on the last."""

    jobs: list[JobRecord]
    next: str | None


class FailureCount(Struct, frozen=True, kw_only=True):
    """The number of attempts that failed with one cause, in the period that begins at `start`."""

    start: float
    cause: Open[Cause]
    count: int


class FailureGroup(Struct, frozen=True, kw_only=True):
    """Jobs that failed the same way. `jobs` has their names, and `message` has a `*` where their error lines differ."""

    count: int
    cause: Open[Cause] | None
    message: str
    jobs: list[str]


class ToolProgress(Struct, frozen=True, kw_only=True):
    """One tool's jobs, counted by state. `typical_s` is the median running time of its latest successes."""

    tool: str | None
    counts: dict[Open[State], int]
    typical_s: float | None
    longest_running_s: float | None


class Overview(Struct, frozen=True, kw_only=True):
    """The progress of all jobs. `seconds_left` is an estimate, or None if there is no basis for one yet.

    `queued_by_reason` and `waiting_by_reason` count jobs by reason, among the first 2,000 in each state.
    """

    seconds_left: float | None
    tools: list[ToolProgress]
    queued_by_reason: dict[str, int]  # the scheduler's reasons
    waiting_by_reason: dict[str, int]  # asyncrunner's reasons


class Event(Struct, frozen=True, kw_only=True):
    """A job changed state, or one of its attempts ended, in which case `cause` is set if it failed."""

    id: int
    time: float
    name: str
    state: Open[State]
    attempt: int
    cause: Open[Cause] | None
    reason: str | None


class BadNode(Struct, frozen=True, kw_only=True):
    """A node that is avoided until `until`, because `failed_jobs` jobs failed there while similar ones succeeded."""

    name: str
    since: float
    until: float
    failed_jobs: int


class BackendHealth(Struct, frozen=True, kw_only=True):
    """Whether a backend works. `problem` is None while it does, and `since` is when the problem began.

    `needs_repair` means that the problem will not go away by itself. `needs_login` means that it will once you have
    logged in, as `problem` explains.
    """

    name: str
    problem: str | None = None
    since: float | None = None
    needs_repair: bool = False
    handler: str | None = None  # each handler reports its own view of a backend
    bad_nodes: list[BadNode] = []
    needs_login: bool = False


class ToolReport(Struct, frozen=True, kw_only=True):
    """What one tool's jobs requested and used. `tool` is None for the jobs that have no tool.

    Requests, peaks and times are medians unless they are named `max_`. A GB is 2**30 bytes.
    """

    tool: str | None
    jobs: int
    succeeded: int
    failed: int
    attempts: int
    failures: dict[Open[Cause], int]
    requested_memory_mb: int | None
    peak_memory_mb: int | None
    max_peak_memory_mb: int | None
    reserved_gb_hours: float
    wasted_gb_hours: float
    recommended_memory_mb: int | None
    peaks_at_limit: int = 0  # successes that peaked at their limit, which page cache may explain
    jobs_needing_more_memory: int = 0  # than is recommended
    max_needed_memory_mb: int | None = None  # a peak, or a size at which a job ran out
    requested_walltime_s: int | None = None
    elapsed_s: float | None = None
    max_elapsed_s: float | None = None
    recommended_walltime_s: int | None = None
    jobs_needing_more_time: int = 0
    max_needed_walltime_s: int | None = None
    cores: int | None = None  # as allocated, or else as requested
    used_cores: float | None = None  # CPU time over running time
    cpu_efficiency: float | None = None  # as in seff, but from 0 to 1
    filled_in: list[str] = []  # which of memory, walltime and cores were the scheduler's defaults


class Problem(Struct, frozen=True, kw_only=True):
    """One finding of `check_config`. An error stops the config from loading or a backend from working."""

    severity: Literal["error", "warning"]
    file: str
    line: int | None
    message: str


class ConfigReport(Struct, frozen=True, kw_only=True):
    """The result of `check_config`: how many destinations and rules the config has, and its problems."""

    destinations: int
    rules: int
    problems: list[Problem]
    default_rules: int = 0  # not among `rules`. They apply where a destination has no `resubmit`
    steps_passed: dict[str, list[str]] = {}  # with `connect`: the tests that each backend passed


def check_within_limits(request: Resources, routes: Sequence[Route]) -> None:
    """Raises InputError if the request is over the limits of every route."""
    if routes and all(excess(request, route.limits) for route in routes):
        raise InputError(
            f"{excess(request, routes[0].limits)} on destination {routes[0].destination!r}; "
            "ask for less, or raise its `limits` in the config"
        )


def record_of(job: JobState) -> JobRecord:
    placement = job.plan.placement
    return JobRecord(
        name=job.name,
        tool=job.spec.tool,
        state=job.state,
        reason=job.reason,
        backend=placement.destination.backend if placement else None,
        handler=job.handler,
        submitted_at=job.submitted_at,
        adopted=job.adopted,
        job=copy_of(job.spec),
        attempts=[_attempt_record(job, attempt) for attempt in job.attempts],
    )


def _attempt_record(job: JobState, attempt: AttemptState) -> AttemptRecord:
    outcome, diagnosis = attempt.outcome or _NO_OUTCOME, attempt.diagnosis or _NO_DIAGNOSIS
    return AttemptRecord(
        number=attempt.number,
        destination=attempt.placement.destination.name,
        backend=attempt.placement.destination.backend,
        handler=attempt.handler,
        external_id=attempt.external_id,
        cluster=attempt.cluster,
        cores=attempt.request.cores,
        memory_mb=attempt.request.memory_mb,
        walltime_s=attempt.request.walltime_s,
        disk_mb=attempt.request.disk_mb,
        gpus=attempt.request.gpus,
        sized_by=attempt.sized_by,
        node=attempt.node,
        restarts=attempt.restarts,
        queued_at=attempt.queued_at,
        started_at=attempt.started_at,
        ended_at=attempt.ended_at,
        exit_code=outcome.exit_code,
        exit_codes=outcome.exit_codes,
        peak_memory_mb=outcome.peak_memory_mb,
        cause=diagnosis.cause,
        certainty=diagnosis.certainty,
        evidence=list(diagnosis.evidence),
        decision=attempt.decision,
        stdout=log_path(job, attempt, "stdout"),
        stderr=log_path(job, attempt, "stderr"),
        error_line=diagnosis.error_line,
        cpu_s=outcome.cpu_s,
        granted=outcome.granted,
        command=attempt.command and attempt.command[:],
        bundle=attempt.bundle,
    )
