"""The commands for a run in which some jobs have failed, as processes, on the local backend."""

import csv
import io
import os
import pty
import subprocess

import pytest

from tests.support.helpers import COMMAND, background, cli, cli_json, lines_of, on_a_terminal, wait_for, write

QC = """[ -e "$1" ] || { echo "qc: cannot open $1: No such file" >&2; echo Done >&2; exit 1; }
[ "$ASYNCRUNNER_MEMORY_MB" -ge "$(cat "$1")" ] || { echo MemoryError >&2; exit 1; }"""


def answering(answer, *words):
    ours, theirs = pty.openpty()
    os.write(ours, answer.encode())
    try:
        return subprocess.run([*COMMAND, *words], stdin=theirs, stdout=theirs, stderr=theirs, timeout=280).returncode
    finally:
        os.close(ours)
        os.close(theirs)


def test_from_the_groups_to_a_run_that_is_mended():
    write("qc", QC)
    write("asyncrunner.yaml", "destinations: {d: {memory: 80M, limits: {memory: 80M}}}")
    write("jobs.txt", "".join(f"sh qc in/S0{n}.fq\n" for n in range(1, 7)))
    write("in/S01.fq", "1")
    write("in/S02.fq", "100")
    groups = [
        "4  qc: cannot open in/*.fq: No such file   S03 S04 S05 ...",
        "1  out of memory at 80M (your limit)       S02",
    ]
    for output in (cli("run", "jobs.txt", status=1).stdout, cli("status", "--failed").stdout, cli("status").stdout):
        assert "\n".join(groups) in output
        assert "asyncrunner retry --like S03\n" in output and "asyncrunner retry --like S02 --memory 160M" in output
    first, _ = cli_json("status", "--failed")["groups"]
    assert (list(first), first["cause"], len(first["jobs"])) == (["count", "cause", "message", "jobs"], "error", 4)
    assert [line[:3] for line in cli("status", "--like", "S04").stdout.splitlines()[1:]] == ["S03", "S04", "S05", "S06"]
    assert "has not failed" in cli("retry", "--like", "S01", status=2).stderr

    assert "over the limit of 80M" in cli("retry", "--like", "S02", "--memory", "160M", status=2).stderr
    write("asyncrunner.yaml", "destinations: {d: {memory: 80M, limits: {memory: 160M}}}")
    assert "Retrying 1 job." in cli("retry", "--like", "S02", "--memory", "160M").stdout
    cli("wait", "S02")
    skipped = cli("run", "jobs.txt", status=1).stdout
    assert "Skipped 2 jobs that had succeeded.\nSkipped 4 jobs that had failed. To retry: asyncrunner retry" in skipped
    assert cli("forget", "--like", "S03").stdout == "Forgot 4 jobs.\n"
    assert cli("status", "--failed").stdout == "No job has failed.\n"
    assert len(cli_json("forget", "--all")["names"]) == 2


def test_the_line_that_retries_a_group_takes_no_more_than_was_shown_or_says_so():
    for tool in ("old", "qc"):
        write(f"{tool}.txt", f"exit 1 # {tool}1\nexit 1 # {tool}2\n")
        shown = cli("run", f"{tool}.txt", "--tool", tool, status=1).stdout
    assert shown.endswith("asyncrunner retry --like qc1  # it also takes 2 jobs of other runs\n")
    for words in ((), ("--failed",)):
        assert cli("status", "--tool", "qc", *words).stdout.endswith("asyncrunner retry --like qc1 --tool qc\n")
    assert cli("forget", "--like", "qc1", "--tool", "qc").stdout == "Forgot 2 jobs.\n"


def test_a_part_of_a_name_is_enough_to_look_and_not_to_act():
    write("jobs.yaml", "".join(f"- {{name: {name}, command: exit 1}}\n" for name in ("step10", "align_a", "align_b")))
    cli("run", "jobs.yaml", status=1)
    assert cli_json("explain", "STEP")["name"] == "step10"
    assert "'align' fits 2 jobs (align_a, align_b)" in cli("logs", "align", status=2).stderr
    for verb in ("cancel", "retry", "forget", "wait"):
        assert "give its name or add --yes" in cli(verb, "step1", status=2).stderr
    assert (answering("n\n", "forget", "step1"), answering("y\n", "forget", "step1")) == (2, 0)
    cli("forget", "n_b", "--yes")
    assert [job["name"] for job in cli_json("status")["jobs"]] == ["align_a"]
    for text in ("", " ", "...", "\udcff"):
        assert "there is no job named" in cli("forget", "--yes", text, status=2).stderr


def test_wait_takes_no_other_job_s_success_for_one_that_was_never_submitted():
    write("jobs.yaml", "- {name: premerge, command: true step1.out}\n- {command: true S200}\n- {command: true S300}")
    cli("run", "jobs.yaml")
    for text in ("merge", "step1", "S20"):
        assert f"there is no job named {text!r}" in cli("wait", text, status=2).stderr
    assert cli_json("wait", "merge", "--yes")["jobs"][0]["name"] == "premerge"
    cli("wait", "S200")


def test_a_hash_or_a_shorter_display_name_does_not_win_over_the_job_that_is_meant():
    write("a.txt", "true A1 --control A10\ntrue B1 --control A10\n")
    first, *_ = (job["name"] for job in cli_json("run", "a.txt")["jobs"])
    assert "'A10' fits 2 jobs" in cli("forget", "A10", status=2).stderr
    assert "give its name or add --yes" in cli("forget", first[:4], status=2).stderr
    cli("run", "--name", "seeded", "--", f"true --seed {first[:4]}")
    assert cli_json("forget", first[:4], "--yes")["names"] == ["seeded"]
    assert cli_json("forget", first[:8])["names"] == [first]


def test_the_csv_keeps_text_as_text():
    cli("run", "--name", "@a", "--memory", "100M", "--", "printf '=1+1, \"x\"' >&2\nexit 3", status=1)
    [row] = csv.DictReader(io.StringIO(cli("status", "--csv").stdout))
    assert lines_of(row.pop("stderr")) == ['=1+1, "x"']
    assert float(row.pop("elapsed_s")) >= 0 and int(row.pop("peak_memory_mb") or 1) and row.pop("external_id")
    assert row == {
        "name": "'@a",
        "command": "printf '=1+1, \"x\"' >&2\\nexit 3",
        "tool": "",
        "state": "failed",
        "cause": "error",
        "error_line": '\'=1+1, "x"',
        "attempts": "1",
        "memory_mb": "100",
    }


def test_an_edited_job_runs_again_and_keeps_its_history():
    write("jobs.yaml", "- {name: S04, command: echo 4 >> log}\n- {name: S05, command: ech 5 >> log}")
    cli("run", "jobs.yaml", status=1)
    write("jobs.yaml", "- {name: S04, command: echo 4 >> log}\n- {name: S05, command: echo 5 >> log}")
    assert "S05 has changed and had failed: running it again\n" in cli("run", "jobs.yaml").stdout
    assert lines_of("log") == ["4", "5"]
    assert "ech 5 >> log" in cli("explain", "S05").stdout
    write("jobs.yaml", "- {name: S04, command: echo four >> log}")
    assert "the job 'S04' had succeeded" in cli("run", "jobs.yaml", status=2).stderr


def test_an_edited_script_reruns_its_failed_tasks_and_never_passes_for_a_success():
    header, line = "#!/bin/sh\n#SBATCH --array=1-2\n", ("run", "a.sh", "--on", "local")
    write("a.sh", f"{header}[ $SLURM_ARRAY_TASK_ID = 1 ]")
    cli(*line, status=1)
    write("a.sh", f"{header}echo $SLURM_ARRAY_TASK_ID >> log")
    assert "has changed since 1 task started or succeeded" in cli(*line).stderr
    assert lines_of("log") == ["2"]
    write("a.sh", f"{header}exit 1")
    assert "it has changed since it succeeded; add --again" in cli(*line, status=2).stderr
    assert cli_json(*line, "--again", status=1)["counts"]["failed"] == 2


@pytest.mark.parametrize("option", [("--cwd", "sub"), ("--env", "A=1")])
def test_a_file_that_is_run_without_its_earlier_options_asks_first(option):
    write("sub/jobs.txt", "true a\ntrue b\n")
    cli("run", "sub/jobs.txt", *option)
    assert f"was run before with {option[0]} " in cli("run", "sub/jobs.txt", status=2).stderr
    assert "Skipped 2" in cli("run", "sub/jobs.txt", *option).stdout
    cli("run", "sub/jobs.txt", "--yes")
    assert "Skipped 2" in cli("run", "sub/jobs.txt").stdout
    assert "so these are new jobs" in cli("run", "sub/jobs.txt", "--cwd", ".", "--env", "A=2").stderr
    assert cli_json("status")["counts"]["succeeded"] == 6


def test_an_edited_line_says_how_to_drop_the_job_that_it_was():
    cli("run", "--", "exit 5", status=1)
    write("jobs.txt", "true S04\ntru S05\n")
    cli("run", "jobs.txt", status=1)
    write("jobs.txt", "true S04\ntrue S05\n")
    said, _, line = cli("run", "jobs.txt").stderr.splitlines()[-1].partition("; to drop: asyncrunner ")
    assert said == "warning: jobs.txt no longer has the line of 1 failed job (tru S05)"
    cli(*line.split())
    assert [group["message"][:11] for group in cli_json("status", "--failed")["groups"]] == ["exit code 5"]


def test_jobs_cannot_share_an_output():
    write("jobs.txt", "true a\ntrue b\n")
    assert "out is also an output of job" in cli("run", "jobs.txt", "--outputs", "out", status=2).stderr


def test_progress_with_a_runner_and_without():
    write("asyncrunner.yaml", "backends: {here: {type: local, max_active: 1}}")
    write("jobs.txt", "true\n" + "".join(f"until [ -e go ]; do sleep 0.05; done # W{n}\n" for n in range(60)))
    with background("run", "jobs.txt", "--tool", "qc"):
        wait_for(lambda: os.path.exists(".asyncrunner/sidecar.sock") and "W0    qc    running" in cli("status").stdout)
        shown = cli("status").stdout
    assert "] 1%, about " in shown and "59 waiting, 1 running, 1 succeeded" in shown and len(shown.splitlines()) < 24
    assert "\n59 waiting for a slot under `max_active`\n" in shown
    first = cli("status").stdout.splitlines()[0]
    assert first == "No runner is watching, so these states may be old. To go on: asyncrunner resume"
    assert cli("cancel", "--all").stdout == "Cancelled 60 jobs.\n"
    assert cli("retry", *(f"W{n}" for n in range(7)), "true").stdout.splitlines()[1] == "true is unchanged: succeeded."
    write("go", "")
    cli("wait", "W6", "W5")


def test_the_live_view_says_that_there_is_no_estimate_yet():
    assert "0%  1 running" in (shown := on_a_terminal("run", "--", "sleep 3").replace("\x1b[36m", ""))
    assert "no estimate of the time left yet" in shown


def test_the_brake_advises_retrying_the_tool():
    write("asyncrunner.yaml", "backends: {here: {type: local, max_active: 1}}")
    write("qc.txt", "".join(f"exit 1 # {n}\n" for n in range(6)))
    assert cli("run", "qc.txt", "--brake", "100%/2", status=1).stdout.endswith("asyncrunner retry --tool qc\n")
