"""The trials of `scale` that run the command. They import little, since all that a process holds is counted."""

import json
import os
import re
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, redirect_stdout
from pathlib import Path

import psutil

from benchmarks import simulated_slurm

SLOTS = 5000


def _usage(pid):
    """Its own, without the scheduler's commands. The peak of `getrusage` would include that of its parent."""
    times, status = psutil.Process(pid).cpu_times(), Path(f"/proc/{pid}/status").read_text()
    return {
        "CPU-s": times.user + times.system,
        "peak memory, MB": int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6,
    }


def run_file(version, folder, count, padding=0):
    """`asyncrunner run` of a file of commands, until Slurm has all it has slots for, and on until all are stored."""
    backend = simulated_slurm.install(folder, "run") | {"max_active": SLOTS, "poll": "1s"}
    config, jobs = Path(folder, "config.yaml"), Path(folder, "jobs.txt")
    config.write_text(json.dumps({"backends": {"hpc": backend}, "destinations": {"d": {"memory": "1G"}}}))
    with jobs.open("w") as file:
        file.writelines(f"bwa mem ref.fa sample-{n}.fq >sample-{n}.sam{' x' * (padding // 2)}\n" for n in range(count))
    words = version.command("run", jobs, "--config", config, "--state", f"{folder}/state")
    goals = {
        "released": lambda: sum(batch["size"] for batch in simulated_slurm.batches(folder)) >= min(count, SLOTS),
        "stored": lambda: _stored(folder) == count,
    }
    figures, start = {}, time.perf_counter()
    with open(f"{folder}/errors", "w") as errors, subprocess.Popen(words, stdout=errors, stderr=errors) as run:
        try:
            for what, is_reached in goals.items():
                while not is_reached():
                    assert run.poll() is None, Path(errors.name).read_text()
                    time.sleep(0.1)
                usage = {"time, s": time.perf_counter() - start} | _usage(run.pid)
                figures |= {f"{what}: {name}": value for name, value in usage.items()}
            return figures
        finally:
            run.terminate()


def _stored(folder):
    with closing(sqlite3.connect(f"{folder}/state/state.sqlite", timeout=60)) as database:
        return database.execute("SELECT max(id) FROM jobs").fetchone()[0]


def command(*words):
    """One that must succeed, in this process."""
    start = time.perf_counter()
    from asyncrunner.cli import main

    sys.argv[1:] = words
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        try:
            main()
        except SystemExit as end:
            assert not end.code, f"{words} ended with {end.code}"
    return {"time, s": time.perf_counter() - start} | _usage(os.getpid())
