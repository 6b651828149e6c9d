"""How an attempt ended, from up to three witnesses: the queue, accounting, and the attempt's own exit record."""

import re

from asyncrunner.backends.base import Queued, Running, note_unknown
from asyncrunner.backends.script import ExitRecord
from asyncrunner.backends.slurm.output import Account, QueueRow, accounted_exit_code, exit_code_of
from asyncrunner.model.outcome import Cause, Evidence, Outcome
from asyncrunner.model.resources import NOTHING

_CAUSE_OF_STATE: dict[str, Cause] = {
    "OUT_OF_MEMORY": "memory",
    "TIMEOUT": "walltime",
    "NODE_FAIL": "node_failure",
    "BOOT_FAIL": "node_failure",
    "PREEMPTED": "preempted",
    "CANCELLED": "cancelled",
    "DEADLINE": "rejected",  # it can no longer end by its --deadline, and more time would make that worse
}
_CANNOT_OPEN_LOGS = 4021  # shown as 0:53
_HOPELESS = re.compile(
    r"PartitionTimeLimit|MaxMemPerLimit|PartitionConfig|PartitionNodeLimit|DependencyNeverSatisfied|BadConstraints|"
    r"(QOS|Assoc)Max\w+Per(Job|Node)(Limit)?|QOSMin\w+"
)
_WAITING_STATES = frozenset(
    {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SPECIAL_EXIT", "RESV_DEL_HOLD", "EXPEDITING"}
)
_STARTED_STATES = frozenset({"RUNNING", "COMPLETING", "SUSPENDED", "STOPPED", "SIGNALING", "STAGE_OUT", "RESIZING"})


def progress(row: QueueRow) -> Queued | Running:
    """For a row that is not final."""
    if row.state in _STARTED_STATES:
        return Running(row.start, row.node, row.restarts)
    if row.state not in _WAITING_STATES:
        note_unknown(f"Slurm shows a job in the unknown state {row.state!r}")
    reason = None if row.reason in ("None", "") else row.reason
    return Queued(reason if row.state == "PENDING" else row.state, row.restarts)


def seems_hopeless(row: QueueRow) -> bool:
    return row.state == "PENDING" and bool(_HOPELESS.fullmatch(row.reason))


def why_hopeless(row: QueueRow) -> str:
    # sbatch itself refuses such a job, unless it is held.
    gloss = " (no node has what it asks for)" if row.reason == "BadConstraints" else ""
    return f"it can never start in partition {row.partition}: {row.reason}{gloss}"


def is_plain_success(row: QueueRow | None, account: Account | None) -> bool:
    witness = row or account
    return witness is not None and witness.state == "COMPLETED" and not _steps_out_of_memory(row, account)


def from_scheduler(label: str, row: QueueRow | None, account: Account | None, record: ExitRecord) -> Outcome:
    """At least one of `row` and `account` is given, in a final state. The queue is the fresher of the two."""
    witness = row or account
    assert witness
    if account and account.state != witness.state:
        account = None
    state = account.state_in_full if account else witness.state
    evidence = [Evidence("sacct" if account else "squeue", f"job {label} {state}")]
    cause = _CAUSE_OF_STATE.get(witness.state)
    if cause in (None, "memory") and (steps := _steps_out_of_memory(row, account)):
        evidence = [*evidence, *steps] if cause is None else evidence
        cause = "memory"
    launch_failed = row.wait_status == _CANNOT_OPEN_LOGS if row else account is not None and account.exit_code == "0:53"
    if cause is None and launch_failed and record.started_at is None:
        cause = "rejected"
        evidence.insert(0, Evidence("slurm", "the node cannot write the job's logs; is their folder on a shared disk?"))
    exit_code = _exit_code(witness.state, row, account, record)
    if cause is None and witness.state == "FAILED" and not exit_code:
        cause = "error"
    started = witness.node is not None and cause != "rejected"
    outcome = Outcome(
        cause=cause,
        evidence=(*evidence, *record.evidence) if cause or exit_code else (),
        exit_code=exit_code if started else None,
        reported_codes=record.codes,
        started=started,
        started_at=witness.start if started else None,
        ended_at=witness.end,
        node=witness.node,
        peak_memory_mb=account.peak_mb if account else None,
        granted=witness.granted,
    )
    return record.correct(outcome)


def from_record(record: ExitRecord, last_seen: QueueRow | None) -> Outcome:
    """For an attempt that Slurm has forgotten."""
    cause: Cause | None = None
    if record.status is None:
        cause, text = "lost", "it is in neither the queue nor accounting, and it recorded no exit"
    elif record.signalled:
        cause, text = "cancelled", "it was sent SIGTERM"
    else:
        text = f"exit code {record.status}"
    return Outcome(
        cause=cause,
        certainty="probable" if cause == "cancelled" else "certain",
        evidence=(Evidence("slurm" if cause == "lost" else "exit record", text), *record.evidence),
        exit_code=record.status,
        reported_codes=record.codes,
        witnessed=False,
        started=record.started_at is not None or (last_seen is not None and last_seen.node is not None),
        started_at=record.started_at,
        ended_at=record.ended_at,
        node=record.node,
        granted=last_seen.granted if last_seen else NOTHING,
    )


def after_a_crash(record: ExitRecord) -> Outcome:
    """For an attempt whose release the controller has forgotten, and so its start if it had one."""
    loss = Outcome(
        cause="node_failure",
        evidence=(Evidence("slurm", "the controller has restarted, and forgotten that the job was released"),),
        reported_codes=record.codes,
        started=record.started_at is not None,
        started_at=record.started_at,
        node=record.node,
    )
    return record.despite(loss)


def _steps_out_of_memory(row: QueueRow | None, account: Account | None) -> list[Evidence]:
    if account and account.steps_out_of_memory:
        return [Evidence("sacct", f"step {step} OUT_OF_MEMORY") for step in account.steps_out_of_memory[:3]]
    if row and row.step_ran_out_of_memory:
        return [Evidence("squeue", "a step ran out of memory (DerivedExitCode 0:125)")]
    return []


def _exit_code(state: str, row: QueueRow | None, account: Account | None, record: ExitRecord) -> int | None:
    if state == "COMPLETED":
        return 0
    if record.status is not None:
        return record.status
    code = exit_code_of(row.wait_status) if row else accounted_exit_code(account) if account else None
    return code or None  # a job that Slurm ended shows 0:0
