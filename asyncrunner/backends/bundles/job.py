"""A bundle as the scheduler sees it: an ordinary job, whose command is the supervisor."""

from pathlib import Path
from posixpath import dirname
from shlex import quote

from msgspec.structs import replace

from asyncrunner.backends.base import Member
from asyncrunner.backends.supervised import supervisor
from asyncrunner.model.log_files import batch_file
from asyncrunner.model.outcome import Outcome
from asyncrunner.model.spec import Job
from asyncrunner.model.state import Batch, Files
from asyncrunner.policy import bundling

PROGRAM = "supervisor.py"  # in the queue's folder
NO_PYTHON = 118  # as a bundle's exit status
_NO_PYTHON = "has no Python 3.6 or later, which a bundle needs; load one in the backend's `setup`, or turn `bundle` off"

# Red Hat 8 always has platform-python.
_START = f"""for python in python3 /usr/bin/python3 python /usr/libexec/platform-python; do
    "$python" -IS -c 'import sys; sys.exit(sys.version_info < (3, 6))' 2>/dev/null && exec "$python" -IS "$@"
done
echo "asyncrunner: $(uname -n) "{quote(_NO_PYTHON)} >&2; exit {NO_PYTHON}"""


def program_text() -> bytes:
    return Path(supervisor.__file__).read_bytes()


def name_of(batch: Batch, index: int) -> str:
    return f"{batch.key.rpartition('-')[2]}.{index}"


def members(batch: Batch) -> list[Member]:
    """The destination's `env`, `setup`, `stall` and `checkpoint` are for each attempt, and not for the supervisor."""
    queue, size = batch.serves, batch.request
    assert queue and size.walltime_s
    destination = replace(batch.placement.destination, env={}, setup=(), stall_s=None, checkpoint=None)
    room = map(str, (size.cores, size.memory_mb or 0, bundling.usable_walltime_s(size.walltime_s)))
    start, rest = ["bash", "--norc", "-c", _START, "bash", f"{queue}/{PROGRAM}", dirname(batch.folder), queue], [*room]
    files = Files(folder=batch.folder, cwd=batch.folder)
    names = (name_of(batch, index) for index in range(batch.size))
    return [Member(name, Job(command=[*start, name, "bundle", *rest]), 1, size, destination, files) for name in names]


def why_it_ran_nothing(batch: Batch, index: int, end: Outcome) -> str:
    if end.exit_code == NO_PYTHON:
        return f"node {end.node} {_NO_PYTHON}"
    said = "; ".join(each.text for each in end.evidence)
    log = f"see {batch_file(batch.folder, index, 'err')}"
    return f"its bundles end without running a job{f' ({said})' if said else ''}; {log}"
