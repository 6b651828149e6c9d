"""How a job's command is started: its variables, its destination's `setup`, and the shell for a string."""

import os
import re
import shlex
from collections.abc import Iterator
from functools import lru_cache

from asyncrunner.backends.base import Member
from asyncrunner.backends.shell import guard, pipelines, snippets
from asyncrunner.backends.shell.snippets import word
from asyncrunner.model.resources import Resources

OUR_VARIABLE = re.compile(r"\$(\{)?(ASYNCRUNNER_(?:JOB|ATTEMPT|CORES|MEMORY_MB|WALLTIME_S))(?(1)\}|\b)")

HELPERS = f"""{snippets.NEWLINE}
{snippets.NEED}
_ar_check() {{ [ "$1" = 0 ] || {{ printf 'asyncrunner: setup failed: %s\\n' "$2" >&2; exit "$1"; }}; }}"""

_SCRIPT_COPY = '"${_ar_files:-${TMPDIR:-/tmp}/asyncrunner-$$}.script"'

# For a string: bash, if that runs our script. A backend may set `_ar_launcher` to a command that starts it.
_NEW_SHELL = '${_ar_launcher-} "${BASH:-/bin/sh}" ${BASH:+--norc} -c'

# Bash computes or resets these, until they are unset. It takes UID and EUID from its environment, but lets nothing
# assign them. So none of them is exported by our script: `env` gives them to the command.
_RESET_BY_BASH = frozenset(
    {"RANDOM", "SRANDOM", "SECONDS", "LINENO", "EPOCHSECONDS", "EPOCHREALTIME", "HISTCMD", "GROUPS", "DIRSTACK"}
    | {"FUNCNAME", "IFS", "OPTIND", "OPTERR", "PS1", "PS2", "PS4", "COMP_WORDBREAKS"}
)
_SPECIAL_TO_BASH = _RESET_BY_BASH | {"UID", "EUID"}


def environment(job: Member) -> dict[str, str]:
    ours = {"ASYNCRUNNER_JOB": job.name, **_of_attempt(job.number, job.request)}
    theirs = job.destination.env | job.spec.env
    return {name: OUR_VARIABLE.sub(lambda match: ours[match[2]], value) for name, value in theirs.items()} | ours


def start(job: Member) -> str:
    """Shell that ends by becoming the command. It needs HELPERS and `batch_helpers`."""
    program, arguments = command_line(job)
    prepared = "".join([f"{step}; " for step in setup(job)])
    run = guard.GUARD if guard.is_needed(job) else "exec "
    return f"export {_exports(job)}; {prepared}trap - EXIT; {run}{program}{' '.join(map(word, arguments))}"


def batch_helpers(job: Member) -> str:
    """The shell helpers that depend on the job, but are the same for its whole batch."""
    return script_text(job) + (f"\n{guard.definitions(job)}" if guard.is_needed(job) else "")


def script_text(job: Member) -> str:
    """The user's script on one line, so that no scheduler reads its directives. Each attempt runs its own copy."""
    return f"\n_ar_script={word(os.fsdecode(job.script.text))}" if job.script else ""


def setup(job: Member) -> Iterator[str]:
    """`setup` lines run without `set -e`, which sites' scripts are not written for, and which misses `a && b`."""
    if job.script:
        yield f'printf %s "$_ar_script" >{_SCRIPT_COPY}'
        yield f"chmod u+x {_SCRIPT_COPY} 2>/dev/null || :"  # for a script that starts "$0"
        yield from snippets.need_module(os.fsdecode(job.script.text))
    for line in job.destination.setup:
        yield from (*snippets.need_first_word(line), *snippets.need_module(line))
        yield f"set +e; eval {word(line)}; _ar_check $? {word(line)}"
    if isinstance(job.spec.command, str):
        yield from snippets.need_module(job.spec.command)
        if preamble := _preamble(job.spec.command, _special_variables(job)):
            yield f"export _ar_preamble={word(preamble)}"


def command_line(job: Member) -> tuple[str, list[str]]:
    """What to run after `setup`: some shell words, and then arguments."""
    command, special = job.spec.command, _special_variables(job)
    env = f'"$(command -pv env)" {_assignments(special)} ' if special else ""
    if job.script:  # through its interpreter, because a shared disk may forbid running what is on it
        return f"{env}{' '.join(map(word, job.script.interpreter))} {_SCRIPT_COPY} ", list(command[1:])
    if isinstance(command, list):
        return env, command
    if _preamble(command, special):
        # On the command's first line, so that its line numbers stay. Short, since a syntax error quotes the line.
        command = f'eval "$_ar_preamble"; {command}'
    return f"{env}{_NEW_SHELL} ", [command]


def _preamble(command: str, special: dict[str, str]) -> str:
    lines = [f"unset {name}; export {name}={shlex.quote(special[name])}" for name in special if name in _RESET_BY_BASH]
    lines += pipelines.traps(command)
    return "\n".join(["unset _ar_preamble", *lines]) if lines else ""


def _special_variables(job: Member) -> dict[str, str]:
    if _SPECIAL_TO_BASH.isdisjoint(job.spec.env) and _SPECIAL_TO_BASH.isdisjoint(job.destination.env):
        return {}
    return {name: value for name, value in environment(job).items() if name in _SPECIAL_TO_BASH}


def _exports(job: Member) -> str:
    if job.destination.env or job.spec.env:
        return _assignments({name: value for name, value in environment(job).items() if name not in _SPECIAL_TO_BASH})
    return f"ASYNCRUNNER_JOB={word(job.name)} {_shared_assignments(job.number, job.request)}"


def _of_attempt(number: int, request: Resources) -> dict[str, str]:
    return {
        "ASYNCRUNNER_ATTEMPT": str(number),
        "ASYNCRUNNER_CORES": str(request.cores or 1),
        "ASYNCRUNNER_MEMORY_MB": str(request.memory_mb or ""),
        "ASYNCRUNNER_WALLTIME_S": str(request.walltime_s or ""),
    }


@lru_cache(maxsize=16)  # most members of a batch can share one string
def _shared_assignments(number: int, request: Resources) -> str:
    return _assignments(_of_attempt(number, request))


def _assignments(variables: dict[str, str]) -> str:
    return " ".join(f"{name}={word(value)}" for name, value in variables.items())
