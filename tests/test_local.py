"""The local backend, with real processes."""

import asyncio
import fcntl
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from asyncrunner import Config, Destination, InputError, Job, Runner, StateFolder
from asyncrunner.backends.base import Running
from asyncrunner.backends.local.backend import LocalBackend
from asyncrunner.backends.local.settings import LocalSettings
from asyncrunner.backends.supervised import supervisor
from asyncrunner.model.clock import Clock
from asyncrunner.model.placement import Placement, ResolvedDestination
from asyncrunner.model.resources import Resources
from asyncrunner.model.state import Batch
from tests.support.helpers import (
    AWKWARD_TEXT,
    column,
    evidence,
    job,
    lines_of,
    read_log,
    run_all,
    run_one,
    until,
    until_reason,
    until_state,
    write,
)

NO_RULES = Destination(resubmit=[])
WAIT_FOR_GO = "echo $$ >> pids; until [ -e go ]; do sleep 0.05; done"


def python(program):
    return [sys.executable, "-S", "-c", program]


def is_alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def has_an_end_been_noted():
    return any('"ended"' in path.read_text() for path in Path(".asyncrunner/jobs").glob("queues/*/*.journal"))


async def start_and_leave(command, **fields):
    async with Runner() as runner:
        await runner.submit(job(command=command, **fields))
        await until(lambda: lines_of("pids"))
    return psutil.Process(int(lines_of("pids")[0]))


async def test_memory_grows_until_the_job_fits():
    record = await run_one(None, command=python("import time; x = b'x' * 120 * 2**20; time.sleep(2)"), memory="50M")
    assert (record.state, column(record, "memory_mb")) == ("succeeded", [50, 100, 200])
    assert column(record, "exit_code") == [137, 137, 0]
    assert 120 <= record.attempts[2].peak_memory_mb < 200


async def test_the_whole_tree_counts_even_processes_that_detach():
    write("hog.py", "import time; x = b'x' * 40 * 2**20; time.sleep(100)")
    command = f"for n in 1 2 3; do (setsid {sys.executable} hog.py & echo $! >> pids); done; sleep 100"
    record = await run_one(None, command=command, memory="100M", destination=NO_RULES)
    assert column(record, "cause") == ["memory"]
    assert not any(map(is_alive, lines_of("pids")))


async def test_pages_that_forked_workers_share_count_once():
    program = "import os, time; x = b'x' * 60 * 2**20; os.fork(); os.fork(); time.sleep(1)"
    assert column(await run_one(None, command=python(program), memory="150M"), "cause") == [None]


@pytest.mark.parametrize("has_proc", [True, False], ids=["from /proc", "from ps"])
async def test_both_ways_to_measure_find_a_child(monkeypatch, has_proc):
    monkeypatch.setattr(supervisor, "_HAS_PROC", has_proc)
    monkeypatch.setattr(supervisor, "_LISTS_CHILDREN", has_proc)
    program = "x = b'x' * 50 * 2**20; print(flush=True); input()"
    with subprocess.Popen(python(program), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        assert child.pid in supervisor.Processes().children(os.getpid())
        assert 50 <= supervisor.Processes().memory([child.pid], 0) / 2**20 < 70
        child.communicate(b"\n")


async def test_walltime_ends_a_job_even_if_it_exits_0_on_the_signal():
    command = "trap 'echo saved; exit 0' TERM; while :; do sleep 0.1; done"
    async with Runner() as runner:
        await runner.submit(job(command=command, walltime="2s", destination=NO_RULES))
        record = await runner.wait("j")
        assert (column(record, "cause"), await read_log(runner, "j", stream="stdout")) == (["walltime"], "saved\n")


@pytest.mark.parametrize(
    ("command", "cause", "exit_code", "shown"),
    [
        ("echo oops >&2; exit 3", "error", 3, "stderr: oops"),
        ("kill -SEGV $$", "error", 139, ""),
        ("echo Killed >&2; nosuchcommand", "error", 127, "not found"),
        (["nosuchprogram"], "error", 127, "nosuchprogram: not found"),
        (python("raise MemoryError"), "memory", 1, "stderr: MemoryError"),
        ("echo MemoryError >&2", None, 0, ""),
    ],
)
async def test_how_an_end_is_read(command, cause, exit_code, shown):
    [attempt] = (await run_one(None, command=command, memory="500M", destination=NO_RULES)).attempts
    assert (attempt.cause, attempt.exit_code, shown in evidence(attempt)) == (cause, exit_code, True)


async def test_text_arrives_byte_for_byte():
    program = (
        "import json, os, sys; json.dump([sys.argv[1:], os.environ['V'], os.environ['ASYNCRUNNER_JOB']], sys.stdout)"
    )
    folder = Path(AWKWARD_TEXT)
    folder.mkdir()
    async with Runner(state=folder / "state") as runner:
        command = [*python(program), AWKWARD_TEXT, ""]
        await runner.submit(Job(name=AWKWARD_TEXT, command=command, env={"V": AWKWARD_TEXT}, cwd=folder, stdout="o'ut"))
        assert (await runner.wait(AWKWARD_TEXT)).state == "succeeded"
    assert json.loads((folder / "o'ut").read_text()) == [[AWKWARD_TEXT, ""], AWKWARD_TEXT, AWKWARD_TEXT]
    assert not list(Path().rglob("pwned"))


async def test_the_environment(monkeypatch):
    monkeypatch.setenv("INHERITED", "yes")
    destination = Destination(
        env={"A": "-Xmx${ASYNCRUNNER_MEMORY_MB}m $ASYNCRUNNER_CORES $HOME", "B": "destination"},
        setup=["if true; then\nexport C=$B-setup\nfi", "harmless() { false; true; }; harmless"],
    )
    command = 'echo "$INHERITED|$A|$B|$C|$ASYNCRUNNER_ATTEMPT|$ASYNCRUNNER_WALLTIME_S|$PWD" > seen'
    await run_one(None, command=command, destination=destination, env={"B": "job"}, memory="1G", cores=2, walltime="1h")
    assert lines_of("seen") == [f"yes|-Xmx1024m 2 $HOME|job|job-setup|1|3600|{os.getcwd()}"]


@pytest.mark.parametrize(
    ("fields", "last_words"),
    [({"cwd": "missing"}, "missing"), ({"destination": Destination(setup=["false && true", "true"])}, "false && true")],
)
async def test_the_command_does_not_run_unprepared(fields, last_words):
    record = await run_one(None, command=f"touch {os.getcwd()}/ran", **fields)
    assert (record.state, os.path.exists("ran")) == ("failed", False)
    assert "the command was not started" in evidence(record.attempts[0])
    assert last_words in evidence(record.attempts[0])


async def test_a_job_s_own_logs_are_scanned_and_those_of_earlier_attempts_kept():
    command = "echo out $ASYNCRUNNER_ATTEMPT; [ $ASYNCRUNNER_ATTEMPT = 2 ] || { echo MemoryError >&2; exit 1; }"
    async with Runner() as runner:
        await runner.submit(job(command=command, memory="100M", stdout="logs/all", stderr="logs/all"))
        assert column(await runner.wait("j"), "cause") == ["memory", None]
        assert [await read_log(runner, "j", attempt=n) for n in (1, 2)] == ["out 1\nMemoryError\n", "out 2\n"]
    assert sorted(os.listdir("logs")) == ["all", "all.attempt1"]


async def test_further_files_are_scanned_unless_an_earlier_attempt_left_them():
    command = "[ $ASYNCRUNNER_ATTEMPT = 2 ] || { echo std::bad_alloc > tool.log; sleep 0.1; }; exit 1"
    record = await run_one(None, command=command, memory="100M", scan=["tool.log", "never-written"])
    assert column(record, "cause") == ["memory", "error"]


async def test_reported_exit_codes():
    record = await run_one(None, command='printf "8022\\n50660" > "$ASYNCRUNNER_EXIT_CODES_FILE"; exit 228')
    assert record.attempts[0].exit_codes == [8022, 50660, 228]


async def test_no_more_than_max_active_run_at_once():
    config = Config(backends={"here": {"type": "local", "max_active": 2}})
    await run_all(config, [job(f"j{n}", command="echo 1 >> log; sleep 0.2; echo -1 >> log") for n in range(6)])
    steps = [int(line) for line in lines_of("log")]
    assert (len(steps), max(sum(steps[:n]) for n in range(12)) <= 2) == (12, True)


async def test_a_job_outlives_its_runner_and_is_held_to_its_limits_meanwhile():
    command = f"{WAIT_FOR_GO}; exec {sys.executable} -c \"import time; x = b'x' * 2**27; time.sleep(100)\""
    process = await start_and_leave(command, memory="50M", destination=NO_RULES)
    assert is_alive(process.pid)
    write("go", "")
    await until(lambda: not is_alive(process.pid))
    async with Runner() as runner:
        assert column(await runner.wait("j"), "cause") == ["memory"]


async def test_cancel_ends_every_process():
    await start_and_leave("sleep 100 & echo $! >> pids; wait")
    async with Runner() as runner:
        assert [record.state for record in await runner.cancel("j")] == ["cancelled"]
    assert not any(map(is_alive, lines_of("pids")))


async def test_a_job_whose_processes_all_vanish_is_lost():
    process = await start_and_leave(WAIT_FOR_GO)
    script = process.parent()
    for each in (script.parent(), script, process):
        each.send_signal(signal.SIGKILL)
    async with Runner() as runner:
        assert column(await runner.wait("j"), "cause") == ["lost"]


async def test_a_job_whose_supervisor_alone_is_killed_is_followed_to_its_end():
    (await start_and_leave(WAIT_FOR_GO)).parent().parent().kill()
    async with Runner() as runner:
        await runner.submit(job("meanwhile"))
        await runner.wait("meanwhile")
        assert (await runner.get("j")).state == "running"
        write("go", "")
        assert column(await runner.wait("j"), "cause") == [None]


@pytest.mark.parametrize("how", ["", "setsid", "env -i"])
@pytest.mark.parametrize("end", ["by itself", "cancel"])
async def test_a_command_that_outlives_supervisor_and_script_is_running_until_it_is_gone(how, end):
    command = await start_and_leave(f"exec {how} sh -c '{WAIT_FOR_GO}'")
    script = command.parent()
    for process in (script.parent(), script):
        process.kill()
    async with Runner() as runner:
        await runner.submit(job("meanwhile"))
        await runner.wait("meanwhile")
        assert (await runner.get("j")).state == "running"
        if end == "cancel":
            await runner.cancel("j")
        else:
            write("go", "")
        assert column(await runner.wait("j"), "cause") == ["cancelled" if end == "cancel" else "lost"]
        assert not is_alive(command.pid)


async def test_the_same_command_from_another_folder_is_another_job(monkeypatch):
    state = os.path.abspath("state")
    async with Runner(state=state) as runner:
        await runner.submit(job())
        await runner.wait("j")
        monkeypatch.chdir("home")
        with pytest.raises(InputError, match="was submitted from"):
            await runner.submit(job())


async def test_a_renamed_folder_keeps_its_results_and_logs(monkeypatch):
    top = os.getcwd()
    os.mkdir("old")
    monkeypatch.chdir("old")
    command = (
        f"until [ -e {top}/go ]; do sleep 0.05; done; pwd >&2; [ -e again ] || {{ echo MemoryError >&2; exit 1; }}"
    )
    async with Runner() as runner:
        await runner.submit(job(command=command, memory="100M"))
        await until_state(runner, "j", "running")
    write(f"{top}/go", "")
    await until(has_an_end_been_noted)
    os.rename(f"{top}/old", f"{top}/new")
    write("again", "")
    async with Runner(resume=False) as runner:
        await runner.submit(job(command=command, memory="100M"))
        assert column(await runner.wait("j"), "cause") == ["memory", None]
        assert [(await read_log(runner, "j", attempt=n)).split()[0] for n in (1, 2)] == [f"{top}/old", f"{top}/new"]


async def test_cancel_keeps_the_cause_of_an_attempt_that_had_ended():
    async with Runner() as runner:
        await runner.submit(
            job(command="until [ -e go ]; do sleep 0.05; done; echo MemoryError >&2; exit 3", memory="1G")
        )
        await until_state(runner, "j", "running")
    write("go", "")
    await until(has_an_end_been_noted)
    async with StateFolder() as folder:
        [record] = await folder.cancel("j")
    assert (record.state, column(record, "cause")) == ("cancelled", ["memory"])


@pytest.fixture
def small_machine(monkeypatch):
    monkeypatch.setattr("asyncrunner.backends.local.processes.usable_cores", lambda: 4)
    monkeypatch.setattr("asyncrunner.backends.local.processes.usable_memory_mb", lambda: 1000)


@pytest.mark.parametrize(
    ("size", "backend", "at_once"),
    [
        ({}, {}, 4),
        ({"cores": 2}, {}, 2),
        ({"memory": "300M"}, {}, 3),
        ({"cores": 9}, {}, 1),
        ({"memory": "2G"}, {}, 1),
        ({"cores": 9, "memory": "2G"}, {"max_active": 5}, 5),
    ],
)
async def test_cores_and_memory_count_against_the_machine(small_machine, size, backend, at_once):
    async with Runner(Config(backends={"here": {"type": "local"} | backend})) as runner:
        await runner.submit_many(job(f"j{n}", command=WAIT_FOR_GO, **size) for n in range(6))
        await until(lambda: len(lines_of("pids")) == at_once)
        await asyncio.sleep(0.3)
        assert len(lines_of("pids")) == at_once
        write("go", "")
        assert {(await runner.wait(f"j{n}")).state for n in range(6)} == {"succeeded"}


async def test_a_job_that_waits_for_room_says_so_and_can_be_cancelled(small_machine, monkeypatch):
    monkeypatch.setattr("asyncrunner.backends.supervised.backend.FIRST_REASON", 0)
    async with Runner() as runner:
        await runner.submit_many([job("first", command=WAIT_FOR_GO, cores=4), job(command="touch ran", cores=4)])
        await until_reason(runner, "j", "free cores or memory")
        [record] = await runner.cancel("j")
        write("go", "")
        await runner.wait("first")
    assert (record.state, column(record, "started_at"), os.path.exists("ran")) == ("cancelled", [None], False)


async def test_the_look_ahead_may_shrink_below_the_jobs_in_flight_while_a_batch_is_prepared(small_machine, monkeypatch):
    prepare = LocalBackend.prepare

    async def slow_prepare(backend, params):
        monkeypatch.setattr(LocalBackend, "look_ahead", 0)
        return await prepare(backend, params)

    monkeypatch.setattr(LocalBackend, "look_ahead", 10)
    async with Runner() as runner:
        await runner.submit_many(job(f"j{n}", command=WAIT_FOR_GO) for n in range(6))
        await until_state(runner, "j5", "queued")
        monkeypatch.setattr(LocalBackend, "prepare", slow_prepare)
        await runner.submit(job("late"))
        await until(lambda: LocalBackend.look_ahead == 0)
        await asyncio.sleep(0.3)
        assert (await runner.get("late")).state == "waiting"
        write("go", "")
        assert (await runner.wait("late")).state == "succeeded"


async def test_short_jobs_run_once_each_through_kills_of_their_supervisor(machine):
    jobs = [job(f"j{n}", command=f"echo {n} $ASYNCRUNNER_ATTEMPT >> tally") for n in range(600)]
    async with Runner(Config(destinations={"d": {"resubmit": [{"condition": "cause == 'lost'"}]}})) as runner:
        await runner.submit_many(jobs)
        for done in (100, 300):
            await until(lambda: len(lines_of("tally")) >= done)  # noqa: B023
            machine.end_test()
        assert {(await runner.wait(each.name)).state for each in jobs} == {"succeeded"}
    assert sorted(int(line.split()[0]) for line in lines_of("tally")) == list(range(600))


async def test_a_job_gets_the_environment_of_its_own_runner(small_machine, monkeypatch):
    await start_and_leave(WAIT_FOR_GO)
    monkeypatch.setenv("LATER", "yes")
    async with Runner() as runner:
        await runner.submit(job("later", command="echo $LATER > seen; touch go"))
        await runner.wait("later")
    assert (lines_of("seen"), len(list(Path(".asyncrunner/jobs").glob("queues/*/*.journal")))) == (["yes"], 1)


async def test_a_mapped_file_is_no_part_of_a_peak():
    write("large", bytes(100 * 2**20))
    program = "import mmap, os, time; m = mmap.mmap(os.open('large', os.O_RDWR), 0); m.find(b'x'); time.sleep(1)"
    record = await run_one(None, command=python(program), memory="50M")
    assert (column(record, "cause"), record.attempts[0].peak_memory_mb < 20) == ([None], True)


async def test_a_command_s_kill_0_is_its_own_affair():
    assert column(await run_one(None, command="trap '' TERM; sleep 0.1 & kill 0; exit 0"), "cause") == [None]


async def test_after_a_crash_of_the_machine_nothing_that_may_have_started_is_started_again(small_machine, monkeypatch):
    async with Runner() as runner:
        await runner.submit_many([job(command=WAIT_FOR_GO, cores=4), job("next", command="touch ran", cores=4)])
        await until(lambda: lines_of("pids"))
    command = psutil.Process(int(lines_of("pids")[0]))
    for process in (command.parent().parent(), command.parent(), command):
        process.kill()
    monkeypatch.setattr(psutil, "boot_time", lambda: 1)
    async with Runner() as runner:
        assert [column(await runner.wait(name), "cause") for name in ("j", "next")] == [["lost"], ["lost"]]
    assert not os.path.exists("ran")


async def test_attempts_in_flight_from_an_earlier_format_are_followed_to_their_ends():
    backend = LocalSettings().create(Path("state").absolute(), Clock())
    placement = Placement(ResolvedDestination(name="d", backend="b", rules=(), max_attempts=1))
    request = Resources(memory_mb=100)
    batch = Batch(key="k", backend="b", size=4, folder=os.path.abspath("k"), placement=placement, request=request)
    write("k/0.result", '{"cause": "memory", "status": 137, "peak_mb": 105, "started_at": 1, "ended_at": 2}')
    write("k/1.exit", "started 1 here\nexited 2 0\n")
    with open(write("k/2.lock", "started\n")) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        await backend.release(batch)
        await backend.remove(batch, [2])
        memory, success, running, unstarted = (seen for _, _, seen in (await backend.poll()).changes)
    assert (memory.outcome.cause, success.outcome.cause, success.outcome.exit_code) == ("memory", None, 0)
    assert (type(running), os.path.exists("k/2.cancel"), unstarted.is_false_start) == (Running, True, True)
    assert ([seen.outcome.cause for _, _, seen in (await backend.poll()).changes], backend.is_idle) == (["lost"], True)


async def test_an_attempt_that_is_killed_for_memory_keeps_its_cpu_time():
    busy_then_large = "1 until (times)[0] > 0.5; $n = 2**28; $x = q(a); $x x= $n; sleep 100"
    record = await run_one(
        Config(destinations={"d": {"resubmit": []}}), command=f"perl -e '{busy_then_large}'; :", memory="60M"
    )
    assert (record.attempts[0].cause, record.attempts[0].cpu_s >= 0.5) == ("memory", True)
