"""The command with more jobs than fit one page or one request, both of which are made small."""

import json

import pytest

from asyncrunner import Runner
from asyncrunner.cli import act, submit, summary
from asyncrunner.handover import place
from tests.support.doors import in_this_process
from tests.support.helpers import job, until_state, write
from tests.support.simulated_slurm import FOREVER, SUCCESS, Fate

NAMES = [f"j{n}" for n in range(30)]
FAILURE = Fate("FAILED", 3)


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    for module, name in ((place, "PAGE"), (submit, "PAGE"), (act, "AT_ONCE"), (summary, "_READ_AHEAD")):
        monkeypatch.setattr(module, name, 4)


def names_in(output):
    assert output == json.dumps(json.loads(output)) + "\n"
    return [each["name"] for each in json.loads(output)["jobs"]]


async def test_status_lists_every_page_in_one_table(slurm, capsys):
    names = [*(f"j{n}" for n in range(1200)), "a-longer-name"]
    async with Runner(slurm.config()) as runner:
        await runner.submit_many(map(job, names))
        assert await in_this_process("status", "--json") == 0
        assert names_in(capsys.readouterr().out) == names
        await in_this_process("status", "--all")
    lines = capsys.readouterr().out.partition("\n\n")[0].splitlines()[1:]
    assert [line.split()[0] for line in lines] == names
    assert {line.index(" - ") for line in lines} == {len("a-longer-name ")}


async def test_cancelling_all_starts_none_of_those_that_wait(slurm, capsys):
    slurm.fate = lambda task: FOREVER
    async with Runner(slurm.config(backend={"max_active": 2})) as runner:
        await runner.submit_many(map(job, NAMES))
        await until_state(runner, "j1", "running")
        assert await in_this_process("cancel", "--all", "--json") == 0
        assert names_in(capsys.readouterr().out) == NAMES
        assert (await runner.counts())["cancelled"] == len(NAMES)
    assert sorted(slurm.runs) == [("j0", 1), ("j1", 1)]


async def test_retry_and_wait_reach_every_page(slurm, capsys):
    slurm.fate = lambda task: FAILURE if task.attempt == 1 else SUCCESS
    async with Runner(slurm.config()) as runner:
        await runner.submit_many(map(job, NAMES))
        assert await in_this_process("wait") == 1
        assert "30  exit code 3, and no message on stderr   j0 j1 j2 ..." in capsys.readouterr().out
        await in_this_process("retry", "--all")
        assert capsys.readouterr().out == "Retrying 30 jobs.\n"
        assert await in_this_process("wait") == 0
        assert "30 jobs, 60 attempts: 30 succeeded." in capsys.readouterr().out
        await in_this_process("cancel", *NAMES)
        assert capsys.readouterr().out == "Cancelled 0 jobs.\n30 are unchanged: 30 succeeded.\n"


async def test_a_name_or_state_that_is_given_twice_counts_once(slurm, capsys):
    slurm.fate = lambda task: FOREVER
    async with Runner(slurm.config()) as runner:
        await runner.submit_many(job(f"j{n}") for n in range(60))
        await in_this_process("cancel", "j0", "j0")
        assert capsys.readouterr().out == "Cancelled 1 job.\n"
        await in_this_process("status", "--only", "cancelled", "--only", "cancelled")
        assert capsys.readouterr().out.count("j0 ") == 1
        await in_this_process("retry", "j0", "j0")
        assert capsys.readouterr().out == "Retrying 1 job.\n"


async def test_a_run_answers_in_the_order_of_its_file_and_not_of_the_store(slurm, capsys):
    write("asyncrunner.yaml", "backends: {hpc: {type: slurm, ssh: login}}")
    for names in (NAMES, NAMES[::-1]):
        write("jobs.jsonl", "\n".join(json.dumps({"name": name, "command": "true"}) for name in names))
        assert await in_this_process("run", "jobs.jsonl", "--json") == 0
        assert names_in(capsys.readouterr().out) == names
