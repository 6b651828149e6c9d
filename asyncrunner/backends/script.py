"""The files that run a batch, and the exit record that each attempt leaves.

A batch has two files however large it is: one script, and a list of tasks with a line of shell for each attempt.
"""

import re
import shlex
from collections.abc import Iterator, Sequence
from functools import lru_cache
from posixpath import dirname

from msgspec import Struct
from msgspec.structs import replace

from asyncrunner.model.outcome import Evidence, Outcome
from asyncrunner.model.records import has_started, kept_log
from asyncrunner.model.resources import Resources
from asyncrunner.model.state import JobState

SCRIPT_FILE, TASKS_FILE = "run.sh", "tasks"

HELPERS = """_ar_newline='
'
_ar_keep() { if [ -f "$1" ] && [ ! -L "$1" ]; then mv -f "$1" "$2"; fi; }
_ar_check() { [ "$1" = 0 ] || { printf 'asyncrunner: setup failed: %s\\n' "$2" >&2; exit "$1"; }; }"""

# A scheduler that crashes can forget a start, and make another. This one fails, so that the record is read.
# A requeue is no such start: Slurm counts it.
ONLY_ONCE = """_ar_claim=$_ar_files.exit${SLURM_RESTART_COUNT:+.$SLURM_RESTART_COUNT}
if ! (set -C; : >"$_ar_claim") 2>/dev/null && [ -e "$_ar_claim" ]; then
    echo repeated >>"$_ar_files.exit"; exit 75
fi"""

# POSIX shell, but bash is preferred: `module` and `conda` are bash functions.
_SCRIPT = r"""#!/bin/bash
_ar_index=${1:-${SLURM_ARRAY_TASK_ID:-0}}
_ar_folder=@FOLDER@
_ar_files=$_ar_folder/$_ar_index
_ar_note() { echo "$@" >>"$_ar_files.exit"; }
@HELPERS@

@ONLY_ONCE@
_ar_note started "$(date +%s)" "$(uname -n)"
# Outlive SIGTERM: the command keeps its grace period, and an exit 0 after the signal is not taken for success.
trap '_ar_note signalled' TERM
# The redirections keep this shell's own "Killed" out of the job's log.
{ (
    exec 2>&3 3>&-
    trap '_ar_note unprepared' EXIT
    set -e
    export ASYNCRUNNER_EXIT_CODES_FILE="$_ar_files.codes"
    _ar_task=$(sed -n "$((_ar_index + 1)){p;q;}" "$_ar_folder/tasks")
    eval "$_ar_task"
    exit 126
); } 3>&2 2>/dev/null
_ar_status=$?
_ar_note exited "$(date +%s)" "$_ar_status"
exit "$_ar_status"
"""

_STOPPED_FROM_OUTSIDE = (129, 130, 137, 143)  # by SIGHUP, SIGINT, SIGKILL or SIGTERM

OUR_VARIABLE = re.compile(r"\$(\{)?(ASYNCRUNNER_(?:JOB|ATTEMPT|CORES|MEMORY_MB|WALLTIME_S))(?(1)\}|\b)")


def batch_files(folder: str, members: Sequence[JobState]) -> dict[str, str]:
    return {TASKS_FILE: tasks(members), SCRIPT_FILE: script(folder)}


def script(folder: str) -> str:
    return (
        _SCRIPT.replace("@HELPERS@", HELPERS).replace("@ONLY_ONCE@", ONLY_ONCE).replace("@FOLDER@", shlex.quote(folder))
    )


def tasks(members: Sequence[JobState]) -> str:
    return "".join("; ".join(_task(job)) + "\n" for job in members)


def environment(job: JobState) -> dict[str, str]:
    attempt = job.attempt
    ours = {"ASYNCRUNNER_JOB": job.name, **_of_attempt(attempt.number, attempt.request)}
    theirs = attempt.placement.terms.env | job.spec.env
    return {name: OUR_VARIABLE.sub(lambda match: ours[match[2]], value) for name, value in theirs.items()} | ours


def _of_attempt(number: int, request: Resources) -> dict[str, str]:
    return {
        "ASYNCRUNNER_ATTEMPT": str(number),
        "ASYNCRUNNER_CORES": str(request.cores or 1),
        "ASYNCRUNNER_MEMORY_MB": str(request.memory_mb or ""),
        "ASYNCRUNNER_WALLTIME_S": str(request.walltime_s or ""),
    }


def _exports(job: JobState) -> str:
    attempt = job.attempt
    if attempt.placement.terms.env or job.spec.env:
        return _assignments(environment(job))
    return f"ASYNCRUNNER_JOB={word(job.name)} {_shared_assignments(attempt.number, attempt.request)}"


@lru_cache(maxsize=16)  # most members of a batch can share them
def _shared_assignments(number: int, request: Resources) -> str:
    return _assignments(_of_attempt(number, request))


def _assignments(variables: dict[str, str]) -> str:
    return " ".join(f"{name}={word(value)}" for name, value in variables.items())


def _task(job: JobState) -> Iterator[str]:
    files = job.attempt.files
    assert files
    if files.make_cwd:
        yield f"mkdir -p {word(files.cwd)}"
    yield f"cd {word(files.cwd)}"
    if files.scan:
        yield ': >"$_ar_files.start"'
    yield from keeping_earlier_logs(job)
    yield from redirections(files.stdout, files.stderr)
    yield from launch(job)


def keeping_earlier_logs(job: JobState) -> Iterator[str]:
    files = job.attempt.files
    if files and (files.stdout or files.stderr):
        for earlier in reversed(job.attempts[:-1]):
            if earlier.files and not earlier.files.merged and has_started(earlier):
                yield from keeping(earlier.files.stdout, earlier.files.stderr, earlier.number)
                return


def keeping(stdout: str | None, stderr: str | None, number: int) -> Iterator[str]:
    for old in filter(None, dict.fromkeys((stdout, stderr))):
        yield f"_ar_keep {word(old)} {word(kept_log(old, number))}"


def redirections(stdout: str | None, stderr: str | None) -> Iterator[str]:
    for stream, path in ((1, stdout), (2, stderr)):
        if stream == 2 and path and path == stdout:
            yield "exec 2>&1"
        elif path:
            yield f"mkdir -p {word(dirname(path) or '.')}; exec {stream}>{word(path)}"


def launch(job: JobState) -> Iterator[str]:
    yield f"export {_exports(job)}"
    yield from setup(job)
    yield "trap - EXIT; exec " + " ".join(map(word, arguments(job)))


def setup(job: JobState) -> Iterator[str]:
    """Not under `set -e`, which a site's scripts are not written for, and which misses `a && b`."""
    for line in job.attempt.placement.terms.setup:
        yield f"set +e; eval {word(line)}; _ar_check $? {word(line)}"


def arguments(job: JobState) -> list[str]:
    command = job.spec.command
    return ["/bin/sh", "-c", command] if isinstance(command, str) else command


def word(text: str) -> str:
    """One shell word, on one line. It needs HELPERS."""
    escaped = text.replace("'", "'\\''").replace("\n", "'\"$_ar_newline\"'")
    return f"'{escaped}'"


class ExitRecord(Struct, gc=False):
    """What an attempt's script noted, with the codes that its command reported."""

    started_at: float | None = None
    node: str | None = None
    ended_at: float | None = None
    status: int | None = None
    signalled: bool = False
    unprepared: bool = False
    repeated: bool = False
    codes: tuple[int, ...] = ()

    @property
    def evidence(self) -> tuple[Evidence, ...]:
        if self.unprepared and not self.signalled:
            return (Evidence("exit record", "the command was not started: its folder, log files or `setup` failed"),)
        return ()

    def correct(self, outcome: Outcome) -> Outcome:
        """If the scheduler reports the exit of a repeated start, which ran nothing, this gives the first one's."""
        if not self.repeated or outcome.cause not in (None, "error"):
            return outcome
        told = Evidence("exit record", "the scheduler lost track of it and started it again, which ran nothing")
        lost = replace(outcome, cause="node_failure", evidence=(told,), exit_code=None, peak_memory_mb=None)
        return self.despite(replace(lost, started_at=self.started_at, node=self.node or outcome.node))

    def despite(self, loss: Outcome) -> Outcome:
        """The command's own end, if it reached one unseen by the scheduler."""
        if self.status is None or self.status in _STOPPED_FROM_OUTSIDE or self.signalled:
            return loss
        told = Evidence("exit record", f"exit code {self.status}, while the scheduler was out of touch with the job")
        return replace(
            loss,
            cause=None,
            evidence=(told, *self.evidence),
            exit_code=self.status,
            ended_at=self.ended_at,
            witnessed=False,
        )


MAX_RECORD = 4096  # bytes read of each of the two files


def parse_record(notes: str, codes: str) -> ExitRecord:
    record = ExitRecord()
    for line in notes.split("\n")[:-1]:  # an unfinished line is still being written
        match line.split():
            case ["started", time, node] if time.isdecimal():
                record = ExitRecord(started_at=int(time), node=node)  # the scheduler may have restarted it
            case ["exited", time, status] if time.isdecimal() and status.isdecimal():
                record.ended_at, record.status = int(time), int(status)
            case ["signalled"]:
                record.signalled = True
            case ["repeated"]:
                record.repeated = True
            case ["unprepared"]:
                record.unprepared = True
    record.codes = parse_codes(codes)
    return record


def parse_codes(text: str) -> tuple[int, ...]:
    return tuple(int(code) for code in re.split(r"[\s,]+", text) if re.fullmatch(r"-?[0-9]{1,9}", code))
