"""The command, as a process, on the local backend."""

import csv
import json
import os
import signal
import sys
from collections import Counter

import pytest

from tests.support.helpers import background, cli, cli_json, lines_of, on_a_terminal, sidecar, wait_for, write

WAIT_FOR_GO = "echo ran >> log; until [ -e go ]; do sleep 0.05; done"
NEEDS_300M = '[ "$ASYNCRUNNER_MEMORY_MB" -ge 300 ] || { echo MemoryError >&2; exit 1; }; echo fine'
ESCAPES = "[bold]\x1b]0;title\x07\x1b[2J\x9b"


def test_run_then_look():
    output = cli("run", "--name", "s1", "--tool", "bwa", "--memory", "100M", "--", "sh", "-c", NEEDS_300M).stdout
    assert "attempt 1 ran out of memory at 100M; trying again with memory 200M" in output
    assert "1 job, 3 attempts: 1 succeeded." in output

    status = cli_json("status")
    assert status["counts"]["succeeded"] == sum(status["counts"].values()) == 1
    assert status["jobs"][0].items() >= {"name": "s1", "tool": "bwa", "state": "succeeded"}.items()
    assert cli("status").stdout.splitlines()[1].split()[:4] == ["s1", "bwa", "succeeded", "3"]

    first, _, last = cli_json("explain", "s1")["attempts"]
    expected = {
        "number": 1,
        "destination": "local",
        "backend": "local",
        "cores": None,
        "memory_mb": 100,
        "walltime_s": None,
        "exit_code": 1,
        "cause": "memory",
        "certainty": "certain",
        "evidence": [{"source": "stderr", "text": "MemoryError"}],
        "decision": {
            "action": "retry",
            "rule": "memory_limit_reached and failures <= 3",
            "changes": {"memory_mb": {"from": 100, "to": 200}},
            "notes": [],
        },
    }
    assert {key: first[key] for key in expected} == expected
    assert (last["cause"], last["decision"], last["peak_memory_mb"] > 0) == (None, None, True)
    story = cli("explain", "s1").stdout
    for part in ("succeeded after 3 attempts", "stderr: MemoryError", "failures <= 3", "memory 200M -> 400M", "peak"):
        assert part in story

    assert cli("logs", "s1").stdout == "fine\n"
    assert cli("logs", "s1", "--attempt", "1", "--stderr").stdout == "MemoryError\n"
    assert "has no attempt 9" in cli("logs", "s1", "--attempt", "9", status=2).stderr
    assert "no job named 'nobody'" in cli("explain", "nobody", status=2).stderr


def test_the_same_line_skips_what_has_finished_and_again_reruns_it():
    write("jobs.txt", "echo a >> log\necho b >> log; exit 3\n")
    assert "exit code 3" in cli("run", "jobs.txt", status=1).stdout
    assert (
        "Skipped 1 job that had succeeded.\nSkipped 1 job that had failed." in cli("run", "jobs.txt", status=1).stdout
    )
    assert sorted(lines_of("log")) == ["a", "b"]
    assert cli_json("run", "jobs.txt", "--again", status=1)["counts"]["failed"] == 1
    assert sorted(lines_of("log")) == ["a", "a", "b", "b"]
    cli("run", "--", "true")  # the other jobs' failure is not this run's


def test_a_bad_jobs_file_leaves_no_state_folder():
    assert "cannot read it" in cli("run", "missing.txt", status=2).stderr
    assert "jobs.txt:2: " in cli("run", write("jobs.txt", "true\necho \\\n"), status=2).stderr
    assert not os.path.exists(".asyncrunner")


def test_jobs_from_a_pipe_are_read_once():
    os.mkfifo("jobs")
    with background("run", "jobs") as process:
        with open("jobs", "w") as pipe:
            pipe.write("echo ran > log\n")
        assert process.wait(30) == 0
    assert lines_of("log") == ["ran"]


def test_one_argument_of_shell_runs_through_the_shell_and_options_after_the_dashes_are_the_command_s():
    cli("run", "--name", "a", "--env", "X=1=2", "--", "echo $X | cat")
    cli("run", "--name", "b", "--", "echo", "$X", "--json", "--")
    assert [cli("logs", name).stdout for name in "ab"] == ["1=2\n", "$X --json --\n"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_jobs_running_and_says_how_to_go_on(number):
    line = ["run", "--state", "my state", "--", WAIT_FOR_GO]
    with background(*line) as process:
        wait_for(lambda: lines_of("log"))
        assert "another runner" in cli(*line, status=2).stderr
        process.send_signal(number)
        output, _ = process.communicate()
    assert process.returncode == 130
    assert "same line" in output
    assert "asyncrunner cancel --state 'my state' --all" in output
    assert "No runner is watching" in cli("status", "--state", "my state").stdout
    write("go", "")
    cli(*line)
    assert lines_of("log") == ["ran"]


def test_kill_9_then_the_same_line_finishes_every_job_and_runs_no_attempt_twice():
    command = 'echo "$ASYNCRUNNER_JOB $ASYNCRUNNER_ATTEMPT" >> log; ' + NEEDS_300M
    write("jobs.jsonl", "".join(json.dumps({"name": f"j{n}", "command": command}) + "\n" for n in range(30)))
    line = ["run", "jobs.jsonl", "--memory", "200M"]
    for progress in (1, 8, 15, 26, 37):
        with background(*line):
            wait_for(lambda: len(lines_of("log")) >= progress)  # noqa: B023
    cli(*line)
    assert Counter(lines_of("log")) == {f"j{n} {attempt}": 1 for n in range(30) for attempt in (1, 2)}


@pytest.mark.parametrize("has_runner", [True, False])
def test_cancel(has_runner):
    write("other.yaml", "backends: {here: {type: local, max_active: 1}}")
    write("jobs.txt", f"{WAIT_FOR_GO}\n{WAIT_FOR_GO}\n")
    with background("run", "jobs.txt", "--config", "other.yaml") as process:
        wait_for(lambda: lines_of("log"))
        if not has_runner:
            process.kill()
            process.wait()
        assert cli("cancel", "--all").stdout == "Cancelled 2 jobs.\n"
        assert process.wait() == (1 if has_runner else -9)
    assert (cli_json("status")["counts"]["cancelled"], lines_of("log")) == (2, ["ran"])


def test_pause_and_retry():
    write("asyncrunner.yaml", "destinations:\n  d:\n    resubmit: [{action: pause}]")
    line = ["run", "--name", "p", "--", "test", "-e", "mended"]
    assert "asyncrunner retry p" in cli(*line, status=1).stdout
    write("mended", "")
    assert "Retrying 1 job" in cli("retry", "p").stdout
    cli(*line)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (
            ["jobs.yaml", "--config", "bad.yaml"],
            "bad.yaml:3: destinations.d.memroy: unknown key; did you mean 'memory'?",
        ),
        (["bad.jsonl"], "bad.jsonl:2: memory: the size '4' needs a unit, as in 4M or 4G"),
        (["missing.txt"], "missing.txt: cannot read it"),
        (["jobs.yaml", "--config", "missing.yaml"], "missing.yaml: cannot read it"),
        (["jobs.yaml", "--walltime", "2:00"], "walltime: the time '2:00' is ambiguous"),
        (["--memory", "4", "--", "touch", "ran"], "memory: the size '4' needs a unit"),
        (["touch", "ran"], "a command after `--`"),
        (["jobs.yaml", "--state", "jobs.yaml"], "give another `--state`"),
    ],
)
def test_bad_input_exits_2_and_runs_nothing(words, complaint):
    write("jobs.yaml", "- command: touch ran")
    write("bad.yaml", "destinations:\n  d:\n    memroy: 4G")
    write("bad.jsonl", '{"command": "touch ran"}\n{"command": "true", "memory": 4}')
    assert complaint in cli("run", *words, status=2).stderr
    assert not os.path.exists("ran")


def test_a_backend_that_cannot_work_stops_the_run_and_keeps_the_jobs():
    write("asyncrunner.yaml", "backends: {hpc: {type: slurm, setup: [PATH=/nowhere]}}")
    assert "Slurm's commands are not on PATH" in cli("run", "--", "true", status=2).stderr
    os.remove("asyncrunner.yaml")
    assert cli_json("run", "--", "true")["jobs"][0]["attempt"] == 1


def test_waiting_for_a_misspelt_tool_is_no_success():
    cli("run", "--tool", "align", "--", "false", status=1)
    cli("wait", "--tool", "align", status=1)
    assert "no job has the tool 'algin'" in cli("wait", "--tool", "algin", status=2).stderr


def test_scan():
    write("bad.log", "x\nMemoryError\n")
    write("good.log", "fine\n")
    assert list(map(json.loads, cli("scan", "--json", "bad.log", "good.log").stdout.splitlines())) == [
        {"path": "bad.log", "cause": "memory", "certainty": "certain", "line": "MemoryError"},
        {"path": "good.log", "cause": None, "certainty": None, "line": None},
    ]
    result = cli("scan", "missing.log", "bad.log", status=2)
    assert ("missing.log" in result.stderr, result.stdout) == (True, "bad.log: memory (certain): MemoryError\n")


def test_a_terminal_gets_live_progress_and_users_text_as_text():
    program = f"import sys, time; print({ESCAPES!r}, file=sys.stderr); time.sleep(1); sys.exit(1)"
    outputs = [on_a_terminal("run", "--name", ESCAPES, "--", sys.executable, "-c", program)]
    assert "[------------------------]" in outputs[0].replace("\x1b[2m", "").replace("\x1b[0m", "")
    outputs += [on_a_terminal("status"), on_a_terminal("explain", ESCAPES), on_a_terminal("logs", ESCAPES)]
    for output in outputs:
        assert r"[bold]\x1b]0;title\x07\x1b[2J\x9b" in output
        assert not {"\x07", "\x9b"} & set(output)
    assert cli("logs", ESCAPES).stdout == ESCAPES + "\n"


def test_retry_by_cause_or_exit_code_with_other_resources_and_the_report():
    tool = '=cmd|"x"\x1b'
    commands = {"full": "echo Disk quota exceeded >&2; exit 1", "seven": '[ "$ASYNCRUNNER_MEMORY_MB" = 300 ] || exit 7'}
    write("j.jsonl", "".join(json.dumps({"name": n, "command": c, "tool": tool}) + "\n" for n, c in commands.items()))
    cli("run", "j.jsonl", "--memory", "100M", status=1)
    assert cli_json("retry", "--cause", "disk", "--exit-code", "7")["jobs"] == []
    assert [each["name"] for each in cli_json("retry", "--exit-code", "7", "--memory", "300M")["jobs"]] == ["seven"]
    assert cli_json("run", "j.jsonl", "--memory", "100M", status=1)["counts"]["succeeded"] == 1
    assert "given to `retry`" in cli("explain", "seven").stdout
    [report] = cli_json("report")["tools"]
    assert (report["tool"], report["jobs"], report["failures"]) == (tool, 2, {"disk": 1, "error": 1})
    [row] = csv.DictReader(cli("report", "--csv").stdout.splitlines())
    assert (row["tool"], row["failures_disk"]) == ('\'=cmd|"x"\\x1b', "1")
    assert "1 disk, 1 error" in cli("report").stdout


def test_a_scheduler_that_does_not_answer_is_no_failed_job():
    os.chmod(write("bin/squeue", "#!/bin/sh\necho 'Unable to contact slurm controller' >&2; exit 1\n"), 0o700)
    for name in ("sacct", "scontrol"):
        os.symlink("squeue", f"bin/{name}")
    write("asyncrunner.yaml", f"backends: {{hpc: {{type: slurm, setup: 'PATH={os.getcwd()}/bin:$PATH'}}}}")
    assert "Unable to contact" in cli("diagnose", "hpc", "1", status=2).stderr


def test_verbose_shows_the_debug_log_on_stderr_and_as_text():
    write("route.py", "import logging\nlogging.getLogger('asyncrunner').debug('sent \\x1b[2J')\nroute = lambda: 'd'")
    write("asyncrunner.yaml", "{destinations: {r: {resolver: 'route.py:route'}, d: {}}, default: r}")
    assert "sent" not in cli("check").stderr
    result = cli("run", "-v", "--json", "--", "true")
    assert "asyncrunner: sent \\x1b[2J\n" in result.stderr
    assert json.loads(result.stdout)["counts"]["succeeded"] == 1
    with sidecar("--verbose"):
        assert any(line.endswith(" debug sent \\x1b[2J") for line in lines_of("serve.log"))


def test_a_run_stops_for_a_broken_backend_only_once_its_other_jobs_have_ended():
    write("asyncrunner.yaml", "backends: {here: {type: local}, hpc: {type: slurm, setup: PATH=/nowhere}}")
    jobs = [{"command": "true", "destination": "hpc"}, {"command": "sleep 2", "destination": "here"}]
    result = cli("run", "--json", write("jobs.json", json.dumps(jobs)), status=2)
    assert "backend hpc: Slurm's commands are not on PATH" in result.stderr
    assert [job["state"] for job in json.loads(result.stdout)["jobs"]] == ["waiting", "succeeded"]
