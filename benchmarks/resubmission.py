"""From an OOM kill on real Slurm until the next attempt is free to start."""

import asyncio
import random
import subprocess
import time
from functools import partial

from asyncrunner import Job, Runner
from benchmarks import clusters
from benchmarks.harness import US, apart, compare, take_turns
from benchmarks.spy import spying

MEMORY_MB = 500  # Snakemake runs twice more inside its job
# The sleep spreads the kills over a poll interval.
_SCRIPT = """[ -e killed ] && exec sleep 600
sleep {sleep:.2f}
perl -e '$n = {mib} * 2**20; $x = q(a); $x x= $n; sleep 60'
[ $? = 137 ] && date +%s.%N >killed
exit 137
"""
_SNAKEFILE = f"""rule hog:
    resources: mem_mb=lambda wildcards, attempt: {MEMORY_MB} * attempt, runtime=10, slurm_partition="main"
    shell: "sh hog.sh"
"""
_SNAKEMAKE_AT_ITS_FASTEST = (
    "--executor=slurm --jobs=1 --retries=1 --latency-wait=0 --scheduler=greedy --slurm-no-account "
    "--seconds-between-status-checks=1 --slurm-init-seconds-before-status-checks=1 --max-status-checks-per-second=100"
)


def version(snakemake):
    if not snakemake.exists():
        raise OSError(f"there is no {snakemake}; use `make bench`, or give --snakemake")
    return subprocess.check_output([snakemake, "--version"], text=True).strip()


def measure(bed, arguments):
    contenders = {US: _ours, "Snakemake": partial(_snakemake, arguments.snakemake)}
    samples = take_turns({name: partial(_turn, bed, work) for name, work in contenders.items()}, arguments.kills)
    return {"resubmission": {"title": "From an OOM kill to the next submission", **compare(samples, "s")}}


def _turn(bed, work):
    bed.begin_test()
    (bed.folder / "hog.sh").write_text(_SCRIPT.format(sleep=random.random(), mib=2 * MEMORY_MB))
    resubmitted_at = apart(work, bed.folder)
    requests = bed.admin("squeue", "--noheader", "--states=pending,running", "--format=%m").split()
    assert requests == [f"{2 * MEMORY_MB}M"], f"Slurm has {requests}, and not one job with twice the memory"
    bed.end_test()
    return resubmitted_at - float((bed.folder / "killed").read_text())


async def _ours(folder):
    """Under the default rules. We submit held, so it is the release that counts."""
    with spying("scontrol") as next_command:
        config = clusters.config({"type": "slurm", "workdir": str(folder), "poll": "1s"})
        async with Runner(config, clusters.new_state()) as runner:
            await runner.submit(Job(command="sh hog.sh", cwd=str(folder), memory=f"{MEMORY_MB}M"))
            return await asyncio.to_thread(_time_of, "scontrol release", next_command, folder)


def _snakemake(program, folder):
    (folder / "Snakefile").write_text(_SNAKEFILE)
    command = [program, *_SNAKEMAKE_AT_ITS_FASTEST.split()]
    with (
        spying("sbatch") as next_command,
        open(folder / "log", "w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process,
    ):
        try:
            return _time_of("sbatch", next_command, folder)
        finally:
            process.kill()


def _time_of(command, next_command, folder):
    while not (next_command().startswith(command) and (folder / "killed").exists()):
        pass
    return time.time()
