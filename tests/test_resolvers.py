"""Dynamic destinations and their debouncing, on the simulated scheduler."""

import asyncio
import functools
import threading
import time

import pytest

from asyncrunner import Config, Destination, InputError, Job, NotReady, Refused, Resources, Rule, Runner
from tests.support.helpers import column, job, run_all, run_one, until, write
from tests.support.simulated_slurm import OUT_OF_MEMORY, SUCCESS, Fate
from tests.support.virtual_time import HUNG


async def test_three_resolvers_under_one_id_give_three_sizes(slurm):
    def sized(memory, then):
        rules = [Rule(condition="any_failure", destination=then)] if then else []
        return {"resolver": lambda: Destination(name="same", memory=memory, resubmit=rules)}

    slurm.fate = lambda task: Fate("FAILED", 1)
    record = await run_one(slurm.config(a=sized("1G", "b"), b=sized("1.5G", "c"), c=sized("2G", None)))
    assert record.state == "failed"
    assert column(record, "memory_mb") == [task.memory_mb for task in slurm.tasks] == [1024, 1536, 2048]
    assert column(record, "destination") == ["same"] * 3


async def test_a_destination_object_may_have_a_resolver(slurm):
    routed = Destination(resolver=lambda size: Destination(memory=size), params={"size": "3G"}, resubmit=[])
    slurm.fate = lambda task: OUT_OF_MEMORY
    record = await run_one(slurm.config(routed=routed))
    assert (record.state, column(record, "memory_mb")) == ("failed", [3072])


def test_a_resolver_is_refused_beside_a_size_and_outside_the_config():
    with pytest.raises(InputError, match="memory: it has no effect beside `resolver`"):
        Config(destinations={"d": Destination(resolver=lambda: "d", memory="1G")})
    with pytest.raises(InputError, match="a dynamic destination belongs in the config"):
        Config().preview([job(destination=Destination(resolver=lambda: "d"))])


def doubling(calls):
    def route(attempt, cause, previous):
        calls.append((attempt, cause, previous))
        memory = previous.memory_mb * 2 if previous else 1024
        rule = Rule(condition="memory_limit_reached and attempt <= 3", destination="routed")
        return Destination(memory=f"{memory}M", env={"HEAP": f"{memory}m"}, resubmit=[rule])

    return {"resolver": route}


def assert_four_growing_attempts(slurm, record, calls):
    assert record.state == "failed"
    assert column(record, "memory_mb") == [1024, 2048, 4096, 8192]
    assert [task.env["HEAP"] for task in slurm.tasks] == ["1024m", "2048m", "4096m", "8192m"]
    assert calls == [(1, None, None), *((n + 2, "memory", Resources(memory_mb=1024 * 2**n)) for n in range(3))]


async def test_a_destination_that_names_itself_is_resolved_each_time(slurm):
    slurm.fate, calls = lambda task: OUT_OF_MEMORY, []
    record = await run_one(slurm.config(routed=doubling(calls)))
    assert_four_growing_attempts(slurm, record, calls)


async def test_the_same_with_a_restart_between_attempts(slurm):
    slurm.fate, calls = lambda task: OUT_OF_MEMORY, []
    for attempts in range(1, 5):
        async with Runner(slurm.config(routed=doubling(calls))) as runner:
            await runner.submit(job())
            await until(lambda: len(slurm.runs) == attempts)  # noqa: B023
    assert_four_growing_attempts(slurm, await run_one(slurm.config(routed=doubling(calls))), calls)


async def test_a_resolver_that_raises_hangs_or_refuses_fails_only_its_own_jobs(slurm):
    calls, released = [], threading.Event()

    def route(tool):
        calls.append(tool)
        if tool == "hangs":
            threading.current_thread().name = HUNG
            released.wait()
        if tool == "refuses":
            raise Refused("no quota left")
        if tool == "exits":
            raise SystemExit(3)
        return {"raises": lambda: 1 / 0, "forgets": lambda: None, "misnames": lambda: "plian"}.get(
            tool, lambda: "plain"
        )()

    tools = ["raises", "hangs", "refuses", "exits", "forgets", "misnames", "healthy"]
    try:
        records = await run_all(slurm.config(routed={"resolver": route}, plain={}), [job(t, tool=t) for t in tools])
    finally:
        released.set()
    assert [record.state for record in records] == ["failed"] * 6 + ["succeeded"]
    reasons = ["ZeroDivisionError", "no answer within 30s", "no quota left", "SystemExit", "returned None", "'plain'?"]
    for record, reason in zip(records, reasons, strict=False):
        assert reason in record.reason
    assert sorted(calls) == sorted(tools)
    assert slurm.tasks[0].start - records[0].submitted_at < 1


async def test_a_delay_passes_before_the_one_call(slurm):
    calls = []
    slurm.fate = lambda task: OUT_OF_MEMORY if task.attempt == 1 else SUCCESS
    first = {"resubmit": [{"destination": "routed", "delay": 10}]}
    routed = {"resolver": lambda: calls.append(time.time()) or "first"}
    async with Runner(slurm.config(first=first, routed=routed)) as runner:
        await runner.submit(job())
        failed_at = await anext(event.time async for event in runner.events() if event.cause)
        record = await runner.wait("j")
    assert calls == [pytest.approx(failed_at + 10.2, abs=0.01)]
    assert record.attempts[0].decision.changes == {"delay_s": 10}


async def test_a_thousand_failures_share_a_handful_of_calls(slurm):
    calls = []

    def route(tool, attempt):
        calls.append((tool, attempt))
        return Destination(memory=f"{attempt}G", resubmit=[Rule(destination="routed")])

    slurm.fate = lambda task: Fate("FAILED", 1, stderr="MemoryError\n") if task.attempt == 1 else SUCCESS
    records = await run_all(slurm.config(routed={"resolver": route}), [job(f"j{n}", tool="t") for n in range(1000)])
    assert {(record.state, *column(record, "memory_mb")) for record in records} == {("succeeded", 1024, 2048)}
    assert calls == [("t", 1), ("t", 2)]
    assert slurm.calls["sbatch"] == 2


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"resolver": lambda calls, job: calls(job.name)}, ["j0", "j1", "j2"]),
        ({"resolver": lambda calls, user: calls(user)}, ["u0", "u1"]),
        ({"resolver": lambda calls: calls(""), "debounce": "0s"}, ["", "", ""]),
        ({"resolver": lambda calls, factor, unused=0, **others: calls((factor, others))}, [(2, {})]),
    ],
)
async def test_which_requests_share_a_call(slurm, settings, expected):

    calls = []
    resolver = functools.partial(settings["resolver"], lambda call: calls.append(call) or "plain")
    config = slurm.config(routed=settings | {"resolver": resolver, "params": {"factor": 2}}, plain={})
    await run_all(config, [job(f"j{n}", user=f"u{n % 2}") for n in range(3)])
    assert sorted(calls) == expected


async def test_a_steady_trickle_is_gathered_for_ten_debounces_at_most(slurm):
    calls = []
    config = slurm.config(routed={"resolver": lambda: calls.append(time.time()) or "plain"}, plain={})
    async with Runner(config) as runner:
        began = time.time()
        for n in range(20):
            await runner.submit(job(f"j{n}"))
            await asyncio.sleep(0.15)
        await runner.wait("j19")
    assert [moment - began for moment in calls] == pytest.approx([2, 19 * 0.15 + 0.2], abs=0.01)


async def test_not_ready_is_asked_again_with_back_off(slurm):
    calls = []

    def route():
        calls.append(time.time())
        if len(calls) < 4:
            raise NotReady("the licence server is busy")
        return "plain"

    async with Runner(slurm.config(routed={"resolver": route, "debounce": "0s"}, plain={})) as runner:
        await runner.submit(job())
        await asyncio.sleep(2)
        assert "the licence server is busy" in (await runner.get("j")).reason
        assert len((await runner.wait("j")).attempts) == 1
    assert [moment - calls[0] for moment in calls] == pytest.approx([0, 1, 3, 7], abs=0.01)


async def test_a_stored_answer_is_not_asked_for_again_after_a_restart(slurm):
    calls = []
    routed = {"resolver": lambda job: calls.append(job.name) or Destination(memory="1G")}
    config = slurm.config({"max_active": 1}, routed=routed)
    async with Runner(config) as runner:
        await runner.submit_many([job("a"), job("b")])
    assert len(slurm.tasks) == 1
    assert [record.state for record in await run_all(config, [job("a"), job("b")])] == ["succeeded"] * 2
    assert sorted(calls) == ["a", "b"]


async def test_a_rule_without_a_destination_calls_no_resolver(slurm):
    calls = []
    slurm.fate = lambda task: OUT_OF_MEMORY
    routed = {
        "resolver": lambda: calls.append(1) or Destination(memory="1G", env={"KEPT": "yes"}),
        "limits": {"memory": "3G"},
        "resubmit": [{"memory": {"multiply": 2}}],
    }
    record = await run_one(slurm.config(routed=routed))
    assert column(record, "memory_mb") == [1024, 2048, 3072]
    assert ([task.env["KEPT"] for task in slurm.tasks], calls) == (["yes"] * 3, [1])


async def test_no_param_or_env_leaks_to_the_next_destination(slurm):
    slurm.fate = lambda task: OUT_OF_MEMORY if task.attempt == 1 else SUCCESS
    first = {"params": {"qos": "short"}, "env": {"ONLY_FIRST": "1"}, "resubmit": [{"destination": "second"}]}
    await run_one(slurm.config(first=first, second={"params": {"partition": "big"}}))
    assert [(t.options.get("qos"), t.env.get("ONLY_FIRST")) for t in slurm.tasks] == [("short", "1"), (None, None)]


async def test_resolvers_in_a_circle_fail_the_job(slurm):
    record = await run_one(slurm.config(a={"resolver": lambda: "b"}, b={"resolver": lambda: "a"}))
    assert (record.state, record.reason) == ("failed", "resolvers pass the job in a circle: a, b")


async def test_a_wrong_answer_is_explained(slurm):
    record = await run_one(slurm.config(routed={"resolver": lambda: Destination(memory=4096)}))
    assert "gave a wrong answer: memory: the size '4096' needs a unit" in record.reason


async def test_an_async_resolver_from_a_file_runs_off_the_event_loop():
    write("site/helper.py", "MEMORY = '77M'")
    write(
        "site/rules.py",
        "import asyncio, threading, helper\nfrom asyncrunner import Destination\n"
        "async def route(tool):\n"
        "    await asyncio.sleep(1000 if tool == 'slow' else 0)\n"
        "    return Destination(memory=helper.MEMORY, name=threading.current_thread().name)\n",
    )
    write(
        "site/c.yaml",
        "default: r\ndestinations: {r: {resolver: 'rules.py:route'}, s: {resolver: 'rules.py:route', timeout: 50ms}}",
    )
    quick, slow = await run_all(Config.load("site/c.yaml"), [job(), job("slow", tool="slow", destination="s")])
    assert (quick.attempts[0].memory_mb, quick.attempts[0].destination) == (77, "asyncrunner-resolver-loop")
    assert "gave no answer within" in slow.reason


async def test_an_attempt_that_succeeded_is_nobody_s_previous(slurm):
    def route(previous):
        return Destination(memory=f"{previous.memory_mb * 2 if previous else 100}M")

    async with Runner(slurm.config(d={"resolver": route})) as runner:
        for _ in range(3):
            await runner.submit(job(), again=True)
            record = await runner.wait("j")
    assert column(record, "memory_mb") == [100, 100, 100]


async def test_hung_calls_do_not_keep_others_waiting_for_their_timeout(slurm):
    release = threading.Event()

    def route(tool):
        if tool:
            threading.current_thread().name = HUNG
            release.wait()
        return Destination()

    async with Runner(slurm.config(d={"resolver": route, "timeout": "10m"})) as runner:
        await runner.submit_many([*(job(f"h{n}", tool=f"t{n}") for n in range(8)), job()])
        assert (await runner.wait("j")).state == "succeeded"
        assert (await runner.counts())["waiting"] == 8
    release.set()


async def test_a_resolver_that_changes_its_job_changes_no_job_of_ours(slurm):
    def route(job):
        job.env["ADDED"] = "1"
        job.command.append("more")
        return Destination(memory="1G")

    async with Runner(slurm.config(d={"resolver": route})) as runner:
        await runner.submit_many(Job(name=name, command=["true"]) for name in "ab")
        assert [(await runner.wait(name)).job for name in "ab"] == [Job(name=name, command=["true"]) for name in "ab"]
