"""Showing an attempt's output."""

import asyncio
from pathlib import Path

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from asyncrunner import AsyncrunnerError, InputError, Runner
from asyncrunner.backends.kubernetes.logs import PodLogs
from asyncrunner.backends.shell import logs, pieces
from asyncrunner.backends.shell.remote_logs import RemoteLogs
from asyncrunner.backends.shell.transport.direct import DirectTransport
from asyncrunner.diagnosis import scanner
from asyncrunner.diagnosis.noise import NoiseFilter
from asyncrunner.model.clock import Clock
from tests.support.helpers import background, cli, cli_json, job, read_log, until, wait_for, write
from tests.support.simulated_slurm import Fate
from tests.test_kubernetes_objects import scripted_api

CGROUP = "slurmstepd: error: task/cgroup: unable to add task[pid=1] to memory cg '(null)'\n"
NEWER = "[2025-11-02T19:04:29.985] error: unable to create cgroup '/x'\n"
AT_SOME_POINT = "slurmstepd: error: Exceeded step memory limit at some point.\n"
OOM = "slurmstepd: error: Detected 1 oom-kill event(s) in step 7.batch cgroup.\n"


@pytest.mark.parametrize(
    ("log", "has_succeeded", "shown"),
    [
        (f"{CGROUP}{NEWER}mine\n{CGROUP}{AT_SOME_POINT}slurm", True, f"mine\n{CGROUP}slurm"),
        (f"{CGROUP}{OOM}{AT_SOME_POINT}", False, f"{OOM}{AT_SOME_POINT}"),
        (f"\r50% {AT_SOME_POINT}[2] cgroup\n", True, f"\r50% {AT_SOME_POINT}[2] cgroup\n"),
    ],
)
@given(cuts=st.lists(st.integers(0, 400), max_size=8).map(sorted))
def test_noise_is_left_out_however_the_log_arrives(log, has_succeeded, shown, cuts):
    noise, data = NoiseFilter(), log.encode()
    pieces = [data[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
    assert b"".join(noise.feed(piece, has_succeeded) for piece in pieces) + noise.finish() == shown.encode()


def test_raw_shows_all_and_the_file_is_unchanged():
    write("noisy", text := f"{CGROUP}mine\n{AT_SOME_POINT}")
    cli("run", "--name", "j", "--", "cat noisy >&2")
    assert (cli("logs", "j").stdout, cli("logs", "j", "--raw").stdout) == ("mine\n", text)
    assert Path(cli_json("explain", "j")["attempts"][0]["stderr"]).read_text() == text


def test_follow_shows_output_as_it_comes_through_every_attempt():
    command = (
        "echo begun $ASYNCRUNNER_ATTEMPT; touch up; until [ -e go ]; do sleep 0.05; done; "
        "[ $ASYNCRUNNER_ATTEMPT = 2 ] || { echo MemoryError >&2; exit 1; }"
    )
    with background("run", "--name", "j", "--memory", "100M", "--", command):
        wait_for(Path("up").exists)
        with background("logs", "j", "--follow") as both, background("logs", "j", "-f", "--attempt", "1") as first:
            assert both.stdout.readline() == first.stdout.readline() == "begun 1\n"
            write("go", "")
            assert (sorted(both.stdout), both.wait()) == (["MemoryError\n", "begun 2\n"], 0)
            assert (list(first.stdout), first.wait()) == (["MemoryError\n"], 0)
    assert cli("logs", "j", "--follow").stdout == "begun 2\n"


@pytest.mark.parametrize("reader", [logs.LocalLogs(), RemoteLogs(DirectTransport((), 60, Clock()))])
async def test_following_starts_again_when_a_log_is_truncated(reader, monkeypatch):
    async with Runner() as runner:
        await runner.submit(
            job(command="echo a long line >&2; until [ -e go ]; do sleep 0.05; done; echo new >/dev/stderr")
        )
        monkeypatch.setattr(runner._engine._pipeline.stages_of("local").backend, "logs", reader)
        chunks = []
        async for chunk in runner.logs("j", follow=True):
            chunks.append(chunk)
            write("go", "")
    assert b"".join(chunks) == b"a long line\nnew\n"


async def test_a_remote_log_is_read_whole_in_pieces_and_followed_through_an_outage(slurm, monkeypatch):
    monkeypatch.setattr(pieces, "SMALLEST", 10)
    slurm.fate = lambda task: Fate(stderr=f"{CGROUP}{'0123456789' * 5}\n{AT_SOME_POINT}", after=100)
    slurm.once["tail"].append(lambda usual: asyncio.sleep(1000))
    async with Runner(slurm.config()) as runner:
        await runner.submit(job())
        followed = await read_log(runner, "j", follow=True)
        assert followed.removesuffix(AT_SOME_POINT) == await read_log(runner, "j") == f"{'0123456789' * 5}\n"


@pytest.mark.parametrize("reader", [logs.LocalLogs(), RemoteLogs(DirectTransport((), 60, Clock()))])
async def test_a_tail_is_read_without_what_comes_before_it(reader, monkeypatch):
    async with Runner() as runner:
        command = "seq 1000 >&2; touch up; until [ -e go ]; do sleep 0.05; done; echo and much more >&2"
        await runner.submit(job(command=command))
        monkeypatch.setattr(runner._engine._pipeline.stages_of("local").backend, "logs", reader)
        await until(Path("up").exists)
        chunks = []
        async for chunk in runner.logs("j", follow=True, tail=9):
            chunks.append(chunk)
            write("go", "")
        assert b"".join(chunks) == b"999\n1000\nand much more\n"
        whole = await read_log(runner, "j")
        assert [await read_log(runner, "j", tail=size) for size in (0, 5, 10**30)] == ["", "more\n", whole]
        with pytest.raises(InputError, match="cannot be negative"):
            await read_log(runner, "j", tail=-1)
        Path((await runner.get("j")).attempts[0].stderr).unlink()
        with pytest.raises(AsyncrunnerError, match="there is no such regular file"):
            await read_log(runner, "j", tail=5)


async def test_offsets_in_a_pod_s_log_count_what_was_too_much_to_keep(monkeypatch):
    monkeypatch.setattr(scanner, "TAIL", 4)

    async def answer(_):
        return web.Response(text="0123456789")

    async with scripted_api(answer) as api:
        reader = PodLogs(api, Path.cwd())
        assert await reader.size("pods/p/main") == 10
        assert [await anext(reader.read("pods/p/main", offset)) for offset in (0, 8, 10)] == [b"6789", b"89", b""]
