"""Real HTCondor: submitting, against one bare condor_submit of the same jobs."""

from functools import partial

from benchmarks import clusters
from benchmarks.harness import add_release_option, compare, contending_versions, count, seconds, show_tables, take_turns

NOWHERE = {"requirements": "false"}  # released, and yet they do not start
IDLE = "1"

show = show_tables


def add_arguments(parser):
    parser.add_argument("--jobs", type=count, default=5000)
    parser.add_argument("--rounds", type=count, default=3)
    add_release_option(parser)


def measure(arguments):
    size = arguments.jobs
    contenders = {ours.name: partial(_ours, ours) for ours in contending_versions(arguments)}
    contenders |= {"bare condor_submit": _bare, "bare, with skip_filechecks": partial(_bare, check=False)}
    with clusters.started("Htcondor") as bed:
        versions = clusters.versions() | {"HTCondor": bed.admin("condor_q", "-version").split()[1]}
        works = {name: partial(_turn, bed, work, size) for name, work in contenders.items()}
        table = {"title": f"Submitting {size:,} jobs to HTCondor", **compare(take_turns(works, arguments.rounds), "s")}
    return {"versions": versions, "tables": {"submission": table}}


def _turn(bed, work, size):
    bed.begin_test()
    took = work(bed, size)
    assert bed.admin("condor_q", "-af", "JobStatus").split() == [IDLE] * size, f"the pool has not {size} idle jobs"
    bed.end_test()
    return took


def _ours(ours, bed, size):
    """Over SSH, which makes us the pool's user. Its jobs could not read root's files."""
    backend = bed.backend(max_active=size)
    del backend["poll"]
    return ours.call(clusters.submit, backend, NOWHERE, size, clusters.new_state())


def _bare(bed, size, check=True):
    """Each job has its own arguments, stdout and stderr, and they share an event log, as ours do."""
    commands = NOWHERE | {
        "executable": "/bin/echo",
        "arguments": "$(Process)",
        "skip_filechecks": not check,
        "log": "events",
    }
    commands |= {"output": "$(Process).out", "error": "$(Process).err", "notification": "never"}
    commands |= {"transfer_executable": False, "should_transfer_files": "NO"}
    description = "".join(f"{name} = {value}\n" for name, value in commands.items()) + f"queue {size}\n"
    return seconds(lambda: bed.admin("condor_submit", "-terse", "-", input=description, cwd=bed.folder))
