"""Shell that readies a job's own files: it opens the logs, and sets aside what an earlier attempt has left."""

from collections.abc import Iterator
from posixpath import dirname

from asyncrunner.backends.base import Member
from asyncrunner.backends.shell.snippets import word
from asyncrunner.model.log_files import kept_log
from asyncrunner.model.script import PLACEHOLDER, appends_to_logs

HELPERS = r"""_ar_keep() { if [ -f "$1" ] && [ ! -L "$1" ]; then mv -f "$1" "$2"; fi; }
_ar_keep_linked() { if [ -f "$1" ] && [ "$1" -ef "$3" ]; then mv -f "$1" "$1$2"; ln -sfn "$1$2" "$3"; fi; }
_ar_set_aside() {
    _ar_place=$(pwd -P)
    while [ -n "$_ar_place" ] && [ ! "$1" -ef "$_ar_place" ]; do _ar_place=${_ar_place%/*}; done
    if [ -n "$_ar_place" ]; then
        printf 'asyncrunner: cannot set %s aside, since the job runs in it; take it out of outputs\n' "$1" >&2
        return 1
    fi
    _ar_place=$2
    while [ -e "$_ar_place" ]; do _ar_place=$_ar_place~; done
    if [ -e "$1" ] || [ -L "$1" ]; then mv -- "$1" "$_ar_place"; fi
}"""

_ON_THE_NODE = {
    "j": "${SLURM_JOB_ID:-$ASYNCRUNNER_SCHEDULER_ID}",
    "N": "$(uname -n | cut -d. -f1)",
    "u": "${SLURM_JOB_USER:-$(id -un)}",
}


def readying(job: Member) -> Iterator[str]:
    """The logs are opened last, since they may be among the outputs."""
    yield from keeping_earlier_logs(job)
    yield from setting_outputs_aside(job)
    yield from _opening_linked(job) if job.files.patterns else redirections(job.files.stdout, job.files.stderr)


def keeping_earlier_logs(job: Member) -> Iterator[str]:
    if job.files.stdout or job.files.stderr:
        for number, files in reversed(job.earlier):
            if not files.merged:
                yield from keeping(files.stdout, files.stderr, number)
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


def setting_outputs_aside(job: Member) -> Iterator[str]:
    """Shell to run in the job's folder. It runs even if no earlier attempt seems to have started, as one may have."""
    number = job.earlier[-1][0] if job.earlier else job.number - 1
    for path in job.spec.outputs or () if number and not job.continues else ():
        home, path = ('"$HOME"', path[1:]) if path.startswith("~/") else ("", path)
        path = path.rstrip("/")
        yield f"_ar_set_aside {home}{word(path)} {home}{word(kept_log(path, number))}"


def _opening_linked(job: Member) -> Iterator[str]:
    files, appends = job.files, appends_to_logs(job.spec)
    assert files.patterns
    for stream, link, pattern in zip((1, 2), (files.stdout, files.stderr), files.patterns, strict=True):
        if stream == 2 and link and link == files.stdout:
            yield "exec 2>&1"
        elif link:
            yield f'_ar_log={_expanded(pattern)}; mkdir -p "${{_ar_log%/*}}/"'
            for number, earlier in () if appends else job.earlier:
                if earlier.patterns and (old := earlier.stdout if stream == 1 else earlier.stderr):
                    yield f'_ar_keep_linked "$_ar_log" {kept_log("", number)} {word(old)}'
            yield f'ln -sfn "$_ar_log" {word(link)}; exec {stream}{">>" if appends else ">"}"$_ar_log"'


def _expanded(pattern: str) -> str:
    """One shell word."""
    parts, end = [], 0
    for match in PLACEHOLDER.finditer(pattern):
        value = _ON_THE_NODE.get(match[2], "%")
        if match[1] and match[2] == "j":
            value = f'$(printf %0{min(int(match[1][:3]), 10)}d "${{SLURM_JOB_ID:-0}}")'
        parts += [word(pattern[end : match.start()]), f'"{value}"']
        end = match.end()
    return "".join([*parts, word(pattern[end:])])
