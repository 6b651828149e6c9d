"""What a job's container runs."""

from collections.abc import Iterator

from asyncrunner.backends.base import Member
from asyncrunner.backends.shell import job_files, launch, script, snippets
from asyncrunner.backends.shell.snippets import word
from asyncrunner.model.state import STDOUT

_IN_BASH_IF_THERE_IS_ONE = 'exec "$(command -v bash || echo /bin/sh)" -c "$0" sh "$@"'
_TAIL_OF_FILES = 65536
# SIGTERM goes to the first process alone, and the container ends with it.
_RUN_AND_WAIT = """set +e
"$@" 3>&- &
_ar_child=$!
trap 'kill -TERM $_ar_child' TERM
while wait $_ar_child; _ar_status=$?; kill -0 $_ar_child 2>/dev/null; do :; done
exit $_ar_status"""


def container_command(job: Member) -> list[str]:
    """Most lists run as they are, so that an image needs no shell."""
    lines = list(_wrapper(job))
    if isinstance(job.spec.command, list) and not lines:
        return job.spec.command
    program, arguments = launch.command_line(job)
    helpers = script.HELPERS + launch.script_text(job) if lines else snippets.NEWLINE
    text = "\n".join((helpers, f'set -- {program}"$@"', *(lines or ['exec "$@"'])))
    return ["/bin/sh", "-c", _IN_BASH_IF_THERE_IS_ONE, text, *arguments]


def _wrapper(job: Member) -> Iterator[str]:
    spec = job.spec
    scanned = dict.fromkeys((*spec.scan, *job.destination.hints.scan))
    further = (spec.stdout if path == STDOUT else path for path in scanned)
    evidence = [path for path in (*further, spec.stderr) if path]
    is_relative = spec.cwd and not spec.cwd.startswith("/")
    setup, setting_aside = list(launch.setup(job)), list(job_files.setting_outputs_aside(job))
    if not (is_relative or spec.stdout or evidence or setup or setting_aside):
        return
    yield "set -e"
    if spec.cwd and is_relative:
        yield f'cd "$HOME"{word(spec.cwd[1:])}' if spec.cwd.partition("/")[0] == "~" else f"cd -- {word(spec.cwd)}"
    for number, _ in job.earlier[-1:]:
        yield from job_files.keeping(spec.stdout, spec.stderr, number)
    yield from setting_aside
    if not evidence:
        yield from (*job_files.redirections(spec.stdout, None), *setup, 'exec "$@"')
        return
    # The Pod's log is all that we can read, so after a failure the ends of these files go there.
    show = f'for path in {" ".join(map(word, evidence))}; do tail -c {_TAIL_OF_FILES} -- "$path" 2>/dev/null || :; done'
    succeeded = '[ "$1" = 0 ] && ! grep -qs pipeline= "$ASYNCRUNNER_EXIT_CODES_FILE"'
    yield f"_ar_show() {{ {succeeded} || {{ {show}; }} >&3; }}"
    yield "exec 3>&2; trap '_ar_show $?' EXIT"
    yield from (*job_files.redirections(spec.stdout, spec.stderr), *setup, _RUN_AND_WAIT)
