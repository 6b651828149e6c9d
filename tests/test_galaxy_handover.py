"""The plug-in's dealings with a sidecar, for the ends that a real cluster is slow to give."""

import asyncio
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from asyncrunner import Client, Config, Runner, Unavailable
from asyncrunner.galaxy import handover
from asyncrunner.galaxy.follower import Follower
from asyncrunner.sidecar.server import serving
from tests.support.helpers import write
from tests.support.simulated_slurm import FOREVER, OUT_OF_MEMORY, SUCCESS, Fate

FILES = handover.Files("/g", "/g/job.sh", "/g/job.ec", "/g/job.o", "/g/job.e")
STATE = ".asyncrunner"


def galaxy_job(name, specification="--mem=100 --time=10"):
    destination = handover.destination_for("d", {"nativeSpecification": specification}, None, reruns=2)
    return handover.job_for(
        f"g-{name}", "bwa", "1", destination, FILES._replace(stdout=f"/{name}.o", stderr=f"/{name}.e")
    )


async def until(follower, condition):
    while await follower.turn() or not condition():
        await asyncio.sleep(10)


@pytest.mark.parametrize(
    ("fate", "has_exit_code", "attempts", "runner_state", "words"),
    [
        (SUCCESS, True, 1, None, None),
        (Fate("FAILED", 3), True, 1, None, None),
        (SUCCESS, False, 1, "unknown_error", "without the tool's exit code"),
        (Fate("FAILED", 3), False, 1, "unknown_error", "failed with an error"),
        (OUT_OF_MEMORY, True, 1, "memory_limit_reached", "ran out of memory (it had 100M)"),
        (Fate("TIMEOUT", 0), True, 1, "walltime_reached", "ran out of time (it had 10m)"),
        (Fate("NODE_FAIL", None), False, 3, "unknown_error", "lost its node"),
        (Fate("PREEMPTED", None), False, 3, "unknown_error", "was preempted"),
    ],
)
async def test_only_galaxy_resizes_and_only_a_script_that_ran_to_its_end_can_turn_green(
    slurm, fate, has_exit_code, attempts, runner_state, words
):
    slurm.fate = lambda task: fate
    doubling = {"resubmit": [{"condition": "any_failure", "memory": {"multiply": 2}}]}
    config = Config(backends={"hpc": {"type": "slurm", "ssh": "login"}}, tools={"bwa": doubling}, scouts=1)
    async with Runner(config) as runner, serving(runner, STATE), Client(patience=0) as client:
        follower = Follower(client, "g-")
        for n in range(5):
            follower.submit(galaxy_job(n))
            await until(follower, lambda n=n: f"g-{n}" in follower.ended)
    assert [task.memory_mb for task in slurm.tasks] == [100] * 5 * attempts
    verdict = handover.verdict_on(follower.ended["g-4"], has_exit_code)
    assert (
        verdict is None if runner_state is None else verdict.runner_state == runner_state and words in verdict.message
    )


@pytest.mark.parametrize(("code", "is_final"), [(152, True), (137, False)])
async def test_a_probable_lack_of_time_is_not_left_to_the_tools_checks(slurm, code, is_final):
    slurm.fate = lambda task: Fate("FAILED", code)
    async with Runner(slurm.config()) as runner:
        record = await runner.wait((await runner.submit(galaxy_job("j"))).name)
    assert record.attempts[0].certainty == "probable"
    assert handover.verdict_on(record, has_exit_code=True).is_final == is_final
    assert handover.should_have_exit_code(record) != is_final


async def test_many_jobs_go_in_one_batch_and_a_wrong_one_fails_alone(slurm):
    async with Runner(slurm.config()) as runner, serving(runner, STATE), Client(patience=0) as client:
        follower = Follower(client, "g-")
        for n in range(100):
            follower.submit(galaxy_job(n, "--mem=lots") if n == 99 else galaxy_job(n))
        await until(follower, lambda: len(follower.ended) == 100)
    verdicts = {name: handover.verdict_on(end, True) for name, end in follower.ended.items()}
    assert [name for name, verdict in verdicts.items() if verdict] == ["g-99"]
    assert "lots" in verdicts["g-99"].message
    assert slurm.calls["sbatch"] == 1


async def test_an_outage_ends_no_job_and_a_sidecar_that_forgot_one_does_not_run_it_again(slurm):
    slurm.fate = lambda task: FOREVER
    async with Client(patience=0) as client:
        follower = Follower(client, "g-")
        for name in ("kept", "deleted"):
            follower.submit(galaxy_job(name))
        follower.cancel("g-deleted")
        with pytest.raises(Unavailable):
            await follower.turn()
        async with Runner(slurm.config()) as runner, serving(runner, STATE):
            await until(follower, lambda: follower.started == {"g-kept"})
        with pytest.raises(Unavailable):
            await follower.turn()
        assert follower.ended.keys() == {"g-deleted"}
    shutil.rmtree(STATE)
    async with Runner(slurm.config()) as runner, serving(runner, STATE), Client(patience=0) as client:
        follower = Follower(client, "g-")
        follower.follow("g-kept")
        await follower.turn()
    assert "was lost" in handover.verdict_on(follower.ended["g-kept"], True).message
    assert [task.name for task in slurm.tasks] == ["g-kept"]


@pytest.mark.parametrize(("script", "status"), [("echo 3 > job.ec", 3), ("echo 0 > job.ec; exit 5", 5), ("true", 0)])
def test_an_attempt_exits_with_the_tools_code_and_not_with_an_earlier_attempts(script, status):
    write("job.ec", "9")
    os.chmod(path := write("a 'script", f"#!/bin/sh\necho $GALAXY_SLOTS $GALAXY_MEMORY_MB > got\n{script}"), 0o700)
    command = handover.job_for("j", "bwa", None, None, FILES._replace(script=path, exit_code="job.ec")).command
    environment = {"PATH": os.defpath, "ASYNCRUNNER_CORES": "2", "ASYNCRUNNER_MEMORY_MB": "64"}
    assert (subprocess.run(command, env=environment).returncode, Path("got").read_text()) == (status, "2 64\n")
