"""How an attempt ended, from up to three witnesses: the queue, accounting, and the attempt's own exit record."""

from asyncrunner.backends.base import Queued, Running, note_unknown
from asyncrunner.backends.shell.exit_record import NO_RECORD, ExitRecord
from asyncrunner.backends.slurm.output import CANNOT_OPEN_LOGS, Account, QueueRow, accounted_exit_code, exit_code_of
from asyncrunner.backends.slurm.script import FOLDER_NOT_SHARED
from asyncrunner.model.outcome import Cause, Certainty, Evidence, Outcome
from asyncrunner.model.resources import NOTHING, Resources

_CAUSE_OF_STATE: dict[str, Cause] = {
    "OUT_OF_MEMORY": "memory",
    "TIMEOUT": "walltime",
    "NODE_FAIL": "node_failure",
    "BOOT_FAIL": "node_failure",
    "PREEMPTED": "preempted",
    "CANCELLED": "cancelled",
    "DEADLINE": "rejected",  # it can no longer end by its --deadline, and more time would make that worse
}
_CERTAIN: Certainty = "certain"
_WAITING_STATES = frozenset(
    {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SPECIAL_EXIT", "RESV_DEL_HOLD", "EXPEDITING"}
    | {"REVOKED"}  # while the cluster of the federation that has taken the job does not answer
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


def needs_its_record(row: QueueRow | None, account: Account | None) -> bool:
    if account and account.steps_out_of_memory:
        return True
    if row:
        return row.state != "COMPLETED" or row.step_ran_out_of_memory
    return account is None or account.state != "COMPLETED" or bool(account.last_step_end)  # it may have been preempted


def could_not_open_logs(row: QueueRow | None, account: Account | None) -> bool:
    return row.wait_status == CANNOT_OPEN_LOGS if row else account is not None and account.exit_code == "0:53"


def is_false_start(row: QueueRow | None, account: Account | None, record: ExitRecord) -> bool:
    """The node could not use the batch's folder, so no command ran."""
    witness = row or account
    if witness is None or witness.state != "FAILED" or record.started_at is not None:
        return False
    return could_not_open_logs(row, account) or _exit_code("FAILED", row, account, record) == FOLDER_NOT_SHARED


def was_cancelled_at_launch(row: QueueRow | None, account: Account | None, record: ExitRecord) -> bool:
    """Whether Slurm cancelled the job at launch, as it does when a prolog fails and requeueing is off."""
    witness = row or account
    if witness is None or witness.state != "CANCELLED" or witness.node is None or record.started_at is not None:
        return False
    if account and (account.state_in_full not in ("CANCELLED", "CANCELLED by 0") or account.batch_exit_code):
        return False
    return not row.wait_status if row else account is not None and account.batch_exit_code == ""


def from_scheduler(
    label: str, row: QueueRow | None, account: Account | None, record: ExitRecord, node_trouble: str | None = None
) -> Outcome:
    """At least one of `row` and `account` is given, in a final state. The queue is the fresher of the two.

    `node_trouble` is why its node is drained, if it was cancelled at launch.
    """
    witness = row or account
    assert witness
    if account and account.state != witness.state:
        account = None
    if record is NO_RECORD and witness.node and not (needs_its_record(row, account) or (row and row.preempted_at)):
        return Outcome(  # a plain success, as most are
            exit_code=0,
            started_at=witness.start,
            ended_at=witness.end,
            node=witness.node,
            peak_memory_mb=account.peak_mb if account else None,
            cpu_s=account.cpu_s if account else None,
            granted=witness.granted,
        )
    state = account.state_in_full if account else witness.state
    evidence = [Evidence("sacct" if account else "squeue", f"job {label} {state}")]
    cause, certainty = _CAUSE_OF_STATE.get(witness.state), _CERTAIN
    if cause in (None, "memory") and (steps := _steps_out_of_memory(row, account)):
        evidence = [*evidence, *steps] if cause is None else evidence
        cause = "memory"
    if cause is None and _was_preempted(row, account, record):
        cause = "preempted"
        evidence.insert(0, Evidence("squeue", "it has a PreemptTime, and ended within its grace time"))
    elif cause is None and record.signalled and record.status == 0:
        cause, certainty = "cancelled", "probable"
        evidence.insert(0, Evidence("exit record", "it was sent SIGTERM, and only then exited 0"))
    elif was_cancelled_at_launch(row, account, record) and (node_trouble or state.endswith(" by 0")):
        cause, certainty = "node_failure", _CERTAIN if node_trouble else "probable"
        told = f"node {witness.node} is out of service: {node_trouble}"
        evidence.insert(
            0, Evidence("slurm", told if node_trouble else "its script never started, as after a bad prolog")
        )
    exit_code = _exit_code(witness.state, row, account, record)
    if cause is None and witness.state == "FAILED" and not exit_code:
        cause = "error"
    started = witness.node is not None and cause != "rejected"
    outcome = Outcome(
        cause=cause,
        certainty=certainty,
        evidence=(*evidence, *record.evidence) if cause or exit_code else (),
        exit_code=exit_code if started else None,
        started=started,
        started_at=witness.start if started else None,
        ended_at=witness.end,
        node=witness.node,
        peak_memory_mb=account.peak_mb if account else None,
        cpu_s=account.cpu_s if account else None,
        granted=witness.granted,
    )
    return record.after_warning(record.correct(record.add_codes_to(outcome)))


def false_start(outcome: Outcome) -> Outcome:
    why = f"node {outcome.node} cannot use the job's folder in `workdir`; is that writable, and on a shared disk?"
    return Outcome(
        cause="rejected", evidence=(Evidence("slurm", why), *outcome.evidence), started=False, node=outcome.node
    )


def cancelled_unseen() -> Outcome:
    why = "it left the queue without starting while the rest of its array is known, as after `scancel`"
    return Outcome(cause="cancelled", certainty="probable", evidence=(Evidence("slurm", why),), started=False)


def from_record(record: ExitRecord, granted: Resources | None) -> Outcome:
    """For an attempt that Slurm has forgotten. `granted` is known if it was last seen with a node."""
    cause: Cause | None = None
    if record.status is None:
        cause, text = "lost", "it is in neither the queue nor accounting, and it recorded no exit"
    elif record.preempted_at:
        cause, text = "preempted", "it had a PreemptTime, and ended within its grace time"
    elif record.signalled:
        cause, text = "cancelled", "it was sent SIGTERM"
    else:
        text = f"exit code {record.status}"
    outcome = Outcome(
        cause=cause,
        certainty="probable" if cause == "cancelled" else "certain",
        evidence=(Evidence("slurm" if cause == "lost" else "exit record", text), *record.evidence),
        exit_code=record.status,
        witnessed=False,
        started=record.started_at is not None or granted is not None,
        started_at=record.started_at,
        ended_at=record.ended_at,
        node=record.node,
        granted=granted or NOTHING,
    )
    return record.after_warning(record.add_codes_to(outcome))


def after_a_crash(record: ExitRecord) -> Outcome:
    """For an attempt whose release a crashed controller has forgotten, along with any start."""
    loss = Outcome(
        cause="node_failure",
        evidence=(Evidence("slurm", "the controller has restarted, and forgotten that the job was released"),),
        started=record.started_at is not None,
        started_at=record.started_at,
        node=record.node,
    )
    return record.after_warning(record.despite(record.add_codes_to(loss)))


def _was_preempted(row: QueueRow | None, account: Account | None, record: ExitRecord) -> bool:
    """As the grace time begins, Slurm signals the job's steps. One that had none running was left to finish."""
    if not (since := (row and row.preempted_at) or record.preempted_at):
        return False
    knows_steps = account is not None and account.batch_exit_code is not None
    return record.signalled or not knows_steps or (account is not None and account.last_step_end >= since - 1)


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
