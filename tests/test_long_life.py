"""What a runner needs to last for months: metrics, reloading, pruning, and opening earlier formats."""

import asyncio
import json
import sqlite3
from contextlib import aclosing, closing
from pathlib import Path

import pytest
from msgspec.structs import astuple
from prometheus_client.parser import text_string_to_metric_families

from asyncrunner import Config, Destination, InputError, Runner, StateError, StateFolder
from asyncrunner.cli.watching import watch
from asyncrunner.handover.place import Place
from asyncrunner.store import schema
from asyncrunner.store.folder import Folder
from tests.support.helpers import column, job, read_log, run_one, until, until_problem, until_state, write
from tests.support.simulated_slurm import FOREVER, OUT_OF_MEMORY, SUCCESS, TIMED_OUT, Fate, Task

STATES = Path(__file__).parent / "states"


def rows(query, state=".asyncrunner"):
    with closing(sqlite3.connect(f"{state}/state.sqlite")) as connection:
        return connection.execute(query).fetchall()


def sizes():
    return {
        table: rows(f"SELECT count(*) FROM {table}")[0][0] for table in ("jobs", "batches", "placements", "cleanups")
    }


async def samples(runner):
    families = text_string_to_metric_families(await runner.metrics())
    return {
        (s.name.removeprefix("asyncrunner_"), *s.labels.values()): s.value for each in families for s in each.samples
    }


async def test_metrics_count_what_happened_under_labels_that_no_job_adds_to(slurm):
    slurm.fate = lambda task: OUT_OF_MEMORY if task.attempt == 1 else SUCCESS
    async with Runner(slurm.config(d={"resolver": lambda attempt: Destination(memory="1G")})) as runner:
        await runner.submit_many([job(f"j{n}", tool="t") for n in range(5)])
        await until_state(runner, "j0", "running")
        slurm.down["squeue"] = TIMED_OUT
        await until_problem(runner)
        assert (await samples(runner))["backend_up", "hpc"] == 0
        slurm.down.clear()
        await runner.wait("j4")
        found = await samples(runner)
        assert (found["attempts_total", "hpc", "memory"], found["attempts_total", "hpc", "none"]) == (5, 5)
        assert (found["jobs", "succeeded"], found["outages_total", "hpc"], found["backend_up", "hpc"]) == (5, 1, 1)
        assert (found["resolver_calls_total", "d"], found["resolver_calls_saved_total", "d"]) == (1, 4)
        calls = sum(value for (name, *_), value in found.items() if name == "scheduler_call_seconds_count")
        assert calls == slurm.calls.total() - slurm.calls["bytes fetched"]
        await runner.submit(job("other", tool="other", destination=Destination(name="own")))
        await runner.wait("other")
        assert (await samples(runner)).keys() == found.keys()


async def test_a_reload_applies_to_waiting_jobs_and_disturbs_no_running_one(slurm):
    slurm.fate = lambda task: Fate(after=100)
    async with Runner(slurm.config({"max_active": 1}, d={"memory": "1G"})) as runner:
        await runner.submit_many([job("a"), job("b"), job("c")])
        await until_state(runner, "a", "running")
        waiting, cancelling = asyncio.create_task(runner.wait("a")), asyncio.create_task(runner.cancel("c"))
        with pytest.raises(InputError, match="has jobs in flight as type slurm"):
            await runner.reload(Config(backends={"hpc": {"type": "local"}}))
        with pytest.raises(InputError, match="unknown key"):
            await runner.reload(write("bad.yaml", "destination: {}"))
        reloads = [runner.reload(slurm.config({"max_active": 3}, d={"memory": size})) for size in ("2G", "2G")]
        await asyncio.gather(*reloads, runner.submit(job("d")))
        await until_state(runner, "b", "running")
        assert not waiting.done()
        assert [column(r, "memory_mb") for r in (await waiting, await runner.wait("b"))] == [[1024], [2048]]
        assert [record.state for record in (*await cancelling, await runner.wait("d"))] == ["cancelled", "succeeded"]


async def test_a_reload_in_mid_submission_starts_nothing_twice(slurm):
    async def slowly(usual):
        answer = usual()
        await asyncio.sleep(30)
        return answer

    slurm.once["sbatch"].append(slowly)
    async with Runner(slurm.config()) as runner:
        await runner.submit(job())
        await until(lambda: slurm.tasks)
        await runner.reload(slurm.config())
        assert ((await runner.wait("j")).state, len(slurm.tasks)) == ("succeeded", 1)


async def test_ended_jobs_go_with_their_files_and_the_rest_stays(monkeypatch):
    monkeypatch.setattr("asyncrunner.engine.stages.prune.SHARED_FOR", 0)

    async def only(*names):
        return [record.name for record in await runner.jobs()] == list(names) and not sizes()["cleanups"]

    pause = Destination(resubmit=[{"action": "pause"}])
    async with Runner(Config(backends={"here": {"type": "local", "max_active": 3}}, retention="1s")) as runner:
        slow = job("slow", command="echo kept >&2; until [ -e go ]; do sleep 0.05; done")
        quick = job("quick", command="echo result >result; echo own", stdout="own.log")
        await runner.submit_many([quick, slow, job("paused", command="echo why >&2; false", destination=pause)])
        await until(lambda: only("slow", "paused"))
        [folder] = Path(".asyncrunner/jobs").glob("2*")
        assert {path.name.partition(".")[0] for path in folder.iterdir()} == {"1", "2", "run", "tasks"}
        write("go", "")
        assert (await runner.wait("slow")).state == "succeeded"
        await until(lambda: only("paused"))
        assert await read_log(runner, "paused") == "why\n"
        await runner.cancel("paused")
        await until(only)
        await until(lambda: not any(sizes().values()))
    assert [path.name for path in folder.parent.rglob("*")] == ["queues"]
    assert (Path("result").read_text(), Path("own.log").read_text()) == ("result\n", "own\n")


def pruning(slurm, **destinations):
    backends = {"hpc": {"type": "slurm", "ssh": "login", "workdir": "/jobs", "poll": "10s"}}
    return Config(backends=backends, destinations=destinations, retention="2m")


async def test_the_store_stays_flat_and_a_reader_is_told_what_it_missed(slurm):
    slurm.fate = lambda task: FOREVER if task.name == "long" else SUCCESS
    slurm.refuse = lambda options, size: "sbatch: error: invalid partition" if "partition" in options else None
    async with Runner(pruning(slurm)) as runner:
        await runner.submit(job("long", destination=Destination(env={"LONG": "1"})))
        for turn in range(3):
            own = [job(f"{turn}-{n}", destination=Destination(env={"N": f"{turn}-{n}"})) for n in range(20)]
            await runner.submit_many([*own, job("refused", destination=Destination(params={"partition": "x"}))])
            await asyncio.sleep(160)
            assert rows("SELECT count(*) FROM events") == [(1,)]
            assert [record.name for record in await runner.jobs()] == ["long"]
            assert sizes()["placements"] <= 2  # that of `long`, and that of its batch
            assert sizes()["batches"] == 1
        with pytest.raises(InputError, match=r"the events from 2 to \d+ are pruned"):
            await anext(runner.events(after=1))
        assert (await anext(runner.events())).id == await runner.last_event_id()
    async with StateFolder() as folder:
        assert (await folder.get("long")).state == "running"


async def test_files_on_a_backend_that_is_away_are_removed_later(slurm):
    async with Runner(pruning(slurm)) as runner:
        await runner.submit(job())
        await runner.wait("j")
        slurm.once["sweep"] += [lambda usual: asyncio.sleep(1000)] * 2
        await asyncio.sleep(200)
        assert (sizes()["jobs"], sizes()["cleanups"]) == (0, 1)
    async with Runner(pruning(slurm)):
        await asyncio.sleep(200)
    assert (sizes()["cleanups"], slurm.files) == (0, {})


def restore(number):
    Path("old").mkdir()
    with closing(sqlite3.connect("old/state.sqlite")) as connection:
        connection.executescript((STATES / f"format-{number}.sql").read_text())


def shape(state):
    tables = [name for (name,) in rows("SELECT name FROM sqlite_master WHERE type = 'table'", state)]
    columns = {table: sorted(row[1:4] for row in rows(f"PRAGMA table_info({table})", state)) for table in tables}
    return columns, sorted(rows("SELECT name FROM sqlite_master WHERE type = 'index'", state))


@pytest.mark.parametrize("number", range(1, schema.FORMAT + 1))
@pytest.mark.parametrize("is_looked_at_first", [True, False])
async def test_a_state_of_every_format_opens_whole_and_goes_on(slurm, number, is_looked_at_first):
    restore(number)
    if number < 3:
        events = rows("SELECT id, time, name, state, attempt, cause, reason FROM events", "old")
    else:
        stored = [each for (body,) in rows("SELECT body FROM events", "old") for each in json.loads(body)]
        events = [(n, *each) for n, each in enumerate(stored, 1)]
    if is_looked_at_first:
        async with StateFolder("old") as folder:
            assert (await folder.counts())["paused"] == 1
    [(key,)] = rows("SELECT key FROM batches WHERE CAST(body AS TEXT) LIKE '%\"101\"%'", "old")
    env, options = {"ASYNCRUNNER_JOB": "running", "ASYNCRUNNER_ATTEMPT": "1"}, {"chdir": f"/jobs/{key}"}
    slurm.tasks.append(Task(101, 1, options | {"job-name": f"asyncrunner-{key}"}, env))
    slurm.start(slurm.tasks[0])
    slurm.last_id = 200
    async with Runner(slurm.config(), "old") as runner:
        states = {record.name: record.state for record in await runner.jobs()}
        assert states == {name: name for name in states} | {"grown": "succeeded", "delayed": "waiting"}
        grown = await runner.get("grown")
        assert (column(grown, "memory_mb"), column(grown, "cause")) == ([1024, 2048], ["memory", None])
        assert (grown.job.labels, grown.job.env, len(states)) == ({"sample": "é"}, {"A": "1"}, 6)
        assert column(await runner.wait("running"), "exit_code") == [0]
        await runner.retry("paused")
        assert (await runner.wait("paused")).state == "succeeded"
        async with aclosing(runner.events()) as replayed:
            assert [astuple(await anext(replayed)) for _ in events] == events
        assert {each.cause: each.count for each in await runner.failures()} == {"memory": 1, "error": 3, "cancelled": 1}
    await run_one(slurm.config())
    assert shape("old") == shape(".asyncrunner")


async def test_a_state_with_scripts_arrays_chains_and_guards_opens_whole_and_goes_on(slurm):
    restore("6-every-feature")
    [(key,)] = rows("SELECT key FROM batches WHERE CAST(body AS TEXT) LIKE '%\"101\"%'", "old")
    env, options = {"ASYNCRUNNER_JOB": "running", "ASYNCRUNNER_ATTEMPT": "1"}, {"chdir": f"/jobs/{key}"}
    slurm.tasks.append(Task(101, None, options | {"job-name": f"asyncrunner-{key}"}, env))
    slurm.start(slurm.tasks[0])
    slurm.last_id = 200
    async with Runner(slurm.config(d={"memory": "1G"}), "old") as runner:
        running, first, second = [await runner.wait(name) for name in ("running", "a_1", "a_2")]
        assert (running.job.stall, running.job.checkpoint, running.job.outputs) == ("30m", "USR1@2m", ["out"])
        assert [column(each, "cause") for each in (running, first, second)] == [[None]] * 3
        assert running.attempts[0].ended_at <= first.attempts[0].started_at
        assert first.attempts[0].ended_at <= second.attempts[0].started_at
        assert slurm.of("a_2")[0].options["qos"] == "long"
        assert column(await runner.get("transient"), "cause") == ["transient", None]
        assert [(await runner.get(name)).state for name in ("blocked", "bundled")] == ["paused"] * 2
        await runner.cancel("bundled")
        await runner.retry("failed")
        await until_state(runner, "blocked", "succeeded")


async def test_a_state_with_a_running_bundle_opens_whole_and_its_queue_is_read(slurm, monkeypatch):
    """From a real Slurm. The runner was killed while two jobs ran, and the bundle went on to its end."""

    class StoredQueue:
        async def read(self, folder, offsets, is_last):
            assert folder == "/jobs/queues/20270101-80d27c7459f3"
            return {name: (STATES / "format-6-bundle-queue" / name).read_bytes()[n:] for name, n in offsets.items()}

        async def append(self, folder, orders, then_remove=()):
            assert b'"run"' not in orders

    monkeypatch.setattr("asyncrunner.backends.bundles.backend.RemoteQueueFiles", lambda transport: StoredQueue())
    restore("6-bundle")
    async with StateFolder("old") as folder:
        assert [(each.state, *column(each, "bundle")) for each in await folder.jobs()] == [
            ("succeeded", "1"),
            ("running", "1"),
            ("running", "1"),
            ("queued", None),
        ]
    key, slurm.cluster_name = "20270101-80d27c7459f3-44b481d69fb9", "testbed"
    env = {"ASYNCRUNNER_JOB": "bundle", "ASYNCRUNNER_ATTEMPT": "1"}
    slurm.tasks.append(Task(1, None, {"chdir": f"/jobs/{key}", "job-name": f"bundle.{key}"}, env))
    slurm.start(slurm.tasks[0])
    async with Runner(slurm.config(), "old") as runner:
        records = [await runner.wait(name) for name in ("done", "running", "will-fail", "queued")]
    assert [(each.state, *column(each, "exit_code"), *column(each, "bundle")) for each in records] == [
        ("succeeded", 0, "1"),
        ("succeeded", 0, "1"),
        ("failed", 3, "1"),
        ("succeeded", 0, "1"),
    ]
    assert not slurm.calls["sbatch"]


async def test_a_state_is_not_migrated_under_an_earlier_versions_runner():
    restore(1)
    (earlier := Folder("old")).claim()
    with pytest.raises(StateError, match="an earlier version"):
        await StateFolder("old").__aenter__()
    earlier.release()
    assert rows("SELECT value FROM meta", "old") == [("1",)]


async def test_an_outage_is_not_shown_once_its_backend_has_left_the_config(slurm):
    slurm.down["sbatch"] = TIMED_OUT
    async with Runner(slurm.config()) as runner:
        await runner.submit(job())
        await until_problem(runner)
    with closing(sqlite3.connect(".asyncrunner/state.sqlite")) as connection, connection:
        connection.executescript("DELETE FROM jobs; DELETE FROM statuses; DELETE FROM counts")
    async with Runner() as runner:
        assert [(each.name, each.problem) for each in await runner.backends()] == [("local", None)]
        assert (await samples(runner))["backend_up", "local"] == 1


@pytest.mark.parametrize("is_sidecar", [True, False])
async def test_a_wait_sums_up_jobs_that_are_past_the_retention(slurm, capsys, is_sidecar):
    slurm.fate = lambda task: Fate(after=5 if task.name == "quick" else 600)
    config = Config(backends={"hpc": {"type": "slurm", "ssh": "login"}}, retention="1m")
    runner, place = Runner(config, resume=is_sidecar), Place(".asyncrunner", None)
    assert await watch(runner, lambda jobs: jobs.submit_many([job("quick"), job("slow")]), place, False) == 0
    assert "2 succeeded" in capsys.readouterr().out
    assert sizes()["jobs"] == (1 if is_sidecar else 2)
