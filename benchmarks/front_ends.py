"""Real Slurm: a Snakefile beside Snakemake's Slurm plug-in, and Executor.map beside submitit's map_array."""

import json
import os
import subprocess
import time
from functools import partial
from pathlib import Path

from benchmarks import clusters
from benchmarks.harness import US, column, compare, count, show_tables, take_turns
from benchmarks.spy import counting

STAGES = ("trim", "align", "count")
MEMORY_MB = 500  # the peer's jobs hold two more Snakemakes
PEER = "snakemake-executor-plugin-slurm"
_COMMANDS = ("sbatch", "srun", "squeue", "sacct", "scontrol", "scancel", "sinfo", "sacctmgr", "sshare")

_RULE = """
rule {stage}:
    input: {input}
    output: "{stage}/{{n}}"
    resources: mem_mb={memory}, runtime=10, slurm_partition="main"
    params: mib=lambda wildcards: {hog} if int(wildcards.n) % 10 == {tenth} else 1
    shell: "perl -e '$n = {{params.mib}} * 2**20; $x = q(a); $x x= $n' && touch {{output}}"
"""
_FOR_ALL = "--jobs=1000 --latency-wait=5 --scheduler=greedy --max-jobs-per-timespan=1000/1s"
_PEER_AT_ITS_FASTEST = (
    "--executor=slurm --retries=1 --slurm-no-account --seconds-between-status-checks=1 "
    "--slurm-init-seconds-before-status-checks=1 --max-status-checks-per-second=100"
)
_SNAKEMAKES = {
    US: "--executor=asyncrunner",
    "Slurm plug-in": _PEER_AT_ITS_FASTEST,
    "Slurm plug-in, with arrays": f"{_PEER_AT_ITS_FASTEST} --slurm-array-jobs=all",
}

# Each prints the seconds from the call until Slurm has all its jobs, free to start. Both have made two calls before.
_MAPS = {
    f"{US} Executor.map": """
import asyncrunner
pool = asyncrunner.Executor("asyncrunner.yaml", params=LATER)
warm_up = pool.map(abs, range(2))
until_slurm_has(2)
start, results = time.perf_counter(), pool.map(abs, range(SIZE))
""",
    "submitit map_array": """
import submitit
executor = submitit.AutoExecutor("logs", cluster="slurm")
executor.update_parameters(slurm_additional_parameters=LATER, slurm_array_parallelism=SIZE)
executor.map_array(abs, range(2))
until_slurm_has(2)
start, jobs = time.perf_counter(), executor.map_array(abs, range(SIZE))
""",
    "map_array through our plug-in": """
import submitit
executor = submitit.AutoExecutor("logs", cluster="asyncrunner")
executor.update_parameters(slurm_additional_parameters=LATER)
executor.map_array(abs, range(2))
until_slurm_has(2)
start, jobs = time.perf_counter(), executor.map_array(abs, range(SIZE))
""",
}
_AROUND_A_MAP = """
import os, re, subprocess, time
SIZE, LATER = {size}, {{"begin": "now+1day"}}

def until_slurm_has(wanted):
    while True:
        lines = subprocess.check_output(["squeue", "--noheader", "--states=pending", "--format=%Q %K"], text=True)
        spans = [re.search(r"^[1-9]\\d* (\\d+)-(\\d+)", line) for line in lines.splitlines()]
        if sum(int(span[2]) - int(span[1]) + 1 for span in spans if span) == wanted:
            return
        time.sleep(0.05)
{text}
until_slurm_has(SIZE + 2)
print(time.perf_counter() - start, flush=True)
os._exit(0)
"""

show = show_tables


def add_arguments(parser):
    parser.add_argument("--samples", type=count, default=100, help="each goes through three rules")
    parser.add_argument("--calls", type=count, default=5000)
    parser.add_argument("--rounds", type=count, default=3)
    parser.add_argument("--part", action="append", choices=PARTS, help="default: all")
    parser.add_argument("--poll", default="10s", help="ours, for the Snakefile")
    parser.add_argument("--without-arrays", action="store_true", help="leave out the Slurm plug-in's turn with arrays")


def measure(arguments):
    from tests.support import front_ends

    # Apart, since wherever the peer is installed it runs scontrol at each start of Snakemake.
    ours, theirs, tables = front_ends.install(), front_ends.install(PEER), {}
    names = ("asyncrunner", "snakemake", PEER, "submitit")
    ask = f"import importlib.metadata as m; print(*map(m.version, {names}))"
    versions = dict(
        zip(names, subprocess.check_output([theirs / "python", "-I", "-c", ask], text=True).split(), strict=True)
    )
    with clusters.started("Slurm") as bed:
        os.environ.pop("PYTHONPATH", None)
        versions["Slurm"] = bed.admin("sbatch", "--version").split()[-1]
        for part in arguments.part or PARTS:
            tables |= PARTS[part](bed, ours, theirs, arguments)
    return {"versions": versions, "tables": tables}


def _workflow(bed, ours, theirs, arguments):
    names = list(_SNAKEMAKES)[: 2 if arguments.without_arrays else None]
    turns = {name: partial(_run_snakemake, bed, ours if name == US else theirs, arguments, name) for name in names}
    samples, title = take_turns(turns, arguments.rounds), f"A Snakefile of {len(STAGES) * arguments.samples} jobs"
    return {
        "workflow": {"title": title, **compare(column(samples, "seconds"), "s")},
        "workflow_calls": {"title": title, **compare(column(samples, "calls"), "calls to Slurm")},
        "workflow_own_calls": {"title": title, **compare(column(samples, "not_srun"), "calls other than srun")},
    }


def _run_snakemake(bed, programs, arguments, name):
    _begin(bed, poll=arguments.poll)
    memory = MEMORY_MB if name == US else f"lambda wildcards, attempt: {MEMORY_MB} * attempt"
    text = f'rule all:\n    input: expand("{STAGES[-1]}/{{n}}", n=range({arguments.samples}))\n'
    for tenth, (before, stage) in enumerate(zip((None, *STAGES), STAGES, strict=False)):
        source = f'"{before}/{{n}}"' if before else "[]"
        text += _RULE.format(stage=stage, input=source, memory=memory, hog=MEMORY_MB, tenth=tenth)
    (bed.folder / "Snakefile").write_text(text)
    line = [programs / "snakemake", *f"{_FOR_ALL} {_SNAKEMAKES[name]}".split()]
    with counting(*_COMMANDS) as calls, open(bed.folder / "log", "w") as log:
        start = time.perf_counter()
        status = subprocess.run(line, cwd=bed.folder, stdout=log, stderr=log).returncode
        took, counts = time.perf_counter() - start, calls()
    made = len(list(bed.folder.glob(f"{STAGES[-1]}/*")))
    assert not status and made == arguments.samples, (bed.folder / "log").read_text()[-3000:]
    bed.end_test()
    return {"seconds": took, "calls": counts.total(), "not_srun": counts.total() - counts["srun"]}


def _maps(bed, programs, _theirs, arguments):
    turns = {name: partial(_run_map, bed, programs, arguments.calls, text) for name, text in _MAPS.items()}
    return {
        "map": {"title": f"Queueing {arguments.calls:,} calls", **compare(take_turns(turns, arguments.rounds), "s")}
    }


def _run_map(bed, programs, size, text):
    from tests.support.helpers import background_runner, stop

    _begin(bed, max_active=size + 2)
    program = _AROUND_A_MAP.format(size=size, text=text)
    took = subprocess.check_output([programs / "python", "-c", program], cwd=bed.folder, timeout=clusters.PATIENCE_S)
    stop(background_runner(bed.folder / ".asyncrunner"))
    bed.end_test()
    while bed.admin("squeue", "--noheader", "--states=all").count("\n") > 50:  # they would be in the next one's polls
        time.sleep(1)
    return float(took)


def _begin(bed, **backend):
    bed.begin_test()
    config = {"backends": {"hpc": {"type": "slurm", "workdir": str(bed.folder / "jobs"), **backend}}}
    Path(bed.folder, "asyncrunner.yaml").write_text(json.dumps(config))


PARTS = {"snakemake": _workflow, "map": _maps}
