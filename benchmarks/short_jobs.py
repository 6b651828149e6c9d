"""One-line jobs: in bundles on real Slurm, and on this machine against xargs and HyperQueue."""

import asyncio
import json
import os
import subprocess
import sys
import time
from collections import Counter
from contextlib import chdir
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

import psutil

from asyncrunner import Config, Job, Runner, StateFolder
from benchmarks import clusters
from benchmarks.harness import TREE, US, column, compare, count, on_disk, seconds, show_tables, take_turns

BUNDLE = {"cores": 8, "memory": "4G", "walltime": "1h"}
HOGS, SLEEPERS, WATCHED_S = 20, 64, 20
HOG = "perl -e '$x = q(a); $x x= 300 * 2**20; sleep 1'"

# It listens on all interfaces, so it gets a network namespace of its own.
IN_A_NAMESPACE = ("unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
HYPERQUEUE = """
import sys
from hyperqueue import Job, LocalCluster
from hyperqueue.cluster import WorkerConfig
with LocalCluster() as cluster:
    cluster.start_worker(WorkerConfig(cores=int(sys.argv[2])))
    client, job = cluster.client(), Job()
    for line in open(sys.argv[1]):
        job.program(["bash", "-c", line])
    assert client.wait_for_jobs([client.submit(job)])
"""


def add_arguments(parser):
    parser.add_argument("--bundled-jobs", type=count, default=20_000)
    parser.add_argument("--plain-jobs", type=count, default=500, help="for the rate without bundles")
    parser.add_argument("--local-jobs", type=count, default=5000)
    parser.add_argument("--rounds", type=count, default=3)
    parser.add_argument("--part", action="append", choices=PARTS, help="default: all")


def measure(arguments):
    parts, tables = arguments.part or PARTS, {}
    versions = clusters.versions(*["hyperqueue"] * ("local" in parts))
    for part in parts:
        tables |= PARTS[part](arguments)
    return {"versions": versions, "tables": tables}


show = show_tables


def _lines(size, hogs=0):
    return [f"{HOG} # {n}" if hogs and n % (size // hogs) == size // hogs // 2 else f"true {n}" for n in range(size)]


def _run(lines, config=None):
    """`asyncrunner run`, from its start to its exit. Gives the seconds and the jobs."""
    with chdir(mkdtemp(dir=os.getcwd())):
        Path("jobs.txt").write_text("\n".join(lines))
        Path("asyncrunner.yaml").write_text(json.dumps(config or {}))
        run = partial(subprocess.run, check=True, capture_output=True)
        return seconds(run, TREE.command("run", "jobs.txt")), asyncio.run(_stored_jobs())


async def _stored_jobs():
    async with StateFolder() as folder:
        jobs = await folder.jobs()
    assert {job.state for job in jobs} == {"succeeded"}
    return jobs


def _on_slurm(arguments):
    with clusters.started("Slurm") as bed:

        def ids():
            return set(bed.admin("sacct", "--allusers", "--allocations", "-nP", "--array", "--format=JobID").split())

        def turn(size, bundle, hogs=0, **backend):
            bed.begin_test()
            config = {
                "backends": {"hpc": bed.backend(**{"poll": "1s"} | backend)},
                "destinations": {"short": {"memory": "200M", "bundle": bundle}},
            }
            before = ids()
            took, jobs = _run(_lines(size, hogs), config)
            time.sleep(3)  # for accounting
            grown = Counter(job.job.command.startswith(HOG) for job in jobs if len(job.attempts) > 1)
            figures = {"rate": size / took, "jobs": len(ids() - before)}
            return figures | ({"hogs": grown[True], "neighbours": grown[False]} if hogs else {})

        many = arguments.bundled_jobs
        samples = take_turns(
            {
                f"{arguments.plain_jobs:,} without bundles": partial(turn, arguments.plain_jobs, False),
                f"{many:,} in bundles": partial(turn, many, BUNDLE),
                "at the default poll": partial(turn, many, BUNDLE, poll="10s"),
                f"with {HOGS} hogs": partial(turn, many, BUNDLE, HOGS),
            },
            arguments.rounds,
        )
    titles = {
        "rate": ("on Slurm, over SSH", "jobs a second"),
        "jobs": ("Slurm jobs", "jobs"),
        "hogs": ("hogs that grew", "jobs"),
        "neighbours": ("other jobs that were run again", "jobs"),
    }
    return {key: {"title": title, **compare(column(samples, key), unit)} for key, (title, unit) in titles.items()}


def _here(arguments):
    lines, cores = _lines(arguments.local_jobs), str(len(os.sched_getaffinity(0)))

    def timed(*command):
        return seconds(partial(subprocess.run, check=True, capture_output=True, cwd=mkdtemp(dir=".")), command)

    with on_disk() as folder, chdir(folder):
        (listed := Path(folder, "jobs.txt")).write_text("\n".join(lines))
        contenders = {
            "xargs -P": partial(timed, "xargs", "-a", listed, "-d\\n", "-n1", "-P", cores, "bash", "-c"),
            US: lambda: _run(lines)[0],
            "HyperQueue": partial(timed, *IN_A_NAMESPACE, sys.executable, "-c", HYPERQUEUE, listed, cores),
        }
        samples = take_turns(contenders, arguments.rounds)
    return {"local": {"title": f"{len(lines):,} jobs on this machine", **compare(samples, "s")}}


def _watching(arguments):
    with on_disk() as folder, chdir(folder):
        samples = take_turns({US: lambda: asyncio.run(_share_of_a_core())}, arguments.rounds)
    return {
        "watching": {"title": f"the supervisor of {SLEEPERS} sleeping jobs", **compare(samples, "% of a core", 100)}
    }


async def _share_of_a_core():
    config, state = Config(backends={"here": {"type": "local", "max_active": SLEEPERS}}), clusters.new_state()
    async with Runner(config, state) as runner:
        jobs = [Job(name=f"j{n}", command="sleep 600; true", memory="100M") for n in range(SLEEPERS)]
        await runner.submit_many(jobs)
        while (await runner.counts())["running"] < SLEEPERS:
            await asyncio.sleep(0.1)
        await asyncio.sleep(2)
        lines = ((each, " ".join(each.info["cmdline"] or ())) for each in psutil.process_iter(["cmdline"]))
        [supervisor] = (each for each, line in lines if state in line and "supervisor.py" in line)
        before = sum(supervisor.cpu_times()[:2])
        await asyncio.sleep(WATCHED_S)
        used = sum(supervisor.cpu_times()[:2]) - before
        await runner.cancel([job.name for job in jobs])
    return used / WATCHED_S


PARTS = {"slurm": _on_slurm, "local": _here, "watching": _watching}
