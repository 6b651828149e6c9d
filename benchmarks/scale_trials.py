"""The trials of `scale`. Each runs in a new process, on uvloop as the command does, and returns its figures."""

import asyncio
import gc
import os
import sqlite3
import statistics
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from asyncrunner import Config, Destination, Job, Rule, Runner, StateFolder
from benchmarks import simulated_slurm, texts

JOBS_PER_CALL = 2500


def _config(backend, **destination):
    return Config(backends={"hpc": backend | {"poll": "1s"}}, destinations={"d": destination or {"memory": "1G"}})


def _jobs(count, first=0):
    numbers = range(first, first + count)
    return [Job(name=f"sample-{n}", tool="bwa", command=["bwa", "mem", "ref.fa", f"{n}.fq"]) for n in numbers]


def _memory():
    return psutil.Process().memory_info().rss


async def _until(runner, state, count):
    while (await runner.counts())[state] < count:
        await asyncio.sleep(0.2)


@contextmanager
def _longest_block(figures):
    """How late a timer of 5 ms has been at worst, and the longest pause for Python's garbage collector."""

    async def probe():
        while True:
            due = time.perf_counter() + 0.005
            await asyncio.sleep(0.005)
            note("longest block, ms", time.perf_counter() - due)

    def time_collection(phase, _):
        moments.append(time.perf_counter())
        if phase == "stop":
            note("longest collection, ms", moments.pop() - moments.pop())

    def note(name, seconds):
        figures[name] = max(figures.get(name, 0), 1000 * seconds)

    probing, moments = asyncio.create_task(probe()), []
    gc.callbacks.append(time_collection)
    yield
    gc.callbacks.remove(time_collection)
    probing.cancel()


async def live(folder, count):
    """From the first `submit_many` until all are seen running, and then some quiet polls."""
    figures, config = {}, _config(simulated_slurm.install(folder, "run"))
    async with Runner(config, f"{folder}/state") as runner:
        await runner.submit(Job(command="true"))
        await _until(runner, "running", 1)
        before = _memory()
        with _longest_block(figures):
            start = time.perf_counter()
            for first in range(0, count, JOBS_PER_CALL):
                await runner.submit_many(_jobs(min(JOBS_PER_CALL, count - first), first))
            await _until(runner, "running", count + 1)
            figures["until all run, s"] = time.perf_counter() - start
            await asyncio.sleep(3)
        start = time.process_time()  # without the probe, which costs as much as a poll of 10,000
        await asyncio.sleep(5)
        figures["quiet poll, CPU-s"] = (time.process_time() - start) / 5
        return figures | {"memory, kB a job": (_memory() - before) / count / 1000}


async def restart(folder, count):
    """On the state that `live` has left, until the end of one of its jobs is stored."""
    figures, backend = {}, {"type": "slurm", "setup": f'PATH="{folder}/bin:$PATH"', "max_active": 10**7}
    last = max(simulated_slurm.batches(folder), key=lambda batch: int(batch["id"]))
    simulated_slurm.show(folder, last, lambda index: "RUNNING" if index else "COMPLETED")
    before = _memory()
    with _longest_block(figures):
        start = time.perf_counter()
        async with Runner(_config(backend), f"{folder}/state") as runner:
            await _until(runner, "succeeded", 1)
            figures["until watching, s"] = time.perf_counter() - start
            await asyncio.sleep(2)
            return figures | {"memory, kB a job": (_memory() - before) / count / 1000}


async def fail(folder, count):
    """Leaves so many failed jobs without names, in three groups."""
    async with Runner(_config(simulated_slurm.install(folder, "fail")), f"{folder}/state") as runner:
        await runner.submit_many([Job(command=f"qc in/S{n}.fq.gz") for n in range(count)])
        await _until(runner, "failed", count)
        assert len(await runner.failure_groups()) == len(simulated_slurm.ERRORS)


async def lives(folder, count):
    """From submission until all are stored as succeeded. A tenth run out of memory once."""
    figures, jobs = {}, _jobs(count)
    config = _config(simulated_slurm.install(folder, "end"))
    async with Runner(config, f"{folder}/state") as runner:
        with _longest_block(figures):
            start = time.perf_counter()
            await runner.submit_many(jobs)
            await _until(runner, "succeeded", count)
            figures["jobs a second"] = count / (time.perf_counter() - start)
        [report] = await runner.report()
    assert report.attempts == count + count // 10
    return figures


async def burst(folder, count, state):
    """From when all have ended in `state` until their next attempts are released. Each has a log of 1 MiB."""
    figures, calls = {}, []

    def route(tool, cause, previous):
        calls.append(cause)
        again = Rule(condition="memory_limit_reached", destination="d")
        return Destination(memory=f"{2 * previous.memory_mb if previous else 1024}M", resubmit=[again])

    async with Runner(_config(simulated_slurm.install(folder, "run"), resolver=route), f"{folder}/state") as runner:
        await runner.submit_many(_jobs(count))
        await _until(runner, "running", count)
        first, log = simulated_slurm.batches(folder), Path(folder, "log")
        log.write_bytes(
            texts.generate("mixed", 2**20) + b"\nterminate called after throwing an instance of 'std::bad_alloc'\n"
        )
        for batch in first:
            for index in range(batch["size"]):
                os.link(log, f"{batch['chdir']}/{index}.err")
        for batch in first:
            simulated_slurm.show(folder, batch, lambda index: state)
        with _longest_block(figures):
            start = time.perf_counter()
            while sum(batch["size"] for batch in simulated_slurm.batches(folder) if batch["mem"] == "2048M") < count:
                await asyncio.sleep(0.05)
            figures["until all are resubmitted, s"] = time.perf_counter() - start
    return figures | {"resolver calls": calls.count("memory")}


async def requests(folder, count):
    """The longest block of the loop during each of some requests that concern every job. A tenth wait for a slot."""
    figures, slots = {}, count - count // 10
    config = _config(simulated_slurm.install(folder, "run") | {"max_active": slots})

    async def timed(name, request):
        blocks = {}
        with _longest_block(blocks):
            start = time.perf_counter()
            result = await request
            figures[f"{name}, s"] = time.perf_counter() - start
            await asyncio.sleep(3)  # for the work that follows from it
        figures[f"{name}: longest block, ms"] = blocks["longest block, ms"]
        return result

    async with Runner(config, f"{folder}/state") as runner:
        for first in range(0, count, JOBS_PER_CALL):
            await runner.submit_many(_jobs(min(JOBS_PER_CALL, count - first), first))
        await _until(runner, "running", slots)
        assert len(await timed("jobs()", runner.jobs())) == count
        before = _rows_written()
        await timed("reload", runner.reload(config))
        await runner.counts()  # which waits for the commits
        figures["reload: rows written"] = _rows_written() - before
        await timed("cancel of one", runner.cancel("sample-0"))
        await timed("cancel of all", runner.cancel([f"sample-{n}" for n in range(count)], timeout=600))
        assert (await runner.counts())["cancelled"] == count
    return figures


def _rows_written():
    """By SQLite's own count for this process's connections, so whatever the tables are."""
    total = 0
    for each in gc.get_objects():
        if type(each) is sqlite3.Connection:
            with suppress(sqlite3.ProgrammingError):  # it is closed
                total += each.total_changes
    assert total, "no connection that writes was found"
    return total


async def first_name(folder):
    async with StateFolder(f"{folder}/state") as state:
        return (await state.jobs(limit=1))[0].name


async def start_up(folder):
    start = time.perf_counter()
    async with Runner(None, f"{folder}/state"):
        return {"start-up, ms": 1000 * (time.perf_counter() - start), "memory, MB": _memory() / 1e6}


async def queries(folder, count, name):
    """What `explain` and `status` ask."""

    async def status():
        assert sum((await state.counts()).values()) == count
        for each in ("paused", "failed", "running", "queued", "waiting", "cancelled", "succeeded"):
            await state.jobs(state=each, limit=50)

    async def milliseconds(query):
        start = time.perf_counter()
        await query()
        return 1000 * (time.perf_counter() - start)

    async with StateFolder(f"{folder}/state") as state:
        asked = {"explain, ms": lambda: state.get(name), "status, ms": status, "a page, ms": state.page}
        return {what: statistics.median([await milliseconds(query) for _ in range(5)]) for what, query in asked.items()}
