"""What a Runner and a Client must both do."""

import asyncio
import inspect
import os
import pickle
import time
from datetime import timedelta
from pathlib import Path

import pytest

from asyncrunner import AsyncrunnerError, Client, Destination, InputError, Job, Rule, Runner, UnknownJob, load_jobs
from tests.support.doors import through_a_client
from tests.support.helpers import AWKWARD_TEXT, column, job, read_log, until_state, write
from tests.support.simulated_slurm import FOREVER, OUT_OF_MEMORY, SUCCESS, Fate


@pytest.fixture(params=[Runner, through_a_client], ids=["runner", "client"])
def door(request, either_database):
    return request.param


def test_an_unknown_job_keeps_its_message_when_pickled():
    copy = pickle.loads(pickle.dumps(error := UnknownJob("j")))
    assert (copy.name, str(copy)) == ("j", str(error))


def test_a_client_has_the_runners_methods():
    def methods(kind):
        public = [name for name in dir(kind) if not name.startswith("_") and name != "reload"]
        return {name: inspect.signature(getattr(kind, name)) for name in public}

    assert methods(Client) == methods(Runner)


async def test_the_same_job_is_added_once_and_another_under_its_name_refused(slurm, door):
    async with door(slurm.config()) as runner:
        await asyncio.gather(*(runner.submit(job()) for _ in range(5)))
        await runner.wait("j")
        assert (await runner.submit(job(memory="1G"))).state == "succeeded"
        for other in ({"command": "false"}, {"cwd": "/x"}, {"env": {"A": "1"}}):
            with pytest.raises(InputError, match=r"^name: a job with another command, cwd or env is already named 'j'"):
                await runner.submit(job(**other))
        await runner.submit(job(memory="1G"), again=True)
        assert column(await runner.wait("j"), "memory_mb") == [None, 1024]


async def test_jobs_without_a_name_get_the_same_ones_each_time(slurm, door):
    jobs = [Job(command="a"), Job(command="b"), Job(command="a", memory="1G")]
    async with door(slurm.config()) as runner:
        names = [record.name for record in await runner.submit_many(jobs)]
        assert names == [record.name for record in await runner.submit_many(jobs)]
        assert [record.name for record in await runner.jobs()] == names
    # Pinned: with other names, a later version would run finished jobs again.
    assert names == ["d43173e4e729-1", "661a0bcff335-1", "d43173e4e729-2"]


async def test_queries(slurm, door):
    slurm.fate = lambda task: FOREVER if task.name == "b" else SUCCESS
    async with door(slurm.config()) as runner:
        await runner.submit_many([job("a", tool="x"), job("b", tool="x"), job("c", labels={"k": "v"})])
        assert (await runner.wait("c")).job.labels == {"k": "v"}
        assert [r.name for r in await runner.jobs(state="succeeded")] == ["a", "c"]
        assert [r.name for r in await runner.jobs(tool="x", limit=1)] == ["a"]
        assert {state: n for state, n in (await runner.counts()).items() if n} == {"succeeded": 2, "running": 1}
        for call in (runner.get, runner.wait, runner.cancel, runner.retry):
            with pytest.raises(UnknownJob):
                await call("nobody")
        with pytest.raises(InputError, match="did you mean 'failed'"):
            await runner.jobs(state="faild")


async def test_events_come_once_each_across_a_restart(slurm, door):
    slurm.fate = lambda task: OUT_OF_MEMORY if task.attempt == 1 else SUCCESS
    seen = []
    for last in ("running", "succeeded"):
        async with door(slurm.config()) as runner:
            await runner.submit(job())
            async for event in runner.events(after=seen[-1].id if seen else 0):
                seen.append(event)
                if event.state == last:
                    break
    assert [(event.state, event.attempt, event.cause) for event in seen] == [
        ("waiting", 0, None),
        ("queued", 1, None),
        ("running", 1, None),
        ("waiting", 1, "memory"),
        ("queued", 2, None),
        ("running", 2, None),
        ("succeeded", 2, None),
    ]


async def test_leaving_the_block_ends_waits_and_streams_and_leaves_no_task(slurm, door):
    slurm.fate = lambda task: FOREVER

    async def listen():
        return [event.state async for event in runner.events()]

    async with door(slurm.config()) as runner:
        await runner.submit(job())
        waiting, listening = asyncio.create_task(runner.wait("j")), asyncio.create_task(listen())
        await asyncio.sleep(5)
    with pytest.raises(AsyncrunnerError, match="not open"):
        await waiting
    assert await listening == ["waiting", "queued", "running"]
    assert (asyncio.all_tasks(), slurm.tasks[0].state) == ({asyncio.current_task()}, "RUNNING")


async def test_any_text_is_a_name(door, either_database):
    longest = "\N{GRINNING FACE}" * (500 if either_database else 1000)
    names = [AWKWARD_TEXT, ".", "..", "a/../b", "a/logs", "%2F", "{x}?y#z", "null", longest]
    async with door(None) as runner:
        await runner.submit_many([job(name, tool=name, command=["printf", "%s", name]) for name in names])
        for name in names:
            assert (await runner.wait(name)).name == await read_log(runner, name, stream="stdout") == name
            assert [record.name for record in await runner.jobs(tool=name)] == [name]
        for name in ("", "\0", "\udc80", "x" * 50_000):
            with pytest.raises(UnknownJob):
                await runner.get(name)


async def test_a_job_comes_back_as_it_was_given(slurm, door):
    place = Destination(env={"B": "2"}, params={"nice": 5}, resubmit=[Rule(condition="any_failure", delay=1.5)])
    async with door(slurm.config()) as runner:
        await runner.submit(job(env={"A": "1"}, cwd=Path("/x"), walltime=timedelta(minutes=2), destination=place))
        await runner.submit(job("bare", destination=Destination(resubmit=[])))
        stored = (await runner.wait("j")).job
        assert (stored.env, stored.cwd, stored.walltime) == ({"A": "1"}, "/x", "120s")
        assert (stored.destination.params, stored.destination.resubmit[0].delay) == ({"nice": 5}, "1.5")
        assert (await runner.get("bare")).job.destination.resubmit == []
        assert (await runner.submit(stored)).state == "succeeded"


async def test_a_job_runs_where_it_was_submitted(door):
    async with door(None) as runner:
        os.mkdir("deep")
        await runner.submit_many([job("given", command="pwd")], origin=os.path.abspath("deep"))
        await runner.wait("given")
        assert await read_log(runner, "given", stream="stdout") == f"{os.getcwd()}/deep\n"
        with pytest.raises(InputError, match=r"^origin: 'deep' is not an absolute path"):
            await runner.submit_many([job()], origin="deep")


async def test_a_wrong_job_is_pointed_out_and_none_is_submitted(slurm, door):
    write("jobs.yaml", "- command: a\n- command: b\n  destination: nowhere\n")
    async with door(slurm.config()) as runner:
        with pytest.raises(InputError, match=r"^\[1\].memory: the size '4' needs a unit"):
            await runner.submit_many([job("a"), job("b", memory=4)])
        with pytest.raises(InputError, match=r"^jobs.yaml:3: destination: there is no destination"):
            await runner.submit_many(load_jobs("jobs.yaml"))
        with pytest.raises(InputError, match=r"^env.A: .* is not valid Unicode"):
            await runner.submit(job(env={"A": "\udc80"}))
        assert await runner.jobs() == []


async def test_pages_do_not_shift_when_jobs_are_added(slurm, door):
    async with door(slurm.config()) as runner:
        await runner.submit_many([job(f"s{n}", tool="Bwa_1" if n % 2 else "bwax1") for n in range(7)])
        pages = [await runner.page(limit=3)]
        while pages[-1].next:
            await runner.submit(job(f"late{len(pages)}"))
            pages.append(await runner.page(limit=3, cursor=pages[-1].next))
        assert [[r.name for r in page.jobs] for page in pages] == [["s6", "s5", "s4"], ["s3", "s2", "s1"], ["s0"]]
        for search, names in {"bwa_": ["s5", "s3", "s1"], "LATE": ["late2", "late1"], "%": []}.items():
            assert [record.name for record in (await runner.page(search=search)).jobs] == names
        assert await runner.jobs(state=[]) == []
        for wrong in ({"cursor": "x"}, {"limit": 0}, {"limit": 1001}, {"search": "\0"}):
            with pytest.raises(InputError, match=f"^{next(iter(wrong))}: "):
                await runner.page(**wrong)


async def test_many_jobs_are_listed_and_waited_for(slurm, door):
    async with door(slurm.config()) as runner:
        names = [record.name for record in await runner.submit_many([job(f"j{n}") for n in range(1100)])]
        records = await asyncio.gather(*map(runner.wait, names[::4]))
        assert {record.state for record in records} == {"succeeded"}
        assert [record.name for record in await runner.jobs()] == names
        assert len(await runner.jobs(limit=1050)) == 1050


async def test_cancel_and_retry(slurm, door):
    slurm.fate = lambda task: FOREVER if task.attempt == 1 else SUCCESS
    async with door(slurm.config()) as runner:
        await runner.submit_many([job("a"), job("b")])
        await until_state(runner, "b", "running")
        assert [record.state for record in await runner.cancel(["a", "b"])] == ["cancelled"] * 2
        with pytest.raises(InputError, match="did you mean 'memory'"):
            await runner.retry("a", memori="1G")
        await runner.retry("a", memory="2G", cores=None)
        assert column(await runner.wait("a"), "memory_mb") == [None, 2048]


async def test_failures_report_backends_and_metrics(slurm, door):
    fates = {1: OUT_OF_MEMORY, 2: Fate("FAILED", 1, after=100, stderr="broken\n")}
    slurm.fate = lambda task: fates[task.attempt]
    async with door(slurm.config(d={"memory": "1G"})) as runner:
        began = time.time()
        await runner.submit_many([job("a", tool="x"), job("b", tool="x")])
        await runner.wait("a"), await runner.wait("b")
        counted = [(each.start - began // 60 * 60, each.cause, each.count) for each in await runner.failures(step=60)]
        assert counted == [(0, "memory", 2), (60, "error", 2)]
        assert [each.cause for each in await runner.failures(since=began + 60)] == ["error"]
        assert [(each.tool, each.failures) for each in await runner.report()] == [("x", {"memory": 2, "error": 2})]
        assert [(each.name, each.problem) for each in await runner.backends()] == [("hpc", None)]
        assert 'asyncrunner_jobs{state="failed"} 2.0' in await runner.metrics()
        assert await read_log(runner, "a") == "broken\n"
        with pytest.raises(InputError, match="has no attempt 3"):
            await read_log(runner, "a", attempt=3)


async def test_a_log_is_followed_to_the_jobs_end(door):
    async with door(None) as runner:
        await runner.submit(job(command="echo one >&2; until [ -e go ]; do sleep 0.05; done; echo two >&2"))
        text = b""
        async for chunk in runner.logs("j", follow=True):
            text += chunk
            write("go", "")
        assert text == b"one\ntwo\n"
        with pytest.raises(InputError, match="no jobs but asyncrunner's own"):
            await runner.adopt("local", 1)
