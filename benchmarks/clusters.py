"""What the benchmarks on real schedulers share: the cluster, and our own turn at submitting."""

import asyncio
import os
import time
from contextlib import asynccontextmanager, chdir, contextmanager
from importlib.metadata import PackageNotFoundError, version
from tempfile import mkdtemp
from unittest.mock import patch

from asyncrunner import Config, Job, Runner
from benchmarks.harness import on_disk

PATIENCE_S = 600


@contextmanager
def started(name):
    """The test bed, with its variables set, from a scratch folder."""
    from tests.support import beds  # it needs the `dev` extra, which the other benchmarks do not

    if not beds.can_run() or os.geteuid():
        raise OSError("the test clusters need root, on Debian 12 with cgroup v1")
    with (
        getattr(beds, name)().running() as bed,
        patch.dict(os.environ, bed.env),
        on_disk() as folder,
        chdir(folder),
    ):
        os.environ.pop("ASYNCRUNNER_DATABASE", None)
        yield bed


def versions(*packages):
    try:
        return {name: version(name) for name in ("asyncrunner", *packages)}
    except PackageNotFoundError as error:
        raise OSError(f"{error.name} is not installed; use `make bench`") from None


def config(backend, **destination):
    return Config(backends={"b": backend}, destinations={"d": destination})


def new_state():
    return mkdtemp(dir=os.getcwd())


@asynccontextmanager
async def warm_runner(backend, params, state):
    """It has seen one job come and go, so its modules are loaded and its connection is open."""
    async with Runner(config(backend, params=params), state) as runner:
        await runner.submit(Job(name="warm-up", command="true"))
        await _until_queued(runner, "warm-up")
        await runner.cancel("warm-up")
        yield runner


async def hand_over(runner, size):
    await runner.submit_many(Job(name=f"job-{n}", command=["echo", str(n)]) for n in range(size))
    await _until_queued(runner, f"job-{size - 1}")


async def submit(backend, params, size, state):
    """Seconds. A job shows as queued before it is released, so they run until the runner has closed."""
    async with warm_runner(backend, params, state) as runner:
        start = time.perf_counter()
        await hand_over(runner, size)
    return time.perf_counter() - start


async def _until_queued(runner, name):
    start = time.perf_counter()
    async with asyncio.timeout(PATIENCE_S):
        while (job := await runner.get(name)).state != "queued":
            assert job.state == "waiting", job
            await asyncio.sleep(max(0.005, (time.perf_counter() - start) / 50))  # looking must cost little
