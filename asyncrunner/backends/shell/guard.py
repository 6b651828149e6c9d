"""The guard: POSIX shell that stays above a command, to send its checkpoint signal and to end it if it stalls.

It notes what it has done among the attempt's exit codes. An exit 0 after that becomes a failure, so that a note that is
lost cannot leave a false success.
"""

import math

from asyncrunner.backends.base import Member
from asyncrunner.model.outcome import CHECKPOINTED, IDLE_SHARE
from asyncrunner.model.placement import SIGNAL_NUMBERS

GUARD = "_ar_guard "  # before a command
IN_ONE_PROCESS_GROUP = "_ar_in_one_group=1"  # for a scheduler that tracks a job by its process group

# `definitions` adds the two functions that watch. The command gets its own process group, or its `kill 0` would reach
# us. Under bash it is not the group's leader, since a leader's `setsid` forks and reports success at once.
# `_ar_become` restores what a background command loses: its input, SIGINT and SIGQUIT.
_RUN = """_ar_become() { trap - INT QUIT; export _ar_attempt=$_ar_mark; exec "$@" <&5 5<&- 3>&-; }
_ar_guard() {
    set +euf; unset IFS  # whatever `setup` has made of them
    _ar_cut= _ar_has_saved= _ar_guard_pid=${BASHPID:-$(exec sh -c 'echo $PPID')}
    _ar_mark=$ASYNCRUNNER_SCHEDULER_ID.$_ar_guard_pid.
    exec 5<&0
    if [ -n "$BASH" ]; then
        [ -n "$_ar_in_one_group" ] || set -m
        : | _ar_become "$@" &
        set +m
    else
        _ar_become $(command -v setsid) "$@" &
    fi
    _ar_command=$!
    exec </dev/null >/dev/null 2>&1
    PATH=$PATH:/usr/bin:/bin
    for _ar_signal in HUP INT QUIT USR1 USR2 ALRM TERM URG XCPU; do
        trap "_ar_woken=1; kill -$_ar_signal $_ar_command" $_ar_signal
    done
    _ar_start_watching
    while _ar_woken=; wait $_ar_command; _ar_status=$?; [ -n "$_ar_woken" ] && kill -0 $_ar_command; do :; done
    [ -z "$_ar_woken" ] || { wait $_ar_command; _ar_woken=$?; [ $_ar_woken = 127 ] || _ar_status=$_ar_woken; }
    _ar_stop_watching
    [ $_ar_status != 0 ] && [ -z "$_ar_has_saved" ] || _ar_status=${_ar_cut:-0}
    exit $_ar_status
}"""

_SHARED = """_ar_say() { [ -p "$ASYNCRUNNER_EXIT_CODES_FILE" ] || echo " $1" >>"$ASYNCRUNNER_EXIT_CODES_FILE"; }
_ar_sleep() { sleep $1 & trap "kill $!; exit" TERM; wait $!; }
_ar_children() { cat /proc/$1/task/*/children; }"""

# The signal goes to the topmost processes that handle it, since it would kill a shell or a `time` above them. A shell
# with an EXIT trap handles all signals, even number 26, and bash always handles number 2. So those prove nothing.
#
# A shell would take a handler's exit 0 for finished work, and go on to use or publish that. So the nearest shell above
# each handler is stopped until its child has exited. Field 52 of the child's /proc/PID/stat then has the exit status.
_CHECKPOINT = f"""_ar_handles() {{
    _ar_mask=$(sed -n 's/^SigCgt:.*\\(.......\\)$/\\1/p' /proc/$1/status)
    [ $((0x${{_ar_mask:-0}} >> ($2 - 1) & 1)) = 1 ]
}}
_ar_is_shell() {{
    case $(readlink /proc/$1/exe) in */[bd]ash | */[ackz]sh | */tcsh | */sh | */busybox) ;; *) false ;; esac
}}
_ar_handlers() {{
    _ar_below=$(for _ar_child in $(_ar_children $1); do _ar_handlers $_ar_child $2; done)
    if ! _ar_handles $1 $2; then echo $_ar_below
    elif _ar_is_shell $1 && {{ [ $2 = 2 ] || _ar_handles $1 26; }}; then echo ${{_ar_below:-$1}}
    else echo $1
    fi
}}
_ar_field() {{ _ar_line=$(cat /proc/$1/stat) && echo "${{_ar_line##*) }}" | cut -d' ' -f$(($2 - 2)); }}
_ar_checkpoint() {{
    _ar_woken=1 _ar_cut=${{_ar_cut:-{CHECKPOINTED}}} _ar_shells= _ar_stopped= _ar_steps=
    _ar_say checkpoint
    _ar_targets=$(_ar_handlers $_ar_command $2)
    for _ar_step in $_ar_targets; do
        _ar_nearest=
        while [ $_ar_step != $_ar_command ] && _ar_parent=$(_ar_field $_ar_step 4); do
            if _ar_is_shell $_ar_parent; then
                [ -n "$_ar_nearest" ] || _ar_stopped="$_ar_stopped $_ar_parent" _ar_steps="$_ar_steps $_ar_step"
                _ar_nearest=1 _ar_shells="$_ar_parent $_ar_shells"
            fi
            _ar_step=$_ar_parent
        done
    done
    kill -STOP $_ar_stopped
    kill -$1 ${{_ar_targets:-$_ar_command}}
    _ar_statuses=
    for _ar_step in $_ar_steps; do
        while _ar_state=$(_ar_field $_ar_step 3) && [ "$_ar_state" != Z ]; do sleep 1; done
        _ar_statuses="$_ar_statuses $(_ar_field $_ar_step 52)"
    done
    case "$_ar_statuses " in *" 0 "*) _ar_has_saved=1; kill -TERM $_ar_shells ;; esac
    kill -CONT $_ar_stopped
}}"""

# An attempt's processes are the command's descendants, and detached ones that kept its environment. Slurm is asked
# about steps on other nodes; if it does not measure them, they count as busy.
_STALL = f"""_ar_tree() {{ echo $1; for _ar_child in $(_ar_children $1); do _ar_tree $_ar_child; done; }}
_ar_processes() {{
    {{ _ar_tree $_ar_command; grep -lsF "_ar_attempt=$_ar_mark" /proc/[0-9]*/environ | cut -d/ -f3; }} | sort -u
}}
_ar_measure() {{
    _ar_ticks=0 _ar_written=$(stat -Lc %s /proc/$_ar_command/fd/[12]) _ar_bytes=0
    for _ar_pid in $(_ar_processes); do
        read -r _ar_line </proc/$_ar_pid/stat && set -- ${{_ar_line##*) }} && [ $# -gt 15 ] || continue
        _ar_ticks=$((_ar_ticks + ${{12}} + ${{13}} + ${{14}} + ${{15}}))
        {{ read -r _ar_line; read -r _ar_line _ar_count; }} </proc/$_ar_pid/io && _ar_bytes=$((_ar_bytes + _ar_count))
    done
    _ar_written="$_ar_written $_ar_bytes"
    [ "${{SLURM_JOB_NUM_NODES:-1}}" = 1 ] || _ar_written="$_ar_written $(
        {{ timeout 60 sstat -anP -j "$SLURM_JOB_ID" -o JobID,TRESUsageInTot || echo '0.0|'; }} |
            sed -n '/^[0-9_]*[.][0-9]/{{ s/,.*//; s/|$/ '"$(date +%s)"'/; p; }}')"
}}
_ar_watch_for_stall() {{
    [ -r /proc/self/io ] || return
    _ar_quiet=0 _ar_first_ticks=0 _ar_first_written=
    while [ $_ar_quiet -lt $1 ]; do
        _ar_sleep $2 || return
        _ar_measure
        _ar_used=$((_ar_ticks - _ar_first_ticks)) _ar_most=$(($1 * {round(100 * IDLE_SHARE)}))
        if [ "$_ar_written" = "$_ar_first_written" ] && [ $_ar_used -ge 0 ] && [ $_ar_used -le $_ar_most ]
        then _ar_quiet=$((_ar_quiet + $2))
        else _ar_quiet=0 _ar_first_ticks=$_ar_ticks _ar_first_written=$_ar_written
        fi
    done
    trap '' TERM
    kill -PROF $_ar_guard_pid || return
    _ar_say stalled
    _ar_doomed=$(_ar_processes)
    kill -TERM $_ar_doomed; kill -CONT $_ar_doomed
    for _ar_second in 1 2 3 4 5 6 7 8 9 10; do
        sleep 1
        _ar_doomed=$(for _ar_pid in $_ar_doomed $(_ar_processes); do [ -e /proc/$_ar_pid ] && echo $_ar_pid; done)
        [ -n "$_ar_doomed" ] || return
    done
    kill -KILL $_ar_doomed
}}"""


def is_needed(job: Member) -> bool:
    return bool(job.destination.stall_s or job.destination.checkpoint)


def definitions(job: Member, seconds_used: str = "0") -> str:
    """Shell that defines GUARD. `seconds_used` is shell for the walltime that has passed before the command starts."""
    stall_s, checkpoint, walltime_s = job.destination.stall_s, job.destination.checkpoint, job.request.walltime_s
    parts, start, stop = [_RUN, *[_SHARED] * is_needed(job)], [":"], [":"]
    if checkpoint:
        parts.append(_CHECKPOINT)
        start.append(
            f"trap '_ar_checkpoint {checkpoint.signal} {SIGNAL_NUMBERS[checkpoint.signal]}' {checkpoint.signal}"
        )
    if checkpoint and walltime_s:
        due = checkpoint.due_s(walltime_s)
        start.append(f"_ar_due=$(({due} - {seconds_used}))")
        start.append(f"{{ _ar_sleep $((_ar_due > 1 ? _ar_due : 1)) && kill -{checkpoint.signal} $_ar_guard_pid; }} &")
        start.append("_ar_timer=$!")
        stop.append("kill $_ar_timer")
    if stall_s:
        parts.append(_STALL)
        start.append("trap '_ar_woken=1 _ar_cut=143 _ar_stalled=1' PROF; _ar_stalled=")
        start.append(f"_ar_watch_for_stall {stall_s} {min(60, math.ceil(stall_s / 10))} & _ar_watcher=$!")
        stop.append('kill $_ar_watcher; [ -z "$_ar_stalled" ] || wait $_ar_watcher')
    functions = {"_ar_start_watching": start, "_ar_stop_watching": stop}
    return "\n".join([*parts, *("\n".join([f"{name}() {{", *lines, "}"]) for name, lines in functions.items())])
