"""Tags and outages, on two simulated schedulers."""

import asyncio

import pytest

from asyncrunner import Config, Runner
from tests.support.helpers import column, job, until, until_problem, until_state
from tests.support.simulated_slurm import FOREVER, SUCCESS, TIMED_OUT, SimulatedSlurm

DOWN = dict.fromkeys(("sbatch", "squeue"), "sbatch: error: Unable to contact slurm controller (connect failure)")


@pytest.fixture
def other(slurm, monkeypatch):
    hosts = {"a": slurm, "b": SimulatedSlurm(runs=slurm.runs)}
    monkeypatch.setattr(
        "asyncrunner.backends.shell.transport.connect", lambda ssh, *rest: hosts[ssh.host].connect(ssh, *rest)
    )
    return hosts["b"]


def config(**settings):
    members = {name: {"backend": name, "tags": ["any"]} for name in "ab"}
    return Config(
        backends={name: {"type": "slurm", "ssh": name, "workdir": "/jobs", **settings} for name in "ab"},
        destinations=members | {"routed": {"resolver": lambda: "any"}},
    )


async def backends_of(runner, prefix, destination="any"):
    records = await runner.submit_many(job(f"{prefix}{n}", destination=destination) for n in range(40))
    return {tuple(column(await runner.wait(record.name), "backend")) for record in records}


@pytest.mark.parametrize("destination", ["any", "routed"])
async def test_a_tag_avoids_a_backend_for_as_long_as_it_is_down(slurm, other, destination):
    slurm.down = DOWN
    async with Runner(config()) as runner:
        assert await backends_of(runner, "first", destination) == {("b",)}
        await asyncio.sleep(3600)
        tries = slurm.calls["sbatch"]
        assert await backends_of(runner, "later", destination) == {("b",)}
        assert slurm.calls["sbatch"] == tries
        slurm.down = {}
        await asyncio.sleep(60)
        assert await backends_of(runner, "back", destination) == {("a",), ("b",)}


async def test_a_batch_that_was_queued_without_a_reply_runs_only_elsewhere(slurm, other):
    def queue_and_go_down(usual):
        usual()
        slurm.down = DOWN
        return 1, "", f"sbatch: error: Batch job submission failed: {TIMED_OUT}"

    slurm.once["sbatch"].append(queue_and_go_down)
    async with Runner(config()) as runner:
        assert await backends_of(runner, "j") == {("b",)}
        slurm.down = {}
        await asyncio.sleep(60)
    assert {(task.state, task.start) for task in slurm.tasks} == {("CANCELLED", None)}


async def test_jobs_that_wait_for_a_slot_on_a_dead_backend_leave_it(slurm, other):
    slurm.fate = lambda task: FOREVER if task.name == "long" else SUCCESS
    async with Runner(config(max_active=1)) as runner:
        await runner.submit(job("long", destination="a"))
        await until_state(runner, "long", "running")
        slurm.down = DOWN
        assert await backends_of(runner, "j") == {("b",)}
        assert (await runner.get("long")).state == "running"


async def test_with_every_member_down_jobs_wait_for_the_first_to_return(slurm, other):
    slurm.down = other.down = DOWN
    async with Runner(config()) as runner:
        waiting = asyncio.create_task(backends_of(runner, "j"))
        await until_problem(runner)
        await asyncio.sleep(600)
        slurm.down = {}
        await until(waiting.done)
        assert await waiting == {("a",)}
