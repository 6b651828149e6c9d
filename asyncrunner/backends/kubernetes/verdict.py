"""What a Pod's status means. The Job's own reason is nearly always BackoffLimitExceeded, whatever happened."""

import math
import re
from datetime import datetime

from asyncrunner.backends.base import Queued, Running, note_unknown
from asyncrunner.backends.kubernetes.objects import CONTAINER, ContainerStatus, Job, Pod, Stage, resources_of
from asyncrunner.backends.shell.exit_record import parse_record
from asyncrunner.model.outcome import Cause, Certainty, Evidence, Outcome

_NODE_TROUBLES = re.compile(r"DeletionByTaintManager|DeletionByPodGC|NodeLost|(Node)?Shutdown|Terminated")
_OVER_ITS_DISK = re.compile(r"ephemeral (local )?storage (usage exceeds|limit)|Usage of EmptyDir", re.I)
_PRESSURE = re.compile(r"low on resource: (memory|ephemeral-storage)\b.*(larger consumption|exceeds its request)", re.S)
_OUR_WORDS = re.compile(r"(?:[-\d\s,:]|(?:pipeline|peak|cpu)=|checkpoint|stalled)+")
_ROUTINE_WAITS = ("", "ContainerCreating", "PodInitializing")
_PHASES = ("", "Pending", "Running", "Succeeded", "Failed", "Unknown")
_COUNTED_BY_JOB = "batch.kubernetes.io/job-tracking"  # a finalizer


def has_ended(pod: Pod) -> bool:
    """Waits for the phase, which trails the container and may bring the reason. A sidecar can keep it from coming."""
    has_sidecars = len(pod.status.container_statuses) > 1
    return pod.status.phase in ("Succeeded", "Failed") or (has_sidecars and has_ended_by_itself(pod, CONTAINER))


def has_ended_by_itself(pod: Pod, container: str) -> bool:
    """Whether the container exited on its own. If the Pod is being stopped, only its last status will say why."""
    end = pod.status_of(container).state.terminated
    return end is not None and not pod.metadata.deletion_timestamp and not _was_overdue(pod, end)


def is_withdrawn(pod: Pod) -> bool:
    """Whether it was stopped, and its Job will not count it: so the Job was suspended, or else deleted.

    The Job controller takes its finalizer off a Pod before deleting it. A Pod that others delete keeps it to its end.
    """
    is_let_go = pod.metadata.deletion_timestamp is not None and _COUNTED_BY_JOB not in pod.metadata.finalizers
    return is_let_go and of_pod(pod).cause == "cancelled"


def progress(pod: Pod, container: str = CONTAINER) -> Queued | Running:
    """The state of a Pod that has not ended. `Queued` has a reason only if something keeps the Pod from starting."""
    main = pod.status_of(container)
    if pod.status.phase not in _PHASES:
        note_unknown(f"Kubernetes shows a Pod in the unknown phase {pod.status.phase!r}")
    if stage := main.state.running or main.state.terminated:
        return Running(_seconds(stage.started_at), pod.spec.node_name or None, main.restart_count)
    if unscheduled := pod.status.condition("PodScheduled", "False"):
        return Queued(told(unscheduled.reason, unscheduled.message))
    for each in (*pod.status.init_container_statuses, main):
        if (waiting := each.state.waiting) and waiting.reason not in _ROUTINE_WAITS:
            return Queued(told(waiting.reason, waiting.message), main.restart_count)
    return Queued()


def of_pod(pod: Pod, obstacle: str | None = None, container: str = CONTAINER) -> Outcome:
    """For a Pod as it was first seen ended or gone. `obstacle` is what last kept it from starting."""
    main = pod.status_of(container)
    end = main.state.terminated or main.last_state.terminated or Stage()
    since = _seconds(end.started_at or (main.state.running or main.last_state.running or end).started_at)
    started = since is not None or bool(end.exit_code is not None and end.reason in ("Completed", "Error", "OOMKilled"))
    obstacle = obstacle or _last_wait(main)
    cause, certainty, text = _from_outside(pod, end, started, obstacle) or _from_container(pod, end)
    exit_code = None if end.reason == "ContainerStatusUnknown" else end.exit_code
    # The runtime's own messages come in the same field as the codes that the job wrote.
    codes = end.message if _OUR_WORDS.fullmatch(end.message) else ""
    usage = re.search(r" peak=(\d{0,18}) cpu=(\d{0,22})\n", end.message)
    outcome = Outcome(
        cause=cause,
        certainty=certainty,
        evidence=(Evidence("pod", text),) if text else (),
        exit_code=exit_code,
        peak_memory_mb=math.ceil(int(usage[1]) / 2**20) if usage and usage[1] else None,
        cpu_s=int(usage[2]) / 1e9 if usage and usage[2] else None,
        started=started,
        started_at=since,
        ended_at=_seconds(end.finished_at),
        node=pod.spec.node_name or None,
        granted=resources_of(pod.spec.container(container), pod.spec.active_deadline_seconds),
    )
    return parse_record("", codes).add_codes_to(outcome)


def of_job(job: Job) -> Outcome | None:
    """For a Job whose Pod went unseen. None while it has not ended."""
    if job.status.condition("Complete"):
        return Outcome(exit_code=0, evidence=(Evidence("job", "Complete; its Pod was gone before it could be read"),))
    if not (failed := job.status.condition("Failed")):
        return None
    said = told(failed.reason, failed.message)
    if failed.reason == "DeadlineExceeded":
        return Outcome(cause="walltime", evidence=(Evidence("job", said),))
    if "DisruptionTarget" in failed.message:
        return Outcome(cause="preempted", evidence=(Evidence("job", said),))
    return Outcome(cause="lost", evidence=(Evidence("job", f"{said}; its Pod is gone, and the cause with it"),))


Verdict = tuple[Cause | None, Certainty, str | None]


def _from_outside(pod: Pod, end: Stage, started: bool, obstacle: str | None) -> Verdict | None:
    """Causes from outside the container. They outrank its exit code, since a command that traps SIGTERM may exit 0."""
    status = pod.status
    said = told(status.reason, status.message)
    if status.reason == "Evicted" and _OVER_ITS_DISK.search(status.message):
        return "disk", "certain", said
    if status.reason == "Evicted" and (pressure := _PRESSURE.search(status.message)):
        return "memory" if pressure[1] == "memory" else "disk", "probable", said
    if status.reason == "DeadlineExceeded":
        if not started and obstacle:
            return "rejected", "certain", f"its walltime passed before it could start: {obstacle}"
        if not started or _was_overdue(pod, end):  # else it ended in time, and only a sidecar ran on
            return "walltime", "certain", said
    if _NODE_TROUBLES.fullmatch(status.reason):
        return "node_failure", "certain", said
    if disruption := status.condition("DisruptionTarget"):
        cause: Cause = "node_failure" if _NODE_TROUBLES.fullmatch(disruption.reason) else "preempted"
        return cause, "certain", told(disruption.reason, disruption.message)
    if status.reason in ("Evicted", "Preempting"):
        return "preempted", "certain", said
    if status.reason and not started:  # such as OutOfmemory: the node was too full to take it, which is no OOM
        return "node_failure", "certain", said
    if (deletion := pod.metadata.deletion_timestamp) and end.reason != "OOMKilled":
        asked_at = deletion.timestamp() - pod.metadata.deletion_grace_period_seconds
        if not end.finished_at or end.finished_at.timestamp() >= asked_at - 1:  # times are in whole seconds
            return "cancelled", "certain", "it was deleted"
    return None


def _from_container(pod: Pod, end: Stage) -> Verdict:
    if end.reason == "OOMKilled":
        return "memory", "certain", f"OOMKilled, exit code {end.exit_code}"
    if end.reason in ("StartError", "ContainerCannotRun"):
        return "memory" if "OOM-killed" in end.message else "error", "certain", told(end.reason, end.message)
    if end.exit_code is not None and end.reason != "ContainerStatusUnknown":
        return None, "certain", None
    for container in pod.status.init_container_statuses:
        if (stage := container.state.terminated) and stage.exit_code:
            return "error", "certain", f"init container {container.name}: {stage.reason}, exit code {stage.exit_code}"
    return "lost", "certain", told("it is gone, and recorded no exit", end.message)


def _was_overdue(pod: Pod, end: Stage) -> bool:
    """Whether the container ended after the deadline, by the node's clock. Without times, the Pod's reason decides."""
    start, deadline = pod.status.start_time, pod.spec.active_deadline_seconds
    if not (start and deadline and end.finished_at):
        return pod.status.reason == "DeadlineExceeded"
    return end.finished_at.timestamp() >= start.timestamp() + deadline


def _last_wait(container: ContainerStatus) -> str | None:
    waiting = container.state.waiting or container.last_state.waiting
    return told(waiting.reason, waiting.message) if waiting and waiting.reason not in _ROUTINE_WAITS else None


def told(reason: str, message: str) -> str:
    return f"{reason}: {message.strip()}".strip(": ")[:1000]


def _seconds(moment: datetime | None) -> float | None:
    """A container that could not start is said to have done so in 1970."""
    return moment.timestamp() or None if moment else None
