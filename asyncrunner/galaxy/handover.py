"""What a sidecar is given for a Galaxy job, and what Galaxy is told of its end."""

from typing import Any, NamedTuple

from asyncrunner.galaxy.follower import End
from asyncrunner.model.errors import InputError, UnknownJob
from asyncrunner.model.outcome import IN_WORDS, OWN_FAILURES
from asyncrunner.model.records import AttemptRecord, JobRecord
from asyncrunner.model.resources import format_amount
from asyncrunner.model.spec import Destination, Job, Rule

# Galaxy's script keeps the tool's exit code in a file, and exits with that of whatever it did last. It asks Slurm
# for its memory by SLURM_JOB_ID, which for an array's last task stands for the whole array.
_RUN_SCRIPT = r"""rm -f "$1"
export GALAXY_SLOTS=$ASYNCRUNNER_CORES
[ -n "$SLURM_JOB_ID" ] || export GALAXY_MEMORY_MB=$ASYNCRUNNER_MEMORY_MB
if [ -n "$SLURM_ARRAY_TASK_ID" ]; then
    task=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
    export GALAXY_MEMORY_MB="$(scontrol -do show job "$task" | sed -n 's/.* Mem=\([0-9]*\).*/\1/p')"
fi
"$0"
status=$?
[ $status = 0 ] && [ -s "$1" ] && read -r status <"$1"
exit "$status"
"""
_RUNNER_STATES = {"memory": "memory_limit_reached", "walltime": "walltime_reached"}


class Files(NamedTuple):
    """The paths of a Galaxy job's folder, script and outputs."""

    folder: str
    script: str
    exit_code: str
    stdout: str
    stderr: str

    @property
    def tool_stdout(self) -> str:
        return f"{self.folder}/outputs/tool_stdout"

    @property
    def tool_stderr(self) -> str:
        return f"{self.folder}/outputs/tool_stderr"


class Verdict(NamedTuple):
    """The failure that Galaxy is told of. Unless `is_final`, it counts only if the tool's own checks fail too."""

    runner_state: str
    message: str
    is_final: bool = True


def destination_for(name: str | None, params: dict[str, Any], backend: str | None, reruns: int) -> Destination:
    """Galaxy writes the memory into the job's script, so only Galaxy can give a job more."""
    rerun = Rule(condition=f"cause in ['node_failure', 'preempted'] and attempt <= {reruns}")
    return Destination(
        name=name,
        backend=backend,
        galaxy_params=params,
        resubmit=[rerun],
        max_attempts=reruns + 1,
        learn=False,
        scouts=0,
        brake=False,
    )


def fit_for_arrays(script: str) -> str:
    """Patches Galaxy's job script to read only its own array task's memory from Slurm.

    Before version 26, the script asks Slurm even if GALAXY_MEMORY_MB is set.
    """
    question = 'scontrol -do show job "$SLURM_JOB_ID"'
    return script.replace(f"`{question} |", f'`{question} | grep "^JobId=$SLURM_JOB_ID " |', 1)


def job_for(name: str, tool_id: str, user: str | None, destination: Destination, files: Files) -> Job:
    return Job(
        name=name,
        command=["/bin/sh", "-c", _RUN_SCRIPT, files.script, files.exit_code],
        tool=f"galaxy:{tool_id}",  # so that no rule for a tool in the sidecar's config applies by chance
        user=user,
        destination=destination,
        cwd=files.folder,
        stdout=files.stdout,
        stderr=files.stderr,
        scan=[files.tool_stderr],
    )


def verdict_on(end: End, has_exit_code: bool) -> Verdict | None:
    """None leaves the verdict to the tool's own checks. That needs an exit code, or they would assume 0."""
    if isinstance(end, UnknownJob):
        return Verdict("unknown_error", "This job was lost: the service that ran it no longer knows of it.")
    if isinstance(end, InputError):
        return Verdict("unknown_error", f"This job could not be submitted: {end}")
    attempt = end.attempts[-1] if end.attempts else None
    if attempt and has_exit_code and (end.state == "succeeded" or attempt.cause in OWN_FAILURES):
        return None
    if end.state == "succeeded":
        return Verdict("unknown_error", "This job's script ended without the tool's exit code.")
    if attempt is None or attempt.cause is None or end.state == "cancelled":
        how = "was cancelled outside Galaxy" if end.state == "cancelled" else f"could not be run: {end.reason}"
        return Verdict("unknown_error", f"This job {how}.")
    runner_state = _RUNNER_STATES.get(attempt.cause, "unknown_error")
    return Verdict(runner_state, _explained(attempt), not (has_exit_code and _may_have_survived(attempt)))


def should_have_exit_code(end: End) -> bool:
    """Whether the script seems to have run to its end."""
    if not (isinstance(end, JobRecord) and end.attempts) or end.state == "cancelled":
        return False
    attempt = end.attempts[-1]
    return attempt.cause in (None, *OWN_FAILURES) or _may_have_survived(attempt)


def _may_have_survived(attempt: AttemptRecord) -> bool:
    return attempt.certainty == "probable" and attempt.cause in ("memory", "gpu_memory", "disk")


def _explained(attempt: AttemptRecord) -> str:
    assert attempt.cause
    fate = IN_WORDS.get(attempt.cause, f"failed ({attempt.cause})")  # a later sidecar may know more causes
    message = f"This job {'probably ' * (attempt.certainty == 'probable')}{fate}"
    field = {"memory": "memory_mb", "walltime": "walltime_s"}.get(attempt.cause)
    if field and getattr(attempt, field):
        message += f" (it had {format_amount(field, getattr(attempt, field))})"
    return f"{message}." + "".join(f"\n{each.source}: {each.text}" for each in attempt.evidence[:3])
