"""Weighing, sites' own knowledge, and what remote logs cost."""

import asyncio

import pytest

from asyncrunner import Config, Destination, InputError, Runner
from asyncrunner.backends.shell.logs import FIRST_LOOK
from tests.support.helpers import column, evidence, job, run_all, run_one, until_state
from tests.support.simulated_slurm import OUT_OF_MEMORY, SUCCESS, Fate

FILLER = "all is well\n" * 20_000


def failing(stderr="", code=1, **more):
    return Fate("FAILED", code, stderr=stderr, **more)


def site(tools=None, **destinations):
    backends = {"hpc": {"type": "slurm", "ssh": "login", "workdir": "/jobs"}}
    return Config(backends=backends, destinations=destinations, default=next(iter(destinations)), tools=tools)


KNOWING = {"markers": {"memory": "Table full", "error": ["bad_alloc in the parser"]}, "resubmit": []}
KNOWING["exit_codes"] = {"memory": [42, 50660], "error": 137}


@pytest.mark.parametrize(
    ("fate", "cause"),
    [
        (failing(f"E: TABLE FULL\n{FILLER}"), "memory"),
        (failing("table full\nNo space left on device\n"), "memory"),
        (failing("std::bad_alloc in the parser\n"), "error"),
        (failing("+ grep 'table full' log\n"), "error"),
        (failing("No space left on device\n", 42), "memory"),
        (failing("if the table full, grow it\ntable full: 0\ntable full, retrying\n"), "error"),
        (failing("kernel: Out of memory: Killed process 9 (other)\n", 137), "error"),
        (failing(codes="8022 50660"), "memory"),
        (failing("Killed\n", 137), "error"),
        (failing("slurmstepd: error: Exceeded job memory limit\n", 137), "memory"),
        (Fate("TIMEOUT", 42, stderr="table full\n"), "walltime"),
        (Fate(stderr="table full\nMemoryError\n", codes="42"), None),
    ],
)
async def test_a_site_s_knowledge_outranks_the_catalogue_but_not_the_scheduler_or_success(slurm, fate, cause):
    slurm.fate = lambda task: fate
    assert column(await run_one(site(d=KNOWING)), "cause") == [cause]


@pytest.mark.parametrize(
    ("fate", "cause"),
    [
        (failing(f"No space left on device\n{FILLER}", 137), "memory"),
        (failing("No space left on device\n", 137), "disk"),
        (failing("Killed\n", 127), "error"),
        (failing(code=152), "walltime"),
        (failing(code=132), "transient"),
        (failing("bash: ./tool: Stale file handle\n", 126), "transient"),
        (failing("ncclRemoteError\n", 137), "memory"),
    ],
)
async def test_the_exit_status_is_weighed_against_the_log(slurm, fate, cause):
    slurm.fate = lambda task: fate
    assert column(await run_one(slurm.config(d={"resubmit": []})), "cause") == [cause]


async def test_a_tool_s_knowledge_adds_to_its_destinations_and_to_no_other_tool(slurm):
    slurm.fate = lambda task: failing(code=42) if "code" in task.name else failing(f"{task.name}\n")
    tools = {"t": {"exit_codes": {"disk": 42}, "markers": {"walltime": "too slow"}}}
    routed = {"resolver": lambda: Destination(), **KNOWING}
    jobs = [job(name, tool="t") for name in ("code", "too slow", "table full")] + [job("other code"), job("too slow!")]
    records = await run_all(site(tools, routed=routed), jobs)
    assert [record.attempts[0].cause for record in records] == ["disk", "walltime", "memory", "memory", "error"]
    assert "42: by the config, it ran out of disk space" in evidence(records[0].attempts[0])


async def test_further_files_of_a_destination_and_of_a_tool():
    config = Config(destinations={"d": {"scan": "stdout", "resubmit": []}}, tools={"t": {"scan": ["tool.log"]}})
    jobs = [
        job("out", command="echo MemoryError; exit 1"),
        job("own out", command="echo MemoryError; exit 1", stdout="own"),
        job("log", command="echo Disk quota exceeded > tool.log; exit 1", tool="t"),
        job("fifo", command="mkfifo fifo; exit 1", scan=["fifo", "missing"]),
    ]
    firsts = [record.attempts[0] for record in await run_all(config, jobs)]
    assert [attempt.cause for attempt in firsts] == ["memory", "memory", "disk", "error"]
    assert [attempt.evidence[0].source.rpartition("/")[2] for attempt in firsts[:3]] == ["stdout", "stdout", "tool.log"]


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"markers": ["x y z"]}, "under their cause"),
        ({"exit_codes": {"42": "memory"}}, "under their cause"),
        ({"markers": {"memroy": "abc"}}, "did you mean 'memory'"),
        ({"markers": {"memory": "x"}}, "3 to 256 bytes"),
        ({"exit_codes": {"memory": 0}}, "from 1 to"),
        ({"exit_codes": {"memory": 3, "disk": [3]}}, "also under memory"),
    ],
)
def test_bad_knowledge(given, complaint):
    for section in ("destinations", "tools"):
        with pytest.raises(InputError, match=complaint):
            Config(**{section: {"x": given}})


@pytest.mark.parametrize(
    ("fate", "fetched"),
    [
        (Fate(stderr=FILLER), 0),
        (Fate("OUT_OF_MEMORY", 137, stderr=FILLER), 0),
        (failing("short\n"), 6),
        (failing(f"{FILLER}MemoryError\n"), FIRST_LOOK),
        (failing(f"MemoryError\n{FILLER}"), FIRST_LOOK),
    ],
    ids=["success", "verdict", "short", "at the end", "deep"],
)
async def test_what_is_fetched_of_a_remote_log(slurm, fate, fetched):
    slurm.fate = lambda task: fate
    await run_one(slurm.config(d={"resubmit": []}))
    assert (slurm.calls["bytes fetched"], slurm.calls["bytes of excerpts"] < 2000) == (fetched, True)


async def test_a_burst_of_failures_takes_few_round_trips_and_delays_no_poll(slurm):
    gate = asyncio.Event()

    async def held(usual):
        await gate.wait()
        return usual()

    slurm.fate = lambda task: Fate(after=30) if task.name == "j" else failing("MemoryError\n")
    slurm.once["tail"].append(held)
    async with Runner(slurm.config(d={"resubmit": []})) as runner:
        await runner.submit_many([*(job(f"f{n}") for n in range(640)), job()])
        assert ((await runner.wait("j")).state, (await runner.get("f0")).state) == ("succeeded", "running")
        gate.set()
        assert column(await runner.wait("f639"), "cause") == ["memory"]
    assert slurm.calls["tail"] <= 11


@pytest.mark.parametrize("bytes_a_second", [20_000, 200_000])
async def test_on_a_slow_link_the_logs_of_many_failures_come_in_small_pieces(slurm, bytes_a_second):
    """At the lower speed, one command for all of them would reach its time limit."""
    seconds = []

    async def over_the_link(usual):
        answer = usual()
        seconds.append(len(answer) / bytes_a_second)
        return await asyncio.sleep(seconds[-1], answer)

    slurm.fate = lambda task: failing(f"{FILLER}MemoryError\n")
    slurm.once["tail"] += [over_the_link] * 1000
    records = await run_all(slurm.config(d={"resubmit": []}), [job(f"j{n}") for n in range(640)])
    assert {record.attempts[0].cause for record in records} == {"memory"}
    assert max(seconds[4:]) < 15 < min(seconds[:4])  # four begin before any has shown the speed


async def test_a_log_too_slow_to_fetch_is_judged_by_its_end(slurm):
    slurm.fate = lambda task: failing(f"{FILLER}last words\n")
    slurm.once["excerpts"] += [lambda usual: asyncio.sleep(1000)] * 2
    assert "last words" in evidence((await run_one(slurm.config())).attempts[0])


@pytest.mark.parametrize(("late_s", "cause"), [(30, "memory"), (300, "error")])
async def test_a_log_that_appears_late_is_waited_for_but_not_for_ever(slurm, late_s, cause):
    def hide(usual):
        [path] = [path for path in slurm.files if path.endswith("/0.err")]
        asyncio.get_running_loop().call_later(late_s, slurm.files.update, {path: slurm.files.pop(path)})
        return usual()

    slurm.fate = lambda task: {"j": failing("MemoryError\n"), "other": OUT_OF_MEMORY}.get(task.name, SUCCESS)
    slurm.once["tail"].append(hide)
    async with Runner(slurm.config(d={"resubmit": []})) as runner:
        await runner.submit_many([job(), job("other")])
        await until_state(runner, "other", "failed")
        assert (await runner.get("j")).state == "running"
        assert column(await runner.wait("j"), "cause") == [cause]
