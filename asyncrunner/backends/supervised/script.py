"""The script of a batch that supervisors run. One shell takes attempt after attempt, since bash is slow to start."""

import shlex
from collections.abc import Sequence
from posixpath import basename

from asyncrunner.backends.base import Member
from asyncrunner.backends.shell import script
from asyncrunner.model.state import Batch

BEGUN = "begun"  # how the exit record begins, in a batch whose success needs it whole

# The script reads an index and a task, and answers with the times and the status. SIGUSR1 means that the supervisor is
# stopping the attempt, and SIGUSR2 that a bundle's supervisor has died. A local supervisor's death shows as the end of
# the input, and the last exit is then written to the exit record.
_SCRIPT = r"""#!/bin/bash
_ar_folder={folder}
{helpers}

{before}
exec 3<&0 4>&1 </dev/null >/dev/null 2>&1
_ar_status=
trap '_ar_woken=1 _ar_signalled=signalled; [ -n "$_ar_status" ] || kill -TERM $!' TERM
trap '_ar_woken=1 _ar_signalled=signalled' USR1
trap '[ -n "$_ar_status" ] || kill -KILL %% $!; exit' USR2
trap : PIPE
_ar_read_task() {{  # without a length, `read` takes a byte at a time
    if [ "$1" != 0 ] && [ "${{BASH_VERSINFO:-0}}" -ge 4 ]; then read -r -N "$1" _ar_task; else IFS= read -r _ar_task; fi
}}
while read -r _ar_index _ar_serial _ar_length <&3 && _ar_read_task "$_ar_length" <&3; do
    _ar_files=$_ar_folder/$_ar_index _ar_signalled= _ar_status=
    set -m  # in a process group of its own, a command's `kill 0` does not look like a signal from outside
    : | (  # but not as its leader, in which setsid would fork and report a success at once
        command exec </dev/null >>"$_ar_files.out" 2>>"$_ar_files.err" || {{ echo unstarted >&4; exit; }}
        exec 3<&- 4>&-
        ASYNCRUNNER_SCHEDULER_ID=${{_ar_folder##*/}}.$_ar_index
        {before_each}
{prepare}
        eval "$_ar_task"
        exit 126
    ) &
{wait}
    _ar_status=$_ar_last
    {{ times; echo "exited $_ar_status $_ar_signalled"; }} >&4
done
[ -n "$_ar_status" ] || exit
[ -z "$_ar_signalled" ] || _ar_note signalled
_ar_note exited "$(date +%s)" "$_ar_status"
"""


def files(batch: Batch, members: Sequence[Member], before: str = "", before_each: str = "") -> dict[str, str]:
    """`before` is shell that is run once, and `before_each` for each attempt."""
    text = _SCRIPT.format(
        folder=shlex.quote(batch.folder),
        helpers=script.helpers(members),
        before=before,
        before_each=f"{before_each}\n_ar_note {BEGUN}" if batch.has_pipelines else before_each,
        prepare=script.PREPARE,
        wait=script.WAIT,
    )
    return {script.TASKS_FILE: "".join(map(_task, members)), script.SCRIPT_FILE: text}


def _task(job: Member) -> str:
    """The task's line starts with the name of the job's own folder, if any. A bundle removes that if it stays empty."""
    return f"{basename(job.files.cwd) if job.files.make_cwd else ''} {script.task(job)}"
