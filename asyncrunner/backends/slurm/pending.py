"""Telling a pending job that can never start from one that waits its turn."""

import re

from asyncrunner.backends.slurm.limits import Limits, Request
from asyncrunner.backends.slurm.output import QueueRow
from asyncrunner.model.outcome import Outcome, refusal
from asyncrunner.model.units import format_duration

# How many seconds a reason must last before it is believed.
NEVER_STARTS = 10
NEVER_STARTS_ANYWHERE = 600  # with several partitions, the reason is that of whichever was tried last

_HOPELESS = re.compile(
    r"PartitionTimeLimit|MaxMemPerLimit|PartitionConfig|DependencyNeverSatisfied|BadConstraints|"
    r"(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?|QOSMin\w+|(QOS|Account)NotAllowed|Job's \w+ not permitted to use .*"
)
_PER_USER = re.compile(r"(QOS)?Max\w+PerUser(Limit)?|AssocMaxJobsLimit")
_SHARED_WITH_OTHERS = re.compile(r"(QOS|Assoc)Grp\w+|Max\w+PerAccount")
_UNTIL_SOMEONE_ACTS = ("InvalidAccount", "InvalidQOS", "ReservationDeleted", "ReservationInvalid")


def is_hopeless(row: QueueRow) -> bool:
    """Whether the pending reason alone shows that the job can never start."""
    return row.state == "PENDING" and bool(_HOPELESS.fullmatch(row.reason))


def is_doubtful(row: QueueRow) -> bool:
    """Newer versions give no reason at all for a job whose account its partition does not permit."""
    return row.state == "PENDING" and (
        row.reason in ("None", "PartitionNodeLimit", *_UNTIL_SOMEONE_ACTS)
        or any(pattern.fullmatch(row.reason) for pattern in (_HOPELESS, _PER_USER, _SHARED_WITH_OTHERS))
    )


def patience(row: QueueRow) -> float:
    return NEVER_STARTS_ANYWHERE if "," in row.partition else NEVER_STARTS


def why_hopeless(row: QueueRow, detail: str | None = None) -> str:
    # sbatch itself refuses such a job, unless it is held.
    detail = "no node has what it asks for" if row.reason == "BadConstraints" else detail
    reason = detail if row.reason == "None" else f"{row.reason} ({detail})" if detail else row.reason
    return f"it can never start in partition {row.partition}: {reason}"


def rejection(row: QueueRow, limits: Limits, waited: float, idle: float, reject_after: float | None) -> Outcome | None:
    """`waited` is how long the doubtful row has had its reason, and `idle` how long no job of the user has run."""
    request = Request(row.partition, row.account, row.qos)
    if (detail := _proof(row, request, limits)) or is_hopeless(row):
        return refusal("squeue", why_hopeless(row, detail), limits.most(request, row.nodes))
    if _PER_USER.fullmatch(row.reason):
        waited = min(waited, idle)
    # Without accounting, some versions show InvalidAccount for jobs that then run.
    elif row.reason not in _UNTIL_SOMEONE_ACTS or (row.reason == "InvalidAccount" and row.account in ("", "(null)")):
        return None
    if reject_after and waited >= reject_after:
        return refusal("squeue", f"it could not start within {format_duration(reject_after)}: {row.reason}")
    return None


def _proof(row: QueueRow, request: Request, limits: Limits) -> str | None:
    """What in the limits shows that the job can never start. Slurm gives the same reasons to jobs that only wait."""
    match row.reason:
        case "None":
            return limits.why_forbidden(request)
        case "PartitionNodeLimit" if limits.never_has_nodes(request, row.nodes):
            return f"it asks for {row.nodes} nodes"
        case "InvalidAccount" if limits.lacks_account(request):
            return f"the user is not in account {row.account}"
        case "InvalidQOS" if limits.lacks_qos(request):
            return f"the user may not use QOS {row.qos}"
    if _PER_USER.fullmatch(row.reason) or _SHARED_WITH_OTHERS.fullmatch(row.reason):
        return limits.exceeded_alone(request, row.tres)
    return None
