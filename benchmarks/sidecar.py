"""Single submissions to a real sidecar from many clients, against a server that only answers."""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import time
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from importlib.metadata import version

import psutil

from asyncrunner import Client, Job, StateFolder
from benchmarks import simulated_slurm
from benchmarks.harness import (
    US,
    add_release_option,
    apart,
    column,
    compare,
    contending_versions,
    count,
    on_disk,
    show_tables,
    take_turns,
)

# It gives a record as the sidecar does, but checks and stores nothing.
_ONLY_ANSWERS = """
import sys, uvloop
from aiohttp import web
JOB = dict.fromkeys(("tool", "reason", "backend", "handler"))
JOB |= {"name": "j", "state": "waiting", "submitted_at": 0, "adopted": False, "attempts": []}
async def submit(request):
    return web.json_response({"jobs": [JOB | {"job": job} for job in await request.json()]})
(app := web.Application()).router.add_post("/v1/jobs", submit)
web.run_app(app, path=sys.argv[1], loop=uvloop.new_event_loop())
"""

show = show_tables


def add_arguments(parser):
    parser.add_argument("--jobs", type=count, default=9600)
    parser.add_argument("--clients", type=count, default=32)
    parser.add_argument("--rounds", type=count, default=3)
    add_release_option(parser)


def measure(arguments):
    clients, each = arguments.clients, -(-arguments.jobs // arguments.clients)
    turns = {ours.name: partial(_ours, ours, clients, each) for ours in contending_versions(arguments)}
    turns["aiohttp that only answers"] = partial(_bare, clients, each)
    samples = take_turns(turns, arguments.rounds)
    return {
        "versions": {name: version(name) for name in (US, "aiohttp")},
        "tables": {
            "rate": {
                "title": f"Single submissions from {clients} clients",
                **compare(column(samples, "rate"), "a second"),
            },
            "latency": {"title": "Time to the answer", **compare(column(samples, "latency"), "ms", 1000)},
            "server": {"title": "The server's CPU for each", **compare(column(samples, "server"), "µs", 1e6)},
            "client": {"title": "The client's CPU for each", **compare(column(samples, "client"), "µs", 1e6)},
        },
    }


def _ours(ours, clients, each):
    """Meanwhile it sends the jobs on to a simulated Slurm. It ends with kill -9, and must have stored them all."""
    with on_disk() as folder:
        with open(config := f"{folder}/config.yaml", "w") as file:
            backend = simulated_slurm.install(folder, "run")
            json.dump({"backends": {"hpc": backend}, "destinations": {"d": {"memory": "1G"}}}, file)
        with _running(ours.command("serve", "--config", config, "--state", folder), folder) as server:
            figures = ours.call(_submit, folder, server, clients, each)
        assert ours.call(_stored, folder) == clients * each
        time.sleep(1)  # for the last of its scheduler's commands, which write in the folder
    return figures


def _bare(clients, each):
    with (
        on_disk() as folder,
        _running([sys.executable, "-c", _ONLY_ANSWERS, f"{folder}/sidecar.sock"], folder) as server,
    ):
        return apart(_submit, folder, server, clients, each)


@contextmanager
def _running(words, folder):
    """Gives the server's process id."""
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not os.path.exists(f"{folder}/sidecar.sock"):
                assert server.poll() is None, "the server did not start"
                time.sleep(0.05)
            yield server.pid
        finally:
            server.kill()


async def _submit(folder, server, clients, each):
    latencies = []

    def clocks():
        return time.perf_counter(), sum(psutil.Process(server).cpu_times()[:2]), time.process_time()

    async def one_by_one(number, client):
        for n in range(each):
            start = time.perf_counter()
            await client.submit(Job(name=f"{number}-{n}", tool="bwa", command=["bwa", "mem", "ref.fa", f"{n}.fq"]))
            latencies.append(time.perf_counter() - start)

    async with AsyncExitStack() as stack:
        opened = [await stack.enter_async_context(Client(state=folder)) for _ in range(clients)]
        before = clocks()
        await asyncio.gather(*(one_by_one(number, client) for number, client in enumerate(opened)))
        took, its_cpu, our_cpu = ((end - start) / len(latencies) for start, end in zip(before, clocks(), strict=True))
    return {"rate": 1 / took, "latency": statistics.median(latencies), "server": its_cpu, "client": our_cpu}


async def _stored(folder):
    async with StateFolder(folder) as state:
        return sum((await state.counts()).values())
