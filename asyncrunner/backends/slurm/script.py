"""What a batch's script does on Slurm alone."""

from collections.abc import Collection, Sequence

from asyncrunner.backends.base import Member
from asyncrunner.backends.shell import guard, script
from asyncrunner.backends.slurm.configuration import Configuration
from asyncrunner.backends.slurm.options import SELF_REQUEUE, warning_signal
from asyncrunner.model.placement import SIGNAL_NUMBERS
from asyncrunner.model.state import Batch

FOLDER_NOT_SHARED = 117  # as the script's exit status, when the node cannot read the batch's folder

_BEFORE = f"""[ -r "$_ar_folder/{script.TASKS_FILE}" ] || exit {FOLDER_NOT_SHARED}
{script.ONLY_ONCE}
ASYNCRUNNER_SCHEDULER_ID=${{SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}}${{SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}}"""

_AFTER = f"""[ "$_ar_status" != {FOLDER_NOT_SHARED} ] || _ar_exit=1
{script.FAIL_IF_SIGNALLED}"""

# Only squeue shows the PreemptTime, and only for minutes, so the script records it.
_NOTE_PREEMPTION = """
_ar_time=$(SLURM_TIME_FORMAT=%s timeout 5 squeue --noheader --jobs="$ASYNCRUNNER_SCHEDULER_ID" --Format=PreemptTime)
case $_ar_time in [0-9]*) _ar_note preempted $_ar_time ;; esac"""


# A script's task has array ids that we made up. This translates them to its real job id for scontrol.
_OWN_ID_FOR_SCONTROL = """
scontrol() {
    local word words=()
    for word; do words+=("${word/%"${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"/$SLURM_JOB_ID}"); done
    [ -z "$SLURM_ARRAY_JOB_ID" ] || set -- "${words[@]}"
    command scontrol "$@"
}
export -f scontrol"""


def files(batch: Batch, members: Sequence[Member], clusters: Collection[Configuration]) -> dict[str, str]:
    is_in_one_group = any(each.tracks_by_group for each in clusters)
    before = f"{_BEFORE}\n{guard.IN_ONE_PROCESS_GROUP if is_in_one_group else script.OWN_PROCESS_GROUP}"
    after = _AFTER + (_NOTE_PREEMPTION if any(each.hides_preemption for each in clusters) else "")
    before += _OWN_ID_FOR_SCONTROL if batch.placement.destination.params.get(SELF_REQUEUE) else ""
    return script.batch_files(batch.folder, members, before, "TERM", after, _trap_for_warning(batch, members[0]))


def _trap_for_warning(batch: Batch, job: Member) -> str:
    """A trap that passes the `--signal` warning, which Slurm sends to our script, on to the command."""
    if not (signal := warning_signal(batch)):
        return ""
    checkpoint, kind = job.destination.checkpoint, "requeue" if job.destination.params.get(SELF_REQUEUE) else "limit"
    is_for_guard = checkpoint and signal in (checkpoint.signal, str(SIGNAL_NUMBERS[checkpoint.signal]))
    number = signal if signal.isdecimal() else f"$(kill -l {signal})"
    noting = "" if is_for_guard else f"_ar_signalled=1; _ar_note warned {kind} {number}; "
    return f"trap '_ar_woken=1; {noting}kill -{signal} $!' {signal}"
