import asyncio
import json
import os
import pty
import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from asyncrunner import Job, Runner
from asyncrunner.handover.state_files import UNSIGNED, StateFiles
from tests.support import warm_start

COMMAND = [sys.executable, "-m", "asyncrunner"]
PATIENCE_S = 120  # only for turning a hang into a failure
AWKWARD_TEXT = "it's \"q\" $(touch pwned) `id` $$ ${HOME} \\n \\\\ %j *\nline two\r\n\t; café 日本 \x1b[31m\x01\x7f ' "
FIRST_ATTEMPT_SLEEPS = '[ "$ASYNCRUNNER_ATTEMPT" -gt 1 ] || sleep 600'


def job(name="j", **fields):
    return Job(**{"command": "true", "name": name, **fields})


async def run_one(config, **fields):
    async with Runner(config) as runner:
        return await runner.wait((await runner.submit(job(**fields))).name)


async def run_all(config, jobs):
    async with Runner(config) as runner:
        return [await runner.wait(record.name) for record in await runner.submit_many(jobs)]


def column(record, field):
    return [getattr(attempt, field) for attempt in record.attempts]


def evidence(attempt):
    return "\n".join(f"{each.source}: {each.text}" for each in attempt.evidence)


async def until(condition, patience=PATIENCE_S):
    async with asyncio.timeout(patience):
        while not (await result if asyncio.iscoroutine(result := condition()) else result):
            await asyncio.sleep(0.02)


async def until_state(runner, name, state):
    async def is_there():
        return (await runner.get(name)).state == state

    await until(is_there)


async def until_problem(runner, words=""):
    async def is_shown():
        return any(health.problem and words in health.problem for health in await runner.backends())

    await until(is_shown)


async def until_reason(runner, name, words):
    async def is_shown():
        return words in ((await runner.get(name)).reason or "")

    await until(is_shown)


async def running_id(runner, name="j"):
    await until_state(runner, name, "running")
    return (await runner.get(name)).attempts[-1].external_id


async def read_log(runner, name, **which):
    return b"".join([chunk async for chunk in runner.logs(name, **which)]).decode()


def wait_for(condition, pause=0.02, patience=PATIENCE_S):
    deadline = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)


def cli(*words, status=0):
    result = warm_start.run(list(map(str, words)))
    assert "Traceback" not in result.stderr, result.stderr
    assert status in (None, result.returncode), result.stdout + result.stderr
    return result


def cli_json(subcommand, *words, status=0):
    return json.loads(cli(subcommand, "--json", *words, status=status).stdout)


def on_a_terminal(*words):
    ours, theirs = pty.openpty()
    output = b""
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen([*COMMAND, *words], stdout=theirs, stderr=theirs, env=environment), suppress(OSError):
        os.close(theirs)
        while chunk := os.read(ours, 4096):
            output += chunk
    os.close(ours)
    return output.decode()


@contextmanager
def background(*words):
    # A suite started with & has SIGINT ignored, which its children would inherit.
    line = ["env", "--default-signal=INT", *COMMAND, *words]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def sidecar(*words, state=".asyncrunner", log="serve.log"):
    """The real process, once it listens. `url` is that of `--listen 127.0.0.1:0`."""
    with open(log, "a") as file:
        before = file.tell()
        line = ["env", "--default-signal=INT", *COMMAND, "serve", "--state", state, *map(str, words)]
        with subprocess.Popen(line, stdout=file, stderr=subprocess.STDOUT) as process:
            try:
                wait_for(lambda: b"listening on" in Path(log).read_bytes()[before:] or process.poll() is not None)
                assert process.poll() is None, Path(log).read_text()
                process.url = next(iter(re.findall(r"https?://[\w.:]+", Path(log).read_text()[before:])), None)
                yield process
            finally:
                process.kill()
    assert "Traceback" not in Path(log).read_text(), Path(log).read_text()


def background_runner(state=".asyncrunner"):
    """Its process, if there is one."""
    lock = StateFiles(str(state)).background
    while (holder := lock.holder()) == UNSIGNED:
        time.sleep(0.02)
    with suppress(psutil.NoSuchProcess):
        return holder and psutil.Process(int(holder.split()[1]))


def stop(process):
    """As by kill -9. Where nothing reaps orphans, it stays as a zombie."""
    with suppress(psutil.NoSuchProcess):
        if process:
            process.kill()
            wait_for(lambda: process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1)


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return os.path.abspath(name)


def lines_of(path):
    return Path(path).read_text().splitlines() if os.path.exists(path) else []


def hold_memory(mib, seconds=2):
    """A line of shell. Perl, because the cluster's user cannot reach the tests' Python."""
    return f"perl -e '$n = {mib} * 2**20; $x = q(a); $x x= $n; sleep {seconds}'"
