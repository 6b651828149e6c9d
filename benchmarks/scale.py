"""100,000 jobs in one process, against a SIMULATED Slurm."""

import statistics
from collections import defaultdict

from benchmarks import scale_trials as trials
from benchmarks.harness import apart, count, figure, on_disk


def add_arguments(parser):
    parser.add_argument("--jobs", type=count, default=100_000, help="the other sizes follow from it")
    parser.add_argument("--rounds", type=count, default=3)


def measure(arguments):
    samples = defaultdict(lambda: defaultdict(list))
    for _ in range(arguments.rounds):
        for title, figures in _round(max(100, arguments.jobs // 100 * 100)):
            for name, value in figures.items():
                samples[title][name].append(value)
    return {
        "scheduler": "simulated",
        "rounds": arguments.rounds,
        "trials": {
            title: {
                name: {"median": statistics.median(all_), "least": min(all_), "most": max(all_)}
                for name, all_ in figures.items()
            }
            for title, figures in samples.items()
        },
    }


def show(result):
    print(f"The scheduler is simulated. Medians and ranges of {result['rounds']} rounds.")
    for title, figures in result["trials"].items():
        print(f"\n{title}")
        for name, row in figures.items():
            print(f"  {name:32}{figure(row['median']):>10}   {figure(row['least'])} to {figure(row['most'])}")


def _round(jobs):
    for size in (jobs // 10, jobs):
        with on_disk() as folder:
            yield f"{size:,} live jobs", apart(trials.live, folder, size)
            yield f"a restart with {size:,} live jobs", apart(trials.restart, folder, size)
    for state, who in (("OUT_OF_MEMORY", "Slurm says"), ("FAILED", "only their logs say")):
        with on_disk() as folder:
            yield f"{jobs // 10:,} jobs out of memory at once, as {who}", apart(trials.burst, folder, jobs // 10, state)
    with on_disk() as folder:
        apart(trials.start_up, folder)  # creates the store
        yield "a store with no jobs", apart(trials.start_up, folder)
        yield f"{jobs:,} whole lives", apart(trials.lives, folder, jobs)
        trials.fill(folder, 10 * jobs)
        yield (
            f"a store with {10 * jobs:,} finished jobs",
            apart(trials.start_up, folder) | apart(trials.queries, folder, 10 * jobs),
        )
