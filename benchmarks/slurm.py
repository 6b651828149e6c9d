"""Real Slurm: submitting, polling and resubmitting against PSI/J, submitit and Snakemake, and a slow SSH link."""

import asyncio
import resource
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from asyncrunner import Runner
from benchmarks import clusters, resubmission
from benchmarks.harness import (
    TREE,
    US,
    add_release_option,
    column,
    compare,
    contending_versions,
    count,
    seconds,
    show_tables,
    take_turns,
)
from benchmarks.proxy import Link
from benchmarks.spy import spying

LATER = {"begin": "now+1day"}  # released, and yet they do not start
POLL_S, POLLS = 1, 4
ROUND_TRIP_S = 0.05
PSIJ_THREADS = 4

show = show_tables


def add_arguments(parser):
    parser.add_argument("--jobs", type=count, default=5000)
    parser.add_argument("--rounds", type=count, default=3)
    parser.add_argument("--kills", type=count, default=5, help="rounds of resubmission")
    parser.add_argument("--part", action="append", choices=PARTS, help="default: all")
    parser.add_argument("--snakemake", type=Path, default=Path(__file__).parents[1] / "build/snakemake/bin/snakemake")
    parser.add_argument("--without-psij", action="store_true", help="it takes longer than all the others together")
    add_release_option(parser)


def measure(arguments):
    parts, versions, tables = arguments.part or PARTS, clusters.versions("psij-python", "submitit"), {}
    if "resubmission" in parts:
        arguments.snakemake = arguments.snakemake.absolute()
        versions["snakemake"] = resubmission.version(arguments.snakemake)
    with clusters.started("Slurm") as bed:
        versions["Slurm"] = bed.admin("sbatch", "--version").split()[-1]
        for part in parts:
            tables |= PARTS[part](bed, arguments)
    return {"versions": versions, "tables": tables}


def _submission(bed, arguments):
    size = arguments.jobs
    contenders = {
        f"{US} over SSH": partial(_ours_over_ssh, bed.ssh),
        "submitit map_array": _submitit,
        "PSI/J": _psij,
        "bare sbatch --array": _bare,
    }
    if arguments.without_psij:
        del contenders["PSI/J"]
    works = {ours.name: partial(_turn, bed, _ours, size, ours) for ours in contending_versions(arguments)}
    works |= {name: partial(_turn, bed, work, size) for name, work in contenders.items()}
    samples = take_turns(works, arguments.rounds)
    poll = f"A quiet poll of {size:,} jobs"
    return {
        "submission": {"title": f"Submitting {size:,} jobs to Slurm", **compare(column(samples, "seconds"), "s")},
        "poll": {"title": f"{poll}, with its commands", **compare(column(samples, "cpu"), "ms of CPU", 1000)},
        "poll_own": {"title": f"{poll}, Python alone", **compare(column(samples, "own_cpu"), "ms of CPU", 1000)},
        "poll_commands": {"title": poll, **compare(column(samples, "commands"), "commands a poll interval")},
    }


def _slow_link(bed, arguments):
    sizes = sorted({max(1, arguments.jobs // part) for part in (1000, 10, 1)})
    works = {f"{size:,} jobs": partial(_turn, bed, partial(_ours_far_away, bed.ssh), size) for size in sizes}
    samples = take_turns(works, arguments.rounds)
    title = f"Submitting over SSH with {1000 * ROUND_TRIP_S:.0f} ms added"
    return {
        "round_trips": {"title": title, **compare(column(samples, "round_trips"), "round trips")},
        "slow_link": {"title": title, **compare(column(samples, "seconds"), "s")},
    }


PARTS = {"submission": _submission, "ssh": _slow_link, "resubmission": resubmission.measure}


def _turn(bed, work, size, version=TREE):
    bed.begin_test()
    figures = version.call(work, bed.folder, size)
    priorities = bed.admin("squeue", "--noheader", "--array", "--states=pending", "--format=%Q").split()
    assert len(priorities) == size and "0" not in priorities, f"Slurm does not have {size} released jobs"
    bed.end_test()
    while bed.admin("squeue", "--noheader", "--states=all").count("\n") > 50:  # they would be in the next one's polls
        time.sleep(1)
    return figures


def _backend(folder, size, **more):
    return {"type": "slurm", "workdir": str(folder), "max_active": size, **more}


async def _ours(folder, size):
    took = await clusters.submit(_backend(folder, size), LATER, size, state := clusters.new_state())
    async with Runner(clusters.config(_backend(folder, size, poll=f"{POLL_S}s"), params=LATER), state) as runner:
        polling = await asyncio.to_thread(_cost_of_polls)
        assert (await runner.counts())["queued"] == size
    return {"seconds": took, **polling}


async def _ours_over_ssh(ssh, folder, size):
    return {"seconds": await clusters.submit(_backend(folder, size, ssh=ssh), LATER, size, clusters.new_state())}


async def _ours_far_away(ssh, folder, size):
    link = Link(int(ssh["port"]), ROUND_TRIP_S)
    async with link.listening() as port:
        (known := folder / "known_hosts").write_text(
            Path(ssh["known_hosts"]).read_text().replace(f"]:{ssh['port']}", f"]:{port}")
        )
        backend = _backend(folder, size, ssh=ssh | {"port": port, "known_hosts": str(known)})
        async with clusters.warm_runner(backend, LATER, clusters.new_state()) as runner:
            start, before = time.perf_counter(), link.round_trips
            await clusters.hand_over(runner, size)
        return {"seconds": time.perf_counter() - start, "round_trips": link.round_trips - before}


def _psij(folder, size):
    """It has no arrays, so threads are its fastest way. The executor that submits is spared the polls."""
    from psij import Job, JobAttributes, JobExecutor, JobSpec, JobState
    from psij.executors.batch.slurm import SlurmExecutorConfig

    def executor(**settings):
        return JobExecutor.get_instance("slurm", config=SlurmExecutorConfig(work_directory=folder, **settings))

    def submit(n):
        later = JobAttributes(custom_attributes={f"slurm.{name}": value for name, value in LATER.items()})
        submitter.submit(job := Job(JobSpec(executable="echo", arguments=[str(n)], attributes=later)))
        return job.native_id

    submitter = executor(initial_queue_polling_delay=3600)
    subprocess.run(["scancel", submit("warm-up")], check=True)
    start = time.perf_counter()
    with ThreadPoolExecutor(PSIJ_THREADS) as pool:
        jobs = {native_id: Job() for native_id in pool.map(submit, range(size))}
    took = time.perf_counter() - start
    watcher = executor(initial_queue_polling_delay=0, queue_polling_interval=POLL_S)
    for native_id, job in jobs.items():
        watcher.attach(job, native_id)
    polling = _cost_of_polls()
    assert all(job.status.state == JobState.QUEUED for job in jobs.values())
    return {"seconds": took, **polling}


def _submitit(folder, size):
    import submitit

    executor = submitit.SlurmExecutor(folder)
    executor.update_parameters(additional_parameters=LATER, array_parallelism=size)
    for job in executor.map_array(print, range(2)):  # a warm-up, as the others have
        job.cancel()
    return {"seconds": seconds(executor.map_array, print, range(size))}


def _bare(folder, size):
    def submit():
        (folder / "tasks").write_text("".join(f"echo {n}\n" for n in range(size)))
        task = '--wrap=eval "$(sed -n ${SLURM_ARRAY_TASK_ID}p tasks)"'
        command = ["sbatch", "--quiet", f"--array=1-{size}", f"--begin={LATER['begin']}", task]
        subprocess.run(command, cwd=folder, check=True)

    return {"seconds": seconds(submit)}


def _cost_of_polls():
    """Of those that another thread makes, once it has taken in the first answers."""

    def clocks():
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.perf_counter(), time.process_time(), children.ru_utime + children.ru_stime

    with spying("squeue", "sacct", "scontrol", "sinfo", "sstat") as next_command:
        for _ in range(3):
            next_command()
        time.sleep(POLL_S / 2)  # between two polls, so that only whole ones count
        before = clocks()
        for _ in range(POLLS):
            next_command()
        time.sleep(POLL_S / 2)
        elapsed, own, children = (end - start for start, end in zip(before, clocks(), strict=True))
    return {"cpu": (own + children) / POLLS, "own_cpu": own / POLLS, "commands": POLLS * POLL_S / elapsed}
