"""The files that run a batch.

A batch has two files however large it is: one script, and a list of tasks with a line of shell for each attempt.
"""

import shlex
from collections.abc import Sequence

from asyncrunner.backends.base import Member
from asyncrunner.backends.shell import job_files, launch
from asyncrunner.backends.shell.snippets import word

SCRIPT_FILE, TASKS_FILE = "run.sh", "tasks"

HELPERS = f"{launch.HELPERS}\n{job_files.HELPERS}"

# A scheduler that crashes can forget a start, and make another. The second start fails, so that the record is read.
# A requeue is no such start: Slurm counts it.
ONLY_ONCE = """_ar_claim=$_ar_files.exit${SLURM_RESTART_COUNT:+.$SLURM_RESTART_COUNT}
if ! (set -C; : >"$_ar_claim") 2>/dev/null && [ -e "$_ar_claim" ]; then
    echo repeated >>"$_ar_files.exit"; exit 75
fi"""

# In a process group of its own, a command's `kill 0` does not look like a signal from outside.
OWN_PROCESS_GROUP = "set -m"

# The exit record has the command's own status. The scheduler must not show a success, or that record would not be read.
FAIL_IF_SIGNALLED = '[ "$_ar_status$_ar_signalled" != 01 ] || _ar_exit=143'

_NOTE = """_ar_note() { [ -p "$_ar_files.exit" ] || echo "$@" >>"$_ar_files.exit"; }  # a FIFO would block for ever"""

# Runs in the subshell that is to become the command.
PREPARE = """\
    trap - INT QUIT
    trap '_ar_note unprepared' EXIT
    set -e
    # A script that looks for these would take its place in our array for its own sample.
    unset SLURM_ARRAY_JOB_ID SLURM_ARRAY_TASK_ID SLURM_ARRAY_TASK_COUNT
    unset SLURM_ARRAY_TASK_MIN SLURM_ARRAY_TASK_MAX SLURM_ARRAY_TASK_STEP
    unset SLURM_OPEN_MODE  # it is meant for our logs, and srun would apply it to its own
    export ASYNCRUNNER_SCHEDULER_ID ASYNCRUNNER_EXIT_CODES_FILE="$_ar_files.codes\""""

# Waits for the command, through signals, and leaves its status in _ar_last. With job control on, `wait` would take a
# suspended command for one that has ended. It still does if the command was suspended before `set +m`.
WAIT = """set +m
while _ar_woken=; wait $!; _ar_last=$?; [ -n "$_ar_woken" ] || { [ $_ar_last -ge 128 ] && kill -0 $! && sleep 0.1; }
do :; done"""

# POSIX shell, but bash is preferred: `module` and `conda` are bash functions.
_SCRIPT = r"""#!/bin/bash
_ar_index=${{1:-${{SLURM_ARRAY_TASK_ID:-0}}}}
_ar_folder={folder}
_ar_files=$_ar_folder/$_ar_index
{helpers}

{before}
_ar_note started "$(date +%s)" "$(uname -n)"
# Outlive a signal: the command keeps its grace period, and an exit 0 after the signal is not taken for success.
_ar_signalled=
trap '_ar_woken=1 _ar_signalled=1; _ar_note signalled' TERM
for _ar_signal in {pass_on}; do
    trap '_ar_woken=1 _ar_signalled=1; _ar_note signalled; kill '"-$_ar_signal"' $!' $_ar_signal
done
{traps}
exec 3>&2 2>/dev/null 4<&0  # keeps this shell's own "Killed" out of the job's log
: | (  # so that it does not lead a process group, in which setsid would fork and report a success at once
    exec 2>&3 3>&- <&4 4<&-
{prepare}
    _ar_task=$(sed -n "$((_ar_index + 1)){{p;q;}}" "$_ar_folder/tasks")
    eval "$_ar_task"
    exit 126
) &
{wait}
_ar_status=$_ar_last
{after}
_ar_note exited "$(date +%s)" "$_ar_status"
exit "${{_ar_exit:-$_ar_status}}"
"""


def batch_files(
    folder: str, members: Sequence[Member], before: str, pass_on: str = "", after: str = "", traps: str = ""
) -> dict[str, str]:
    """`before`, `after` and `traps` are the backend's own shell. `before` sets ASYNCRUNNER_SCHEDULER_ID.

    `pass_on` names the signals that the scheduler sends to the script alone, and that are meant for the command.
    """
    parts = {
        "helpers": helpers(members),
        "before": before,
        "prepare": PREPARE,
        "wait": WAIT,
        "pass_on": pass_on,
        "after": after,
        "traps": traps,
    }
    return {TASKS_FILE: "".join(map(task, members)), SCRIPT_FILE: _SCRIPT.format(folder=shlex.quote(folder), **parts)}


def helpers(members: Sequence[Member]) -> str:
    """The shell definitions that the members' tasks need."""
    return f"{_NOTE}\n{HELPERS}{''.join(map(launch.batch_helpers, members[:1]))}"


def task(job: Member) -> str:
    files = job.files
    steps = [f"[ -d {word(files.cwd)} ] || mkdir -p {word(files.cwd)}"] if files.make_cwd else []
    steps.append(f"cd {word(files.cwd)}")
    if files.submitted_from:
        steps.append(f"export SLURM_SUBMIT_DIR={word(files.submitted_from)}")
    if files.scan:
        steps.append(': >"$_ar_files.start"')
    if files.stdout or files.stderr or job.spec.outputs:
        steps += job_files.readying(job)
    return f"{'; '.join(steps)}; {launch.start(job)}\n"
