"""What a batch's script does on Slurm alone."""

from collections.abc import Collection, Sequence

from asyncrunner.backends.base import Member
from asyncrunner.backends.shell import script
from asyncrunner.backends.slurm.configuration import Configuration
from asyncrunner.model.state import Batch

FOLDER_NOT_SHARED = 117  # as the script's exit status, when the node cannot read the batch's folder

_BEFORE = f"""[ -r "$_ar_folder/{script.TASKS_FILE}" ] || exit {FOLDER_NOT_SHARED}
{script.ONLY_ONCE}
ASYNCRUNNER_SCHEDULER_ID=${{SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}}${{SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}}"""

_AFTER = f"""[ "$_ar_status" != {FOLDER_NOT_SHARED} ] || _ar_exit=1
{script.FAIL_IF_SIGNALLED}"""

# Only the queue knows, and it forgets within minutes.
_NOTE_PREEMPTION = """
_ar_time=$(SLURM_TIME_FORMAT=%s timeout 5 squeue --noheader --jobs="$ASYNCRUNNER_SCHEDULER_ID" --Format=PreemptTime)
case $_ar_time in [0-9]*) _ar_note preempted $_ar_time ;; esac"""


def files(batch: Batch, members: Sequence[Member], clusters: Collection[Configuration]) -> dict[str, str]:
    before = _BEFORE + ("" if any(each.tracks_by_group for each in clusters) else f"\n{script.OWN_PROCESS_GROUP}")
    after = _AFTER + (_NOTE_PREEMPTION if any(each.hides_preemption for each in clusters) else "")
    return script.batch_files(batch.folder, members, before, pass_on="TERM", after=after)
