"""What `rescue` and `diagnose --since` decide without a scheduler."""

from datetime import datetime

import pytest

from asyncrunner import AttemptRecord, InputError, Job, JobRecord, Submission
from asyncrunner.backends.base import ForeignJob, Queued
from asyncrunner.backends.slurm.rescue import _rows, _submission
from asyncrunner.cli.since import moment
from asyncrunner.rescue import line, reruns, variables
from asyncrunner.rescue.later import Later
from asyncrunner.rescue.line import Line
from tests.support.helpers import cli, run_one

WRAPPED = b"#!/bin/sh\n# This script was created by sbatch --wrap.\n\n"
NOW = datetime(2025, 3, 14, 15, 30)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("yesterday", datetime(2025, 3, 13)),
        (" Today", datetime(2025, 3, 14)),
        ("3h", datetime(2025, 3, 14, 12, 30)),
        ("2d", datetime(2025, 3, 12, 15, 30)),
        ("2025-03-01", datetime(2025, 3, 1)),
        ("2025-03-01 18:00", datetime(2025, 3, 1, 18)),
        ("2025-03-01T18:00:05Z", datetime.fromisoformat("2025-03-01T18:00:05+00:00")),
    ],
)
def test_since(text, expected):
    assert moment(text, NOW) == expected.timestamp()


@pytest.mark.parametrize("text", ["", "3", "12:00:00", "last week", "03/01/2025", "2025-02-30", "2025-03-15"])
def test_a_time_that_is_unclear_or_to_come_is_refused(text):
    with pytest.raises(InputError, match="write yesterday"):
        moment(text, NOW)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["diagnose", "slurm"], "either the jobs' ids or a time"),
        (["rescue", "slurm", "1", "--since", "today"], "either the jobs' ids or a time"),
        (["rescue", "slurm", "--since", "soon"], "'soon' is not a time"),
        (["rescue", "local", "--since", "today"], "only on Slurm and HTCondor"),
        (["diagnose", "kubernetes", "--since", "today"], "only on Slurm and HTCondor"),
    ],
)
def test_bad_usage(words, message):
    assert message in cli(*words, status=2).stderr


@pytest.mark.parametrize(
    ("text", "stored", "expected"),
    [
        ("sbatch --mem 1G a.sh s1", None, Line({"mem": "1G"}, "a.sh", ["s1"])),
        ("/usr/bin/sbatch -J my job a.sh", None, Line({"job-name": "my job"}, "a.sh")),
        ("sbatch -c2 --export=ALL,A=1 a.sh", None, Line({"cpus-per-task": "2", "export": "ALL,A=1"}, "a.sh")),
        ("sbatch a.sh --wrap=80", None, Line({}, "a.sh", ["--wrap=80"])),
        ("sbatch --wrap=echo 'a  b' >c", None, Line({}, wrapped=WRAPPED + b"echo 'a  b' >c\n")),
        ("sbatch --wrap wc -c 2 -t 5", WRAPPED + b"wc -c 2\n", Line({"time": "5"}, wrapped=WRAPPED + b"wc -c 2\n")),
    ],
)
def test_a_line_with_one_reading(text, stored, expected):
    assert line.read(text, "my job", stored, unquoted=False) == expected


@pytest.mark.parametrize(
    ("text", "message", "can_be_vouched_for"),
    [
        ("sbatch a.sh s1 s2", "2 arguments or fewer", True),
        ("sbatch --export=ALL,OPTIONS=-v -n 5 a.sh", "may be part of its value", True),
        ("sbatch a.sh ", "an empty word", False),
        ("sbatch a.sh caf\ufffd", "not UTF-8", False),
        ("sbatch --wrap wc -c 2", "sbatch's or the command's", False),
        ("srun a.sh", "not by sbatch", False),
    ],
)
def test_a_line_with_several_readings_is_refused(text, message, can_be_vouched_for):
    with pytest.raises(InputError, match=message):
        line.read(text, "a.sh", None, unquoted=False)
    if can_be_vouched_for:
        assert line.read(text, "a.sh", None, unquoted=True).script == "a.sh"
    else:
        with pytest.raises(InputError, match=message):
            line.read(text, "a.sh", None, unquoted=True)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("#!/bin/bash\necho \"it's $SAMPLE, isn't it\" ${REF:-hg38} $KNOWN", ["SAMPLE", "REF"]),
        ("#!/usr/bin/env bash\nN=${N:-4}; a=1; for f in $FILES; do read -r x y <$f; echo $a $y; done", ["N", "FILES"]),
        ("#!/bin/sh\n# $OLD\nawk '{print $NF}' $HOME/$SLURM_ARRAY_TASK_ID \\$no $1 ${#1}", []),
        ('#!/usr/bin/env python3\nprint("$x", os.environ["SAMPLE"])', ["SAMPLE"]),
    ],
)
def test_variables_that_came_from_outside(script, expected):
    assert variables.missing(script.encode(), {"KNOWN"}) == expected


@pytest.mark.parametrize("backend", [None, "local"])
async def test_a_job_that_cannot_take_over_its_first_attempt_does_not_run(backend):
    record = await run_one(None, rescues="12", backend=backend)
    assert (record.state, record.attempts, "Slurm or HTCondor" in record.reason) == ("failed", [], True)


def slurm_s(job_id, submitted, state, name="a.sh", words="a.sh"):
    fields = dict.fromkeys(AttemptRecord.__struct_fields__)
    attempt = AttemptRecord(**fields | {"external_id": str(job_id), "queued_at": submitted, "ended_at": submitted + 5})
    job = Job(command=f"sbatch {words}", cwd="/work", labels={"name": name})
    return record(f"slurm-{job_id}", state, job, attempts=[attempt])


def record(name, state, job, attempts=()):
    fields = dict.fromkeys(JobRecord.__struct_fields__) | {"backend": "slurm", "submitted_at": 200}
    return JobRecord(**fields | {"name": name, "state": state, "job": job, "attempts": list(attempts)})


def successor_of(failed, text, theirs=(), ours=(), folder="/work"):
    submission = Submission(line=failed.job.command, script=text)
    [rerun] = reruns.of_script([failed], submission, None, unquoted=False)
    found = Later([failed, *theirs], ours, folder).successor(failed, submission, rerun)
    return found and found.in_words().partition(";")[0]


@pytest.mark.parametrize(
    ("words", "body", "later_name", "expected"),
    [
        ("a.sh", "work", "a.sh", "it has since succeeded, as job 2"),
        ("--export=ALL,SAMPLE=s1 a.sh", "work $SAMPLE", "a.sh", "it has since succeeded, as job 2"),
        ("a.sh", "work $SAMPLE", "a.sh", "job 2 may be the same work, but it may have had another $SAMPLE"),
        ("a.sh", "work", "s2", "job 2 may be the same work, but it is named s2"),
        ("a.sh", "work $SLURM_JOB_NAME", "s2", None),
    ],
)
def test_a_later_success_counts_only_if_it_is_the_same_work(words, body, later_name, expected, monkeypatch):
    monkeypatch.setenv("SAMPLE", "s1")
    failed, later = slurm_s(1, 100, "failed", words=words), slurm_s(2, 200, "succeeded", later_name, words)
    assert successor_of(failed, f"#!/bin/sh\n{body}\n".encode(), [later]) == expected


@pytest.mark.parametrize(
    ("words", "fields", "folder", "expected"),
    [
        ("a.sh", {"command": ["./a.sh"]}, "/work", "it has since succeeded, as j"),
        ("a.sh", {"command": ["a.sh"], "cwd": "/work"}, "/other", "it has since succeeded, as j"),
        ("a.sh", {"command": ["a.sh"]}, "/other", "j may be the same work, but it may run in another folder"),
        ("a.sh", {"command": ["old/a.sh"]}, "/work", "j may be the same work, but its script may differ"),
        ("--wrap work", {"command": ["wrap"]}, "/work", "j may be the same work, but its script may differ"),
        ("a.sh", {"command": ["a.sh"], "env": {"SLURM_EXPORT_ENV": "ALL,SAMPLE=s2"}}, "/work", None),
    ],
)
def test_so_does_a_later_job_of_ours(words, fields, folder, expected):
    failed = slurm_s(1, 100, "failed", words.split()[0].strip("-"), words)
    ours = record("j", "succeeded", Job(script="0" * 24, **fields))
    assert successor_of(failed, WRAPPED + b"work\n", ours=[ours], folder=folder) == expected


def test_a_job_whose_line_has_not_reached_accounting_is_not_guessed_at():
    """The row is as Slurm 22.05 shows a short job in its first seconds."""
    queued, accounted = _rows("7|/home/me|a.sh|/home/me/a.sh|\n", "|"), _rows("7||allocation||\n", "|")
    submission = _submission(ForeignJob(id="7", seen=Queued()), queued["7"], accounted["7"], is_here=True)
    assert not submission.line and "try again in a minute" in submission.problem
