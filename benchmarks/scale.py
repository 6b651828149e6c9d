"""100,000 jobs in flight and 1,000,000 in a file, against a SIMULATED Slurm."""

from collections import defaultdict

from benchmarks import command_trials
from benchmarks import scale_trials as trials
from benchmarks.harness import US, add_release_option, compare, contending_versions, count, figure, on_disk

LONG_COMMAND = 50_000  # bytes


def add_arguments(parser):
    parser.add_argument("--jobs", type=count, default=100_000, help="the other sizes follow from it")
    parser.add_argument("--rounds", type=count, default=3)
    parser.add_argument("--part", action="append", choices=PARTS, help="default: all")
    add_release_option(parser)


def measure(arguments):
    jobs, versions = max(100, arguments.jobs // 100 * 100), contending_versions(arguments)
    samples = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for part in arguments.part or PARTS:
        for version in versions * arguments.rounds:
            for title, figures in PARTS[part](version, jobs):
                for name, value in figures.items():
                    samples[title][name][version.name].append(value)
    return {
        "scheduler": "simulated",
        "rounds": arguments.rounds,
        "trials": {
            title: {name: compare(values, name)["rows"] for name, values in figures.items()}
            for title, figures in samples.items()
        },
    }


def show(result):
    print(f"The scheduler is simulated. Medians and ranges of {result['rounds']} rounds. A ratio is theirs over ours.")
    for title, figures in result["trials"].items():
        print(f"\n{title}")
        for name, rows in figures.items():
            line = f"  {name:34}"
            for contender, row in rows.items():
                cell = f"{figure(row['median']):>9} ({figure(row['least'])} to {figure(row['most'])})"
                line += f"{cell:32}" if contender == US else f"{contender}:{cell:32}{row['ratio']:8.2f}x"
            print(line.rstrip())


def _lives(version, jobs):
    with on_disk() as folder:
        version.call(trials.start_up, folder)  # creates the store
        yield "a store with no jobs", version.call(trials.start_up, folder)
        yield f"{jobs:,} whole lives", version.call(trials.lives, folder, jobs)
        yield f"a store with {jobs:,} finished jobs", version.call(trials.start_up, folder)


def _in_flight(version, jobs):
    for size in (jobs // 10, jobs):
        with on_disk() as folder:
            yield f"{size:,} live jobs", version.call(trials.live, folder, size)
            yield f"a restart with {size:,} live jobs", version.call(trials.restart, folder, size)


def _requests(version, jobs):
    with on_disk() as folder:
        yield f"requests among {jobs:,} live jobs", version.call(trials.requests, folder, jobs)


def _bursts(version, jobs):
    for state, who in (("OUT_OF_MEMORY", "Slurm says"), ("FAILED", "only their logs say")):
        with on_disk() as folder:
            title = f"{jobs // 10:,} jobs out of memory at once, as {who}"
            yield title, version.call(trials.burst, folder, jobs // 10, state)


def _backlog(version, jobs):
    for size in (jobs // 100, 10 * jobs):
        with on_disk() as folder:
            yield f"`run` of {size:,} lines", command_trials.run_file(version, folder, size)
            state, among = f"--state={folder}/state", f"among {size:,}, with no runner"
            first = version.call(trials.first_name, folder)
            yield f"`cancel` of one job {among}", version.call(command_trials.command, "cancel", state, first)
            yield f"`status --json` {among}", version.call(command_trials.command, "status", state, "--json")
            yield f"queries {among}", version.call(trials.queries, folder, size, first)


def _long_commands(version, jobs):
    with on_disk() as folder:
        title = f"`run` of {jobs // 50:,} commands of {LONG_COMMAND // 1000} kB"
        yield title, command_trials.run_file(version, folder, jobs // 50, LONG_COMMAND)


def _failures(version, jobs):
    if version.name == US:  # the release has no groups
        with on_disk() as folder:
            version.call(trials.fail, folder, jobs)
            for words in (["status", "--failed"], ["status", "--csv"], ["explain", "S77"]):
                title = f"`{' '.join(words)}` among {jobs:,} failures"
                yield title, version.call(command_trials.command, *words, f"--state={folder}/state")


PARTS = {
    "lives": _lives,
    "in-flight": _in_flight,
    "requests": _requests,
    "bursts": _bursts,
    "backlog": _backlog,
    "long-commands": _long_commands,
    "failures": _failures,
}
