"""Commands as people type them, on the local backend."""

import json
import os
import sys
from contextlib import nullcontext

import pytest

from asyncrunner import Config, InputError, Runner
from asyncrunner.backends.base import Misconfigured
from asyncrunner.backends.shell import transport
from asyncrunner.model.clock import Clock
from tests.support.helpers import cli, column, evidence, job, lines_of, read_log, run_all, run_one, write

OUT_OF_HEAP = "(echo 'java.lang.OutOfMemoryError: Java heap space' >&2; exit 1)"
NO_RULES = Config(destinations={"d": {"resubmit": []}})
STRICT = Config(destinations={"d": {"resubmit": [], "pipefail": True}})

HIDES_A_FAILURE = {
    "false | true": True,
    "true | false | true": True,
    "false |& true": True,
    "cd . && false | true > out": True,
    "{ false | true; } 2> log": True,
    "false | true; exit": True,
    "false | true && true | true && echo done": True,
    "trap 'rm -f scratch' EXIT; false | true": True,
    "set -eux; false | true": True,
    "# it's a comment\nfalse | true\n": True,
    "false | true &&\n echo done": True,
    "false \\\n | true \\\n && echo done": True,
    "false | true && echo done || exit 1": True,
    "false | true && for n in 1; do echo; done": True,
    "false | true && (cd . && echo done)": True,
    "set -e; false | true; echo done": True,
    "source ./traps.sh; false | true": True,
    "source ./functions.sh && helper && true | true && echo done": False,
    "false | true || exit 1; echo done": True,
    "false | true || { echo bad; exit 1; }\necho done": True,
    'false | true\nstatus="$?"\nexit $status': True,
    "echo a > list; while read -r line; do false | true; done < list": True,
    "grep x /dev/null | wc -l || true; false | true": True,
    "set -e; grep x /dev/null | wc -l || true; echo done": False,
    "false | true; echo goes on": False,
    "set -u; false | true; echo goes on": False,
    "yes | head -n 1": False,
    "yes | head -n 1 && echo done": False,
    "{ false || true; } | true": False,
    "true | false || true": False,
    "echo 'false | true'": False,
}


async def test_which_pipelines_count():
    write("traps.sh", "trap 'rm -f scratch' EXIT")
    write("functions.sh", "false | true; helper() { false | true; true; }")
    records = await run_all(STRICT, [job(command, command=command) for command in HIDES_A_FAILURE])
    assert {record.name: record.state == "failed" for record in records} == HIDES_A_FAILURE


async def test_watching_pipelines_changes_nothing_that_a_command_sees():
    command = 'true | true && mkdir new && cd $_ && echo "$# $LINENO ${PWD##*/}" && ! env | grep _ar_ && nosuch'
    async with Runner(NO_RULES) as runner:
        await runner.submit(job(command=command))
        assert column(await runner.wait("j"), "exit_code") == [127]
        assert await read_log(runner, "j", stream="stdout") == "0 1 new\n"
        assert (await read_log(runner, "j")).endswith("line 1: nosuch: command not found\n")


@pytest.mark.parametrize("command", ["true | true &&", "true |"])
async def test_an_unfinished_pipeline_is_an_error(command):
    assert column(await run_one(NO_RULES, command=command), "exit_code") == [2]


async def test_a_pipeline_that_ran_out_of_memory_is_retried_with_more():
    command = f'{{ [ "$ASYNCRUNNER_MEMORY_MB" = 200 ] || {OUT_OF_HEAP}; }} | gzip > out'
    record = await run_one(None, command=command, memory="100M")
    assert (record.state, record.reason, column(record, "cause")) == ("succeeded", None, ["memory", None])
    assert "pipeline: its members exited with 1 | 0" in evidence(record.attempts[0])


async def test_a_command_that_crashes_or_is_killed_fails_its_pipeline():
    jobs = [job(name, command=f"sh -c 'kill -{name} $$' | false | cat") for name in ("SEGV", "KILL", "PIPE")]
    assert [record.state for record in await run_all(NO_RULES, jobs)] == ["failed", "failed", "succeeded"]


async def test_a_job_s_pipefail_comes_before_its_destination_s():
    assert (await run_one(STRICT, command="false | true", pipefail=False)).state == "succeeded"


async def test_tolerating_an_oom_does_not_excuse_a_broken_pipeline():
    config = Config(destinations={"d": {"resubmit": [], "tolerate_oom": True}})
    assert column(await run_one(config, command=f"{OUT_OF_HEAP} | cat"), "cause") == ["memory"]


def test_the_warning_is_shown_among_many_jobs_and_the_flag_makes_it_a_failure():
    write("jobs.txt", "".join(f"echo {n}\n" for n in range(11)) + "false | true\n")
    summary = cli("run", "jobs.txt").stdout.partition("NAME")[2]
    assert "warning: a command in a pipeline failed (exit codes 1 | 0)" in summary
    assert "12 succeeded. There is 1 warning." in summary
    cli("run", "--pipefail", "--", "false | cat", status=1)


async def test_a_command_ignores_no_signal():
    program = "import signal; assert signal.getsignal(signal.SIGQUIT) is signal.SIG_DFL"
    assert (await run_one(NO_RULES, command=[sys.executable, "-c", program])).state == "succeeded"


async def test_an_outer_array_s_task_is_not_seen(monkeypatch):
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "3")
    await run_one(None, command='echo "${SLURM_ARRAY_TASK_ID:-7}" > seen')
    assert lines_of("seen") == ["7"]


@pytest.mark.parametrize("where", ["setup", "command"])
async def test_module_is_taken_from_the_login_profile(where):
    write(
        "home/.bash_profile",
        "echo Welcome; read -r answer; export KEPT=no PATH=/profile:$PATH; shopt -s extglob\n"
        'is_number() { case $1 in +([0-9])) ;; esac; }; module() { export LOADED="$2"; }',
    )
    show = 'echo "$LOADED $KEPT ${PATH%%:*}"'
    env = {"KEPT": "yes", "PATH": "/mine:/usr/bin:/bin"}
    config = Config(destinations={"d": {"setup": ["module load bwa"] * (where == "setup")}})
    async with Runner(config) as runner:
        await runner.submit(job(command=show if where == "setup" else f"module load bwa; {show}", env=env))
        await runner.wait("j")
        assert await read_log(runner, "j", stream="stdout") == "bwa yes /mine\n"


@pytest.mark.parametrize(
    "habit",
    [
        "set -o noclobber",
        "set -eu",
        "exec sh",
        'shell=/bin/sh; exec 3>&1; (exec true); [ -x $shell ] && exec "$shell" -l',
        'if read -rp "Update? [Y/n] " answer; then SITE=answered; fi; exec sh',
    ],
)
async def test_a_habit_at_the_end_of_a_profile_loses_none_of_it(habit):
    write("home/.bash_profile", f"export SITE=here; module() {{ echo $SITE $(env | grep -c ^_ar_) >seen; }}\n{habit}\n")
    await run_one(None, command="module load bwa")
    assert lines_of("seen") == ["here 0"]


async def test_module_as_an_argument_reads_no_profile():
    write("home/.bash_profile", "touch ~/read")
    await run_one(None, command="echo the module is loaded")
    assert not os.path.exists("home/read")


@pytest.mark.parametrize(
    ("setup", "complaint"),
    [
        (["echo Loading >&2", "test -e nothing"], None),
        (["case x in", "*) export A=1;;", "esac"], None),
        (["set -x", "[ -f /nope ] && . /nope"], None),
        (["set -u", "if true; then", "export A=1", "fi"], None),
        (
            ["echo Loading >&2", "cd /nowhere && export A=1", "true"],
            "`cd /nowhere && export A=1` failed .*No such file",
        ),
    ],
)
async def test_a_backend_s_setup_fails_only_with_words_of_its_own(setup, complaint):
    with pytest.raises(Misconfigured, match=complaint) if complaint else nullcontext():
        assert (await transport.connect(None, setup, 60, Clock()).run("echo ran$UNSET")).text == "ran\n"


async def test_a_strict_setup_does_not_upset_our_own_commands():
    link = transport.connect(None, ["set -Cefuo pipefail", "IFS=:"], 60, Clock())
    result = await link.run("yes | head -n1 >file && : >file && words='f* b' && printf '<%s>' $words")
    assert (result.status, result.text) == (0, "<file><b>")


async def test_a_profile_that_ends_its_shell_is_no_success():
    write("home/.bash_profile", "exec true")
    record = await run_one(Config(destinations={"d": {"setup": ["module load bwa"]}}))
    assert (record.state, column(record, "exit_code")) == ("failed", [127])


async def test_the_largest_command_that_loads_also_starts():
    words = ["true", *["abc"] * 172_000]
    assert (await run_one(NO_RULES, command=words)).state == "succeeded"


async def test_arguments_and_variables_that_are_too_large_only_together():
    config = Config(destinations={"d": {"env": {f"V{n}": "v" * 100_000 for n in range(12)}}})
    with pytest.raises(InputError, match="arguments and variables take"):
        await run_one(config, command=["true", *["a" * 100_000] * 12])


@pytest.mark.parametrize("fate", ["waits", "is deleted after its run"])
async def test_the_same_line_in_another_folder_is_not_taken_for_done(fate, tmp_path):
    config = write("asyncrunner.yaml", json.dumps({"backends": {"here": {"type": "local", "max_active": 1}}}))
    first, second = tmp_path / "A", tmp_path / "B"
    first.mkdir()
    second.mkdir()
    async with Runner(config, second / "state") as runner:
        if fate == "waits":
            await runner.submit(job("blocker", command="until [ -e go ]; do sleep 0.05; done"))
        [record] = await runner.submit_many([{"command": "pwd"}], origin=str(first))
        if fate != "waits":
            await runner.wait(record.name)
            os.rmdir(first)
        with pytest.raises(InputError, match=f"was submitted from {first}, and runs there"):
            await runner.submit_many([{"command": "pwd"}], origin=str(second))
        write("go", "")
        await runner.wait(record.name)
        assert await read_log(runner, record.name, stream="stdout") == f"{first}\n"


@pytest.mark.parametrize(("state", "has_locations"), [("st", True), ("A/st", True), ("A/st", False)])
async def test_a_renamed_folder_is_told_from_its_sibling(state, has_locations, tmp_path):
    for name in "AB":
        os.makedirs(f"old/{name}")
    async with Runner(state=f"old/{state}") as runner:
        await runner.submit_many([job()], origin=f"{tmp_path}/old/A")
        await runner.wait("j")
    os.rename("old", "new")
    if not has_locations:
        os.remove(f"new/{state}/locations")
    async with Runner(state=f"new/{state}") as runner:
        with pytest.raises(InputError, match="was submitted from"):
            await runner.submit_many([job()], origin=f"{tmp_path}/new/B")
        assert (await runner.submit_many([job()], origin=f"{tmp_path}/new/A"))[0].state == "succeeded"
