"""Slurm's output, in the forms that 22.05 prints and that newer versions' source has."""

import pytest

from asyncrunner.backends.shell.exit_record import NO_RECORD
from asyncrunner.backends.slurm import complaints, output, verdict


@pytest.mark.parametrize(
    ("text", "tasks"),
    [("N/A", [0]), ("7", [7]), ("3-4,6-9%2", [3, 4, 6, 7, 8, 9]), ("0-20:4", [0, 4, 8, 12, 16, 20])],
)
def test_ranges_of_tasks(text, tasks):
    assert list(output.task_indices(text)) == tasks


@pytest.mark.parametrize(
    ("state", "code", "expected"),
    [
        ("FAILED", "3:0", 3),
        ("FAILED", "0:11", 139),
        ("FAILED", "0:0", 128),
        ("FAILED", "137:0", 137),
        ("FAILED", "", 128),
    ],
)
def test_exit_codes_in_accounting(state, code, expected):
    [account] = output.parse_accounts(f"5|{state}|{code}|1|2|60||||n1|/w/key|name\n", {"5": "key"}).values()
    assert output.accounted_exit_code(account) == expected


@pytest.mark.parametrize(("rss", "peak"), [("49364K", 49), ("51380224", 49), ("1.50G", 1536), ("0", None), ("", None)])
def test_a_peak_of_0_was_never_sampled(rss, peak):
    text = f"5|COMPLETED|0:0|1|2|60||||n1|/w|allocation\n5.batch|COMPLETED|0:0|1|2|||{rss}||n1||batch\n"
    assert output.parse_accounts(text, {"5": "key"})["5", 0].peak_mb == peak


@pytest.mark.parametrize(
    ("steps", "seconds"),
    [
        ([("batch", 2, "01:02.345")], 62.345),
        (
            [("batch", 2, "00:00.250"), ("extern", 2, "00:00.001"), ("0", 2, "01:00:00"), ("1", 2, "2-00:00:01")],
            176401.251,
        ),
        ([("batch", 2, "00:03.000"), ("extern", "Unknown", "00:00:00")], 3),
        ([("batch", "Unknown", "00:00:00"), ("0", 2, "00:03.000")], None),
        ([("batch", 2, "00:00:00")], None),
        ([("batch", 2, "INVALID")], None),
        ([], None),
    ],
)
def test_cpu_time_is_that_of_all_steps_or_unknown(steps, seconds):
    text = "5|COMPLETED|0:0|1|2|60|cpu=8,mem=2G,node=2||00:00:00|n1|/w/key|name\n"
    text += "".join(f"5.{step}|COMPLETED|0:0|1|{end}|||0|{cpu}|n1||x\n" for step, end, cpu in steps)
    outcome = verdict.from_scheduler("5", None, output.parse_accounts(text, {"5": "key"})["5", 0], NO_RECORD)
    assert (outcome.cpu_s, outcome.granted.cores) == (seconds, 8)


FAILED = "sbatch: error: Batch job submission failed: "


@pytest.mark.parametrize(
    ("stderr", "kind"),
    [
        (
            f"sbatch: error: Memory specification...\n{FAILED}Requested node configuration is not available",
            "final",
        ),
        (f"{FAILED}Memory required by task is not available", "final"),
        (f"{FAILED}Requested time limit is invalid (missing or exceeds some limit)", "final"),
        (f"{FAILED}More processors requested than permitted", "final"),
        ("sbatch: error: Invalid --mem specification", "final"),
        (
            f"sbatch: error: QOSMaxMemoryPerJob\n{FAILED}Job violates accounting/QOS policy (job submit limit...)",
            "final",
        ),
        (f"sbatch: error: QOSMaxSubmitJobPerUserLimit\n{FAILED}Job violates accounting/QOS policy", "limit"),
        (f"sbatch: error: AssocGrpSubmitJobsLimit\n{FAILED}Job violates accounting/QOS policy", "passing"),
        (f"sbatch: error: no hours left\n{FAILED}Job violates accounting/QOS policy", "policy"),
        ("sbatch: error: QOSMaxMemoryPerJob\nallocation failure: Job violates accounting/QOS policy", "final"),
        ("ERROR: the project database timed out", "unknown"),
        (f"{FAILED}Rate limit exceeded, please try again", "passing"),
        (f"{FAILED}Socket timed out on send/recv operation", "silence"),
        (f"{FAILED}Unable to contact slurm controller (connect failure)", "silence"),
        ("", "silence"),
    ],
)
def test_refusals(stderr, kind):
    assert complaints.classify(stderr) == kind


def test_an_unknown_state_is_logged_and_tolerated(caplog):
    row = output.parse_queue_row("5|N/A|HIBERNATING|0|0|0|0|N/A|N/A|1:00|mem=1G|1|main||N/A|lab|normal|None|/w|name")
    assert (row.is_final, verdict.progress(row).reason) == (False, "HIBERNATING")
    assert "unknown state 'HIBERNATING'" in caplog.text


def test_a_task_that_accounting_has_under_its_array_s_bare_id_is_not_taken_for_task_0():
    bare, first = "5|FAILED|1:0|1|2|||||n1||allocation\n", "5_0|COMPLETED|0:0|1|2|60||||n1|/w/key|name\n"
    assert output.parse_accounts(bare, {"5": "key"}, arrays=["5"]) == {}
    assert output.parse_accounts(first + bare, {"5": "key"})["5", 0].state == "COMPLETED"
