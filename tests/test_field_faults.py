"""Slurm's endings that other systems have got wrong, from what it shows to what is submitted next."""

import asyncio
import time

from asyncrunner import Runner
from tests.support.helpers import column, job, run_one, until_state
from tests.support.simulated_slurm import FOREVER, OUT_OF_MEMORY, SUCCESS, Fate

DAY = 86400


async def test_a_program_that_only_says_killed_gets_no_more_memory(slurm):
    slurm.fate = lambda task: Fate("FAILED", 127, stderr="Killed\nsh: 1: nosuchcommand: not found\n")
    record = await run_one(slurm.config(), memory="1G")
    assert (record.state, column(record, "cause"), len(slurm.tasks)) == ("failed", ["error"], 1)


async def test_a_job_s_state_that_accounting_has_cut_short_is_still_read(slurm):
    slurm.min_job_age = 0
    slurm.fate = lambda task: Fate("OUT_OF_ME+", 0) if task.attempt == 1 else SUCCESS
    record = await run_one(slurm.config(), memory="1G")
    assert (column(record, "cause"), column(record, "memory_mb")) == (["memory", None], [1024, 2048])


async def test_accounting_is_asked_with_no_window_of_time_just_after_midnight(slurm, monkeypatch):
    scripts, usual = [], slurm._sacct
    monkeypatch.setattr(slurm, "_sacct", lambda script: scripts.append(script) or usual(script))
    slurm.fate, slurm.min_job_age = lambda task: FOREVER, 0
    async with Runner(config := slurm.config(d={"resubmit": []})) as runner:
        await runner.submit(job())
        await until_state(runner, "j", "running")
    await asyncio.sleep(DAY - time.time() % DAY - 10)
    slurm.finish(slurm.tasks[0], Fate("TIMEOUT", None))
    await asyncio.sleep(20)
    assert column(await run_one(config), "cause") == ["walltime"]
    assert scripts and not [each for each in scripts if any(word in each for word in ("--start", " -S", "--state"))]


async def test_the_next_rule_follows_one_attempt_at_the_cap(slurm):
    slurm.fate = lambda task: SUCCESS if task.memory_mb > 16384 else OUT_OF_MEMORY
    rules = [{"memory": {"multiply": 2}}, {"destination": "big"}]
    normal = {"memory": "10G", "limits": {"memory": "16G"}, "resubmit": rules}
    record = await run_one(slurm.config(normal=normal, big={"memory": "64G"}))
    assert (record.state, column(record, "memory_mb")) == ("succeeded", [10240, 16384, 65536])
