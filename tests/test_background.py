"""Runners that outlive their command: real processes, on the local backend."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from asyncrunner import InputError, Runner, StateError
from asyncrunner.cli.background_runner import BackgroundRunner
from asyncrunner.handover.background import background_client
from asyncrunner.handover.state_files import StateFiles
from tests.support.helpers import (
    COMMAND,
    PATIENCE_S,
    background,
    background_runner,
    cli,
    cli_json,
    job,
    lines_of,
    sidecar,
    stop,
    until,
    wait_for,
    write,
)

FILES = ".asyncrunner"
NOTIFY = ("--notify", "cat > summary.new; cat summary.new >> told")
ELSEWHERE = "backends: {other: {type: local}}"
CALLER = """
import asyncio
from asyncrunner import Job
from asyncrunner.handover.background import background_client

async def main():
    async with background_client(None, ".asyncrunner") as client:
        name = f"j{sum((await client.counts()).values())}"
        await client.submit(Job(name=name, command="echo $ASYNCRUNNER_JOB >> log"))

asyncio.run(main())
"""


@pytest.fixture(autouse=True)
def no_job_is_left(tmp_path):
    yield
    for name in ("go", "go-too"):
        write(tmp_path / name, "")


def until_file(name):
    return f"echo $ASYNCRUNNER_JOB >> log; until [ -e {name} ]; do sleep 0.05; done"


def chain(second="echo second >> log"):
    """The second job starts only if there is a runner once the file `go` exists."""
    jobs = [{"name": "first", "command": until_file("go")}, {"name": "second", "command": second, "after": ["first"]}]
    return write("chain.jsonl", "\n".join(map(json.dumps, jobs)))


def finish():
    write("go", "")
    wait_for(lambda: not background_runner())


def told():
    wait_for(lambda: lines_of("told"))
    return [line for line in lines_of("told") if "attempt" in line]


def test_a_detached_run_has_nothing_of_the_login_and_ends_with_its_work():
    reader, writer = os.pipe()
    line = [*COMMAND, "run", "--detach", *NOTIFY, chain()]
    assert "Left 2 jobs" in subprocess.check_output(line, pass_fds=[writer], text=True, timeout=PATIENCE_S)
    os.close(writer)
    with open(reader) as pipe:
        assert pipe.read() == ""
    runner = background_runner()
    assert (runner.terminal(), os.getsid(runner.pid) == os.getsid(0)) == (None, False)
    write("postgres.yaml", f"database: postgresql:///none?host={Path.cwd()}")
    assert f"a background runner (process {runner.pid}" in cli("migrate", "--config", "postgres.yaml", status=2).stderr
    finish()
    assert (lines_of("log"), told()) == (["first", "second"], ["2 jobs, 2 attempts: 2 succeeded."])
    assert "the work is over" in Path(FILES, "background.log").read_text()


@pytest.mark.parametrize(
    ("config", "words", "complaint"),
    [
        ("destinations: {d: {memroy: 4G}}", [], "did you mean 'memory'?"),
        ("", ["--memory", "4"], "needs a unit"),
        ("backends: {hpc: {type: slurm, setup: [PATH=/nowhere]}}", [], "Slurm's commands are not on PATH"),
    ],
)
def test_a_mistake_is_reported_by_the_command(config, words, complaint):
    write("asyncrunner.yaml", config)
    patient = "from asyncrunner.cli import main, seeing_through; seeing_through._LOOKS = 10**6; main()"
    result = subprocess.run(
        [sys.executable, "-c", patient, "run", "--detach", *words, "--", "touch", "ran"], capture_output=True, text=True
    )
    assert (result.returncode, complaint in result.stderr) == (2, True), result.stderr
    finish()
    assert not os.path.exists("ran")


def test_resume_from_cron_needs_no_memory_of_the_line(monkeypatch):
    assert "Nothing to resume" in cli("resume").stdout
    assert not os.path.exists(FILES)
    os.chmod(write("bin/tool", '#!/bin/sh\necho "$WORD" >> log'), 0o700)
    monkeypatch.setenv("PATH", f"{os.getcwd()}/bin:{os.environ['PATH']}")
    monkeypatch.setenv("WORD", "remembered")
    monkeypatch.setenv("NOT_UTF_8", "\udcff")
    cli("run", "--detach", "--config", write("site.yaml", ELSEWHERE), *NOTIFY, chain("tool"))

    def from_cron():
        bare = {"PATH": "/nowhere", "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        line = [*COMMAND, "resume", "--state", os.path.abspath(FILES)]
        return subprocess.check_output(line, env=bare, cwd="/", text=True, timeout=PATIENCE_S)

    assert "A runner is alive" in from_cron()
    stop(background_runner())
    write("go", "")
    assert "2 jobs, 2 attempts: 2 succeeded." in from_cron()
    assert "Nothing to resume" in from_cron()
    finish()
    assert (lines_of("log"), len(told())) == (["first", "remembered"], 1)
    assert cli_json("explain", "second")["attempts"][0]["backend"] == "other"


def test_callers_take_turns_and_no_job_is_stranded_by_a_runner_that_ends():
    callers = [subprocess.Popen([sys.executable, "-c", CALLER]) for _ in range(5)]
    assert [caller.wait() for caller in callers] == [0] * 5
    finish()
    assert sorted(lines_of("log")) == [f"j{n}" for n in range(5)]


async def test_a_runner_waits_for_a_caller_and_is_replaced_once_killed():
    async with background_client(None, FILES) as client:
        await client.submit(job("a", command=until_file("go")))
    first = background_runner()
    async with background_client(None, FILES) as client:
        write("go", "")
        await client.wait("a")
        await client.submit(job("b", command=until_file("go-too")))
    assert background_runner() == first
    stop(first)
    async with background_client(None, FILES) as client:
        await client.submit(job("c", command="echo c >> log", after=["b"]))
    write("go-too", "")
    await until(lambda: not background_runner())
    assert lines_of("log") == ["a", "b", "c"]


def test_a_run_takes_over_and_hands_back():
    cli("run", "--detach", *NOTIFY, chain(until_file("go-too")))
    with open("chain.jsonl", "a") as file:
        print("\n" + json.dumps({"name": "third", "command": "echo third >> log", "after": ["second"]}), file=file)
    cli("run", "--detach", "chain.jsonl")
    # It ends only when it has started a job that is not its own.
    cli("run", "--", "touch go; until grep -q second log; do sleep 0.05; done")
    write("go-too", "")
    finish()
    assert (lines_of("log"), told()) == (["first", "second", "third"], ["2 jobs, 2 attempts: 2 succeeded."])


async def test_a_program_and_a_sidecar_take_over_and_hand_back():
    cli("run", "--detach", chain())
    async with Runner(resume=False):
        assert not StateFiles(FILES).is_run_in_background()
    with sidecar() as process:
        assert f"process {process.pid} " in StateFiles(FILES).runner.holder()
    finish()
    assert lines_of("log") == ["first", "second"]


def test_what_is_handed_to_a_foreground_run_goes_on_after_it():
    with background("run", "--name", "own", "--", until_file("go-too")) as process:
        wait_for(lambda: lines_of("log"))
        other = write("site.yaml", ELSEWHERE)
        assert "has no config" in cli("run", "--detach", "--config", other, chain(), status=2).stderr
        cli("run", "--detach", chain())
        write("go-too", "")
        assert process.wait() == 0
    finish()
    assert lines_of("log") == ["own", "first", "second"]


async def test_jobs_keep_their_config_whoever_comes_in_between():
    cli("run", "--detach", "--config", write("site.yaml", ELSEWHERE), chain())
    with pytest.raises(InputError, match=r"have .*site\.yaml, and this line has no config"):
        async with background_client(None, FILES):
            pass
    result = cli("run", "--name", "own", "--", "touch go; false", status=1)
    assert "get no new attempt until this ends" in result.stderr
    finish()
    assert cli_json("explain", "second")["attempts"][0]["backend"] == "other"
    cli("retry", "own")
    finish()
    assert [each["backend"] for each in cli_json("explain", "own")["attempts"]] == ["local", "local"]


def test_a_run_with_another_config_is_given_no_retry():
    cli("run", "--config", write("site.yaml", ELSEWHERE), "--name", "j", "--", "false", status=1)
    cli("run", "--name", "alike", "--", "false", status=1)
    with background("run", "--name", "own", "--", until_file("go")) as process:
        wait_for(lambda: lines_of("log"))
        assert "the runner that is alive has no config" in cli("retry", "j", status=2).stderr
        assert "Retrying 1 job" in cli("retry", "alike").stdout
        write("go", "")
        assert process.wait() == 0
    finish()
    assert [len(cli_json("explain", name)["attempts"]) for name in ("j", "alike")] == [1, 2]


async def test_a_runner_on_another_host_is_asked_through_the_folder(monkeypatch):
    cli("run", "--detach", chain())
    monkeypatch.setattr(socket, "gethostname", lambda: "login2")
    async with background_client(None, FILES) as client:
        assert StateFiles(FILES).runner.holder() == f"process {os.getpid()} on login2"
        await client.submit(job("third", command="echo third >> log", after=["second"]))
    finish()
    assert lines_of("log") == ["first", "second", "third"]
    async with Runner():
        monkeypatch.setattr(socket, "gethostname", lambda: "login3")
        with pytest.raises(StateError, match="on login2; type this there"):
            async with background_client(None, FILES):
                pass


async def test_retry_starts_nothing_under_a_config_that_is_not_remembered():
    cli("run", "--", "true")
    async with Runner(write("site.yaml", ELSEWHERE)) as runner:
        await runner.submit(job(command="test -e mended"))
        await runner.wait("j")
    write("mended", "")
    assert "none was started" in cli("retry", "j").stdout
    assert "--config FILE" in cli("resume", status=2).stderr
    assert not background_runner()
    assert cli_json("resume", "--config", "site.yaml")["counts"]["succeeded"] == 1
    assert [each["backend"] for each in cli_json("explain", "j")["attempts"]] == ["other", "other"]


def test_cancel_and_retry_take_an_array_and_the_retry_happens():
    jobs = [{"name": f"a_{n}", "array": "a", "command": f"test {n} = 0 -o -e mended"} for n in range(3)]
    jobs.append({"name": "other", "command": "false"})
    cli("run", write("jobs.jsonl", "\n".join(map(json.dumps, jobs))), status=1)
    write("mended", "")
    assert cli("retry", "a").stdout.startswith("Retrying 2 jobs.\nStarted a runner")
    finish()
    assert [each["state"] for each in cli_json("status")["jobs"]] == ["succeeded"] * 3 + ["failed"]
    assert cli("retry", "a").stdout == "Retrying 0 jobs.\n"
    assert "Left as they were: 1 failed." in cli("resume").stdout
    jobs = [{"name": name, "array": name[0], "command": until_file("go-too")} for name in ("b_0", "b_1", "c_0")]
    cli("run", "--detach", write("jobs.jsonl", "\n".join(map(json.dumps, jobs))))
    assert [each["name"] for each in cli_json("cancel", "b", "a")["jobs"]] == ["b_0", "b_1"]


def test_an_interrupted_run_notifies_once_when_it_is_repeated():
    line = ["run", *NOTIFY, chain()]
    with background(*line) as process:
        wait_for(lambda: lines_of("log") and list(Path(FILES).glob("notify/*.json")))
        process.send_signal(signal.SIGINT)
        assert "asyncrunner resume" in process.communicate()[0]
    assert not os.path.exists("told")
    write("go", "")
    cli(*line)
    assert told() == ["2 jobs, 2 attempts: 2 succeeded."]
    assert "failed with exit code 3" in cli("run", "--notify", "exit 3", chain()).stderr


@pytest.mark.parametrize("has_finished", [True, False])
def test_a_run_follows_the_dependants_that_it_reruns(has_finished):
    write("go", "")
    if has_finished:
        write("go-too", "")
    with background("run", chain(until_file("go-too"))) as process:
        wait_for(lambda: process.poll() is not None if has_finished else "second" in lines_of("log"))
    first = write("first.jsonl", lines_of("chain.jsonl")[0])
    with background("run", "--again", first) as process:
        wait_for(lambda: lines_of("log").count("second") == 2 or process.poll() is not None)
        write("go-too", "")
        assert "2 jobs, 4 attempts: 2 succeeded." in process.communicate()[0]
    assert lines_of("log") == ["first", "second"] * 2


def test_a_runner_that_gives_up_says_why_to_whoever_waits():
    cli("run", "--detach", "--config", write("site.yaml", ELSEWHERE), *NOTIFY, chain())
    stop(background_runner())
    write("site.yaml", "bakends: {}")
    assert "did you mean 'backends'?" in cli("resume", status=2).stderr
    assert len(told()) == 1
    assert lines_of("told")[0].startswith("error: ")


async def test_a_runner_sits_out_a_full_disk(monkeypatch):
    cli("run", "--detach", chain())
    stop(background_runner())
    troubles, counts = [StateError("the disk is full")], Runner.counts

    async def counts_unless_full(runner):
        if troubles:
            raise troubles.pop()
        write("go", "")
        return await counts(runner)

    monkeypatch.setattr(Runner, "counts", counts_unless_full)
    files = StateFiles(FILES)
    async with files.background.held():
        await BackgroundRunner(files).see_through()
    files.turn.release()
    assert lines_of("log") == ["first", "second"]


def test_postgresql_is_left_to_handlers(monkeypatch):
    monkeypatch.setenv("ASYNCRUNNER_DATABASE", f"postgresql:///none?host={Path.cwd()}")
    assert "start `asyncrunner serve`" in cli("run", "--detach", "--", "true", status=2).stderr
