"""Python functions as jobs, on this machine. tests/clusters/test_functions.py has the real schedulers."""

import ast
import asyncio
import os
import signal
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import FIRST_COMPLETED, CancelledError, as_completed, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cloudpickle
import pytest

from asyncrunner import AsyncrunnerError, Config, Executor, InputError, JobFailed, StateFolder, UnknownJob
from asyncrunner.futures import calls, node
from asyncrunner.handover.state_files import StateFiles
from tests.support.helpers import AWKWARD_TEXT, PATIENCE_S, cli, cli_json, column, sidecar, wait_for, write

CONFIG = Config(backends={"here": {"type": "local", "max_active": 4}})


@pytest.fixture(autouse=True)
def functions_by_value():
    """So that a job need not import pytest."""
    cloudpickle.register_pickle_by_value(sys.modules[__name__])
    yield
    cloudpickle.unregister_pickle_by_value(sys.modules[__name__])


def square(number):
    return number * number


def hold(mib):
    """Until it is killed, if that is more than it may have."""
    held = b"x" * (mib << 20)
    time.sleep(60 * (mib > int(os.environ["ASYNCRUNNER_MEMORY_MB"])))
    return len(held) >> 20


def until_exists(path):
    while not os.path.exists(path):
        time.sleep(0.05)
    return path


def throw(error):
    raise error


def pickles():
    return sorted(path.name.partition("-")[0] for path in Path().glob(".asyncrunner/**/calls-*/*-*"))


def program(text, status=0):
    result = subprocess.run([sys.executable, write("main.py", text)], capture_output=True, text=True, timeout=200)
    assert result.returncode == status, result.stderr
    return result


def test_map_gives_results_in_order_as_one_batch_of_one_tool():
    with Executor(CONFIG) as pool:
        assert list(pool.map(square, range(4))) == [0, 1, 4, 9]
        assert list(pool.map(square, [])) == []
        assert pool.submit(dict, fn=AWKWARD_TEXT).result() == {"fn": AWKWARD_TEXT}
    jobs = [cli_json("explain", each["name"]) for each in cli_json("status", "--tool", "square", "--all")["jobs"]]
    assert len(jobs) == 4
    assert len({job["attempts"][0]["external_id"].partition(".")[0] for job in jobs}) == 1


def test_a_script_s_functions_lambdas_classes_and_neighbours_work():
    write("neighbour.py", "def twice(x): return 2 * x")
    result = program("""
import argparse, dataclasses, os, neighbour
from asyncrunner import Executor

@dataclasses.dataclass
class Point:
    x: int

class Odd(Exception): pass

def make(x):
    argparse.ArgumentParser().parse_args()
    if x < 0:
        raise Odd(x)
    return Point(neighbour.twice(x) + OFFSET), os.path.basename(os.getcwd())

OFFSET = 100
with Executor() as pool:
    os.chdir("home")
    futures = [pool.submit(make, 1), pool.submit(make, -1), pool.submit(lambda: OFFSET)]
print(futures[0].result() == (Point(102), "home"), type(futures[1].exception()) is Odd, futures[2].result())
print(futures[2].record().tool)
""")
    assert result.stdout.split() == ["True", "True", "100", "lambda.main.20"]


class Huge(MemoryError):
    pass


@pytest.mark.parametrize("error", [MemoryError(), Huge("the table")])
def test_a_memory_error_is_retried_with_more(error):
    with Executor(memory="100M") as pool:
        future = pool.submit(lambda: throw(error) if os.environ["ASYNCRUNNER_MEMORY_MB"] == "100" else "done")
    assert future.result() == "done"
    assert column(future.record(), "memory_mb") == [100, 200]


def test_a_kill_for_memory_is_retried_with_more():
    with Executor(memory="100M") as pool:
        future = pool.submit(hold, 120)
    assert future.result() == 120
    assert column(future.record(), "cause") == ["memory", None]


@pytest.mark.parametrize("error", [KeyError("sample"), SystemExit(0), KeyboardInterrupt()])
def test_another_exception_is_raised_as_itself_after_one_attempt(error):
    with Executor(memory="100M") as pool:
        future = pool.submit(throw, error)
    assert repr(future.exception()) == repr(error)
    assert "in throw" in str(future.exception().__cause__)
    assert (future.record().state, column(future.record(), "cause")) == ("failed", ["error"])


def test_an_earlier_attempt_s_exception_is_not_taken_for_the_last_one_s():
    def fail():
        return throw(MemoryError()) if os.environ["ASYNCRUNNER_ATTEMPT"] == "1" else os.abort()

    with Executor(memory="100M") as pool, pytest.raises(JobFailed) as raised:
        pool.submit(fail).result()
    assert column(raised.value.record, "cause") == ["memory", "error"]
    assert f"asyncrunner explain {raised.value.record.name}" in str(raised.value)


def test_a_job_that_runs_out_for_good_raises_its_diagnosis():
    with Executor(memory="60M", resubmit=[{"action": "fail"}]) as pool:
        killed, refused = pool.submit(hold, 100), pool.submit(throw, MemoryError("no room"))
    assert type(killed.exception()) is JobFailed
    assert "ran out of memory" in str(killed.exception())
    assert "over its 60M" in str(killed.exception())
    assert repr(refused.exception()) == "MemoryError('no room')"


def test_an_exit_without_a_result_is_no_success(monkeypatch):
    monkeypatch.setattr(calls, "RESULT_S", 0)
    with Executor() as pool, pytest.raises(JobFailed, match="left no result"):
        pool.submit(os._exit, 0).result()


def test_a_result_that_shows_late_is_waited_for(monkeypatch):
    from asyncrunner import Workdir

    read, hidden = Workdir.read, [{}, {}]

    async def late(workdir, paths):
        return hidden.pop() if hidden else await read(workdir, paths)

    monkeypatch.setattr(Workdir, "read", late)
    with Executor() as pool:
        assert pool.submit(square, 3).result() == 9
    assert not hidden


class Particular(Exception):
    def __init__(self, sample, lane):
        super().__init__(f"{sample} in {lane}")


def test_what_cannot_be_pickled_says_so():
    with Executor(CONFIG) as pool:
        with pytest.raises(TypeError, match="pickle"):
            pool.submit(square, threading.Lock())
        result = pool.submit(lambda: threading.Lock())
        error = pool.submit(lambda: throw(Particular("s1", 2)))
        unreadable = pool.submit(lambda: Particular("s1", 2))
    assert "cannot pickle" in str(result.exception())
    assert result.record().state == "failed"
    assert type(error.exception()) is JobFailed
    assert "Particular: s1 in 2" in str(error.exception().__cause__)
    assert "could not be unpickled" in unreadable.exception().__notes__[0]


def test_wait_as_completed_and_cancel():
    with Executor(CONFIG) as pool:
        slow, never, quick = pool.submit(until_exists, "go"), pool.submit(time.sleep, 600), pool.submit(square, 2)
        assert wait([slow, never, quick], return_when=FIRST_COMPLETED).done == {quick}
        wait_for(never.running)
        assert never.record().state == "running"
        assert never.cancel()
        assert not quick.cancel()
        write("go", "")
        assert set(as_completed([slow, never], PATIENCE_S)) == {slow, never}
        with pytest.raises(CancelledError):
            never.result()
    assert never.record().state == "cancelled"
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(square, 1)


def test_calls_that_are_cancelled_at_once_do_not_run_on():
    with Executor(CONFIG) as pool:
        futures = [pool.submit(time.sleep, 600) for _ in range(20)]
        assert all(future.cancel() for future in futures)
    for future in futures:
        try:
            assert future.record().state == "cancelled"
        except UnknownJob as error:
            assert "never submitted" in str(error)
    assert not list(Path().glob(".asyncrunner/jobs/calls-*"))


def test_shutdown_can_cancel_those_that_wait():
    pool = Executor(at_once=1)
    first, second = pool.submit(until_exists, "go"), pool.submit(square, 2)
    wait_for(first.running)
    pool.shutdown(wait=False, cancel_futures=True)
    write("go", "")
    pool.shutdown()
    assert (first.result(), second.cancelled()) == ("go", True)


def test_a_map_that_raises_or_times_out_cancels_the_rest():
    with Executor(CONFIG) as pool:
        with pytest.raises(TypeError):
            list(pool.map(time.sleep, ["soon", 600]))
        with pytest.raises(TimeoutError):
            list(pool.map(time.sleep, [600], timeout=0.5))
    assert cli_json("status", status=0)["counts"]["running"] == 0


def test_a_cancellation_by_the_command_is_an_error_that_says_so():
    with Executor() as pool:
        wait_for((future := pool.submit(time.sleep, 600)).running)
        cli("cancel", future.name)
    assert "was cancelled" in str(future.exception())


async def test_an_event_loop_can_use_it():
    with Executor(CONFIG) as pool:
        running = [asyncio.get_running_loop().run_in_executor(pool, square, number) for number in (2, 3)]
        assert await asyncio.gather(*running) == [4, 9]


def test_a_callback_may_submit():
    later = []
    with Executor() as pool:
        pool.submit(square, 2).add_done_callback(lambda done: later.append(pool.submit(square, done.result())))
        wait_for(lambda: later)
    assert later[0].result() == 16


def test_the_function_is_shipped_once_privately_and_pickles_go_once_read():
    with Executor(CONFIG) as pool:
        first = pool.submit(until_exists, "one")
        wait_for(first.running)
        rest = pool.map(until_exists, ["two"] * 3)
        wait_for(lambda: pickles() == ["arguments", "arguments", "function"])
        [folder] = Path().glob(".asyncrunner/jobs/calls-*")
        assert {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())} == {0o700, 0o600}
        write("two", "")
        assert list(rest) == ["two"] * 3
        wait_for(lambda: pickles() == ["arguments", "function"])
        write("one", "")
    assert not folder.exists()


def test_arguments_and_results_are_not_in_the_state():
    secret = "a-secret-" * 3
    with Executor() as pool:
        assert pool.submit(lambda text: text + secret, secret).result() == 2 * secret
    assert not [path for path in Path(".asyncrunner").rglob("*") if path.is_file() and b"a-secret" in path.read_bytes()]


def test_two_executors_and_a_sidecar_do_not_fight():
    with sidecar(), Executor(env={"WHO": "one"}) as one, Executor(CONFIG, env={"WHO": "two"}) as two:
        futures = [pool.submit(lambda: until_exists("go") and os.environ["WHO"]) for pool in (one, two)]
        wait_for(lambda: all(future.running() for future in futures))
        cli("submit", "--", "touch", "go")
        assert [future.result() for future in futures] == ["one", "two"]


async def test_an_idle_executor_lets_go_of_the_state_folder_and_can_be_used_again(monkeypatch):
    monkeypatch.setattr(calls, "IDLE_S", 0.1)
    with Executor() as pool:
        assert (first := pool.submit(square, 2)).result() == 4
        async with StateFolder() as folder:
            while await folder.has_runner():
                await asyncio.sleep(0.05)
        cli("run", "--on", "local", "--", "true")
        assert pool.submit(square, 3).result() == 9
        assert first.record().state == "succeeded"


def test_a_program_waits_for_its_calls_at_its_end():
    result = program("import pathlib, asyncrunner\nasyncrunner.Executor(on='local').submit(pathlib.Path('done').touch)")
    assert (result.stderr, os.path.exists("done"), pickles()) == ("", True, [])


@pytest.mark.parametrize("text", ["with pool: future.result()", "future.result()", "pool.shutdown()"])
def test_ctrl_c_cancels(text):
    start = "import asyncrunner, time\npool = asyncrunner.Executor()\nfuture = pool.submit(time.sleep, 600)\n"
    start += "while not future.running(): time.sleep(0.05)\n"
    # To another thread than the one that waits, as the kernel sometimes does.
    start += "import threading; threading.Timer(0.5, signal.raise_signal, [2]).start()\n"
    program(f"import signal; signal.signal(2, signal.default_int_handler)\n{start}{text}", -signal.SIGINT)
    assert cli_json("status")["counts"]["cancelled"] == 1


def test_another_python_on_the_nodes_gets_a_clear_error():
    write("other/sitecustomize.py", "import sys; sys.version_info = (3, 9, 0)")
    with Executor(python=["env", "PYTHONPATH=other", sys.executable]) as pool:
        assert "is cpython 3.9, and cannot run a function from cpython 3.1" in str(pool.submit(square, 2).exception())
    with Executor(python=[sys.executable, "-S"]) as pool:
        assert "cannot import cloudpickle; give Executor a `python`" in str(pool.submit(square, 2).exception())
    with Executor(python="/no/python") as pool:
        assert "If the node has no '/no/python', give Executor" in str(pool.submit(square, 2).exception())
    assert ast.parse(Path(node.__file__).read_text(), feature_version=(3, 6))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"memroy": "1G"}, "memroy: unknown key; did you mean 'memory'?"),
        ({"memory": "lots"}, "memory: "),
        ({"on": "slrum"}, "did you mean 'slurm'?"),
        ({"on": "kubernetes"}, "share no folder with us"),
        ({"config": 4}, "`at_once`"),
        ({"python": 5}, "python: give the interpreter's path"),
        ({"max_workers": 4}, "at_once"),
        ({"stdout": "out"}, "all the calls would share that file"),
        ({"config": "nowhere.yaml"}, "nowhere.yaml"),
        ({"config": Config(backends={"p": {"type": "htcondor", "shared_filesystem": False}})}, "share no folder"),
    ],
)
def test_bad_settings_are_refused_at_once(given, words):
    with pytest.raises(InputError) as raised:
        Executor(**given)
    assert words in str(raised.value)


def test_a_backend_that_needs_repair_fails_the_futures(monkeypatch):
    config = Config(backends={"hpc": {"type": "slurm", "setup": ["PATH=/nowhere"]}})
    with Executor(config) as pool, pytest.raises(AsyncrunnerError, match="Slurm's commands are not on PATH"):
        pool.submit(partial(square, 2)).result()


def test_a_call_gets_the_environment_of_its_moment(monkeypatch):
    futures = []
    with Executor(CONFIG) as pool:
        for seed in "123":
            monkeypatch.setenv("SEED", seed)
            futures.append(pool.submit(os.getenv, "SEED"))
    assert [future.result() for future in futures] == ["1", "2", "3"]


class NoErrors(Exception):
    def __len__(self):
        return 0


@dataclass(frozen=True)
class Frozen(Exception):
    def __reduce__(self):
        return Frozen, ()


def test_an_odd_exception_or_callback_is_no_success_and_harms_no_other_call():
    with Executor(CONFIG) as pool:
        other = pool.submit(until_exists, "go")
        false, frozen = pool.submit(lambda: throw(NoErrors())), pool.submit(lambda: throw(Frozen()))
        false.add_done_callback(lambda _: sys.exit(1))
        frozen.add_done_callback(lambda _: pool.shutdown())
        wait([false, frozen], PATIENCE_S)
        write("go", "")
    assert (type(false.exception()), type(frozen.exception()), other.result()) == (JobFailed, Frozen, "go")


def test_a_child_that_the_function_forks_gives_no_result():
    def fork():
        if not (child := os.fork()):
            return "child"
        os.waitpid(child, 0)
        return list(Path().glob(".asyncrunner/jobs/calls-*/*result*"))

    with Executor() as pool:
        assert pool.submit(fork).result() == []


def test_where_a_call_could_never_end_it_is_refused():
    result = program("""
import os, threading, asyncrunner

def attempt(make):
    try:
        make().submit(abs, -1)
    except RuntimeError as error:
        print(error, flush=True)

pool = asyncrunner.Executor()
if not os.fork():
    attempt(lambda: pool)
    os._exit(0)
os.wait()
threading.Thread(target=lambda: threading.main_thread().join() or attempt(asyncrunner.Executor)).start()
""")
    assert "from before a fork" in result.stdout and "after shutdown" in result.stdout


def test_a_forked_child_does_not_keep_the_turn():
    (files := StateFiles("state")).make()
    assert files.turn.try_to_take()
    inherited = os.dup(files.turn.fd)
    files.turn.release()
    assert files.turn.holder() is None
    os.close(inherited)
