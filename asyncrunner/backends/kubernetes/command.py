"""What a job's container runs."""

from collections.abc import Iterator

from asyncrunner.backends.base import Member
from asyncrunner.backends.shell import guard, job_files, launch, script
from asyncrunner.backends.shell.snippets import word
from asyncrunner.model.state import STDOUT

_IN_BASH_IF_THERE_IS_ONE = 'exec "$(command -v bash || echo /bin/sh)" -c "$0" sh "$@"'
_TAIL_OF_FILES = 65536
# A privileged container sees its node's cgroup, which does not have the container's processes.
_NOTE_USAGE = """_ar_note_usage() {
    cd /sys/fs/cgroup || return
    if grep -qx $$ cgroup.procs; then set -- memory.peak "$(sed -n 's/^usage_usec //p' cpu.stat)000"
    elif grep -qx $$ memory/cgroup.procs; then set -- memory/memory.max_usage_in_bytes "$(cat cpuacct/cpuacct.usage)"
    else return
    fi
    echo " peak=$(cat $1) cpu=$2" >>"$ASYNCRUNNER_EXIT_CODES_FILE"
}"""
# A Pod's deadline counts from its sandbox, whose first process is older than the container by the pull of the image.
_POD_AGE = """$(
    read -r now _ </proc/uptime; set -- $(cat /proc/1/stat)
    if [ "$2" = '(pause)' ]; then echo $((${now%.*} - ${22} / 100)); else echo 0; fi)"""


def container_command(job: Member) -> list[str]:
    """A command that is a list usually runs as it is, so that the image needs no shell."""
    lines = list(_wrapper(job))
    if isinstance(job.spec.command, list) and not lines:
        return job.spec.command
    program, arguments = launch.command_line(job)
    helpers = (script.HELPERS + launch.script_text(job), guard.definitions(job, _POD_AGE), _NOTE_USAGE)
    text = "\n".join((*helpers, f'set -- {program}"$@"', *lines))
    return ["/bin/sh", "-c", _IN_BASH_IF_THERE_IS_ONE, text, *arguments]


def _wrapper(job: Member) -> Iterator[str]:
    spec = job.spec
    scanned = dict.fromkeys((*spec.scan, *job.destination.hints.scan))
    further = (spec.stdout if path == STDOUT else path for path in scanned)
    evidence = [path for path in (*further, spec.stderr) if path]
    is_relative = spec.cwd and not spec.cwd.startswith("/")
    setup, setting_aside = list(launch.setup(job)), list(job_files.setting_outputs_aside(job))
    needs_a_shell = is_relative or spec.stdout or evidence or setup or setting_aside or guard.is_needed(job)
    if isinstance(spec.command, list) and not needs_a_shell:
        return
    yield "set -e"
    if spec.cwd and is_relative:
        yield f'cd "$HOME"{word(spec.cwd[1:])}' if spec.cwd.partition("/")[0] == "~" else f"cd -- {word(spec.cwd)}"
    for number, _ in job.earlier[-1:]:
        yield from job_files.keeping(spec.stdout, spec.stderr, number)
    yield from setting_aside
    showing = ":"
    if evidence:  # The Pod's log is all that we can read, so after a failure the ends of these files go there.
        paths = " ".join(map(word, evidence))
        succeeded = '[ "$1" = 0 ] && ! grep -qs pipeline= "$ASYNCRUNNER_EXIT_CODES_FILE"'
        showing = f'{succeeded} || for path in {paths}; do tail -c {_TAIL_OF_FILES} -- "$path" || :; done >&3'
    yield f"_ar_finish() {{ set +e; {showing}; _ar_note_usage; }}"
    yield "exec 3>&2; trap '_ar_finish $? 2>/dev/null' EXIT"
    yield from (*job_files.redirections(spec.stdout, spec.stderr), *setup, f'{guard.GUARD}"$@"')
