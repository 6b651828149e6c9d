"""Sites' limits and refusals, on the simulated scheduler. For what takes hours, or what the real one cannot show."""

import asyncio
import time

import pytest

from asyncrunner import Config, InputError, Resources, Runner
from asyncrunner.backends.slurm import output, pending
from asyncrunner.backends.slurm.limits import Limits, Request
from tests.support.helpers import cli, column, job, run_all, run_one, until_problem, until_reason, until_state
from tests.support.simulated_slurm import FOREVER, OUT_OF_MEMORY, SUCCESS, TIMED_OUT, Fate
from tests.test_dispatch import POLICY

HOUR = 3600


@pytest.mark.parametrize(
    ("raw", "split", "exit_code"),
    [("35072", "137:0", 137), ("9", "0:9", 137), ("768", "3:0", 3), ("253", "0:125", None), ("4021", "0:53", None)],
)
def test_both_forms_of_an_exit_code_in_the_queue(raw, split, exit_code):
    old, new = (
        output.parse_queue_row(f"5|N/A|FAILED|{s}|{s}|0|0|1|2|1:00||1|p|n|N/A|a|q|None|/w|x") for s in (raw, split)
    )
    assert (old, output.exit_code_of(new.wait_status)) == (new, exit_code)


async def test_time_is_tried_once_at_the_most_that_the_partition_allows(slurm):
    slurm.partition += " MaxTime=01:30:00"
    slurm.pending_reason = lambda task: int(task.options["time"]) > 90 and "PartitionTimeLimit"
    slurm.fate = lambda task: Fate("TIMEOUT", 143)
    record = await run_one(slurm.config(), walltime="1h")
    assert [(a.walltime_s // 60, a.cause) for a in record.attempts] == [
        (60, "walltime"),
        (120, "rejected"),
        (90, "walltime"),
        (180, "rejected"),
    ]
    assert record.state == "failed"


async def test_a_job_s_own_request_is_never_lowered(slurm):
    slurm.partition += " MaxMemPerNode=200"
    slurm.pending_reason = lambda task: task.memory_mb > 200 and "MaxMemPerLimit"
    assert column(await run_one(slurm.config(), memory="300M"), "cause") == ["rejected"]


async def test_a_learned_size_over_the_site_s_limit_comes_down_to_that(slurm):
    slurm.partition += " MaxMemPerNode=200"
    slurm.pending_reason = lambda task: task.memory_mb > 200 and "MaxMemPerLimit"
    slurm.fate = lambda task: OUT_OF_MEMORY if task.memory_mb < 170 else SUCCESS
    await run_all(slurm.config(), [job(f"j{n}", tool="t", memory="150M") for n in range(3)])
    record = await run_one(slurm.config(), tool="t", memory="150M")
    assert [(a.memory_mb, a.cause) for a in record.attempts] == [(300, "rejected"), (200, None)]


@pytest.mark.parametrize("reason", ["InvalidAccount", "InvalidQOS", "ReservationDeleted", "QOSMaxMemoryPerUser"])
@pytest.mark.parametrize(("setting", "seconds"), [({}, HOUR), ({"reject_after": "5m"}, 300)])
async def test_an_obstacle_that_lasts_is_rejected_and_the_next_rule_applies(slurm, reason, setting, seconds):
    slurm.pending_reason = lambda task: task.options.get("qos") and reason
    rule = {"condition": "cause == 'rejected'", "destination": "other"}
    began = time.time()
    record = await run_one(slurm.config(setting, first={"params": {"qos": "q"}, "resubmit": [rule]}, other={}))
    assert (column(record, "cause"), reason in record.attempts[0].evidence[0].text) == (["rejected", None], True)
    assert seconds <= time.time() - began < seconds + 60


@pytest.mark.parametrize(
    ("reason", "setting", "has_other_job"),
    [
        ("QOSMaxMemoryPerUser", {}, True),
        ("AssocGrpMemLimit", {}, False),
        ("Priority", {}, False),
        ("None", {}, False),
        ("InvalidAccount", {"reject_after": "never"}, False),
    ],
)
async def test_a_job_that_waits_its_turn_is_not_rejected(slurm, reason, setting, has_other_job):
    slurm.pending_reason = lambda task: task.name == "j" and reason
    slurm.fate = lambda task: FOREVER
    async with Runner(slurm.config(setting)) as runner:
        await runner.submit_many([job(), *[job("other")] * has_other_job])
        await asyncio.sleep(3 * HOUR)
        assert (await runner.get("j")).state == "queued"


async def test_a_filter_that_counts_our_jobs_is_waited_out_for_hours(slurm):
    slurm.refuse = lambda options, size: size + sum(task.end is None for task in slurm.tasks) > 2 and POLICY
    slurm.fate = lambda task: Fate(after=2 * HOUR)
    records = await run_all(slurm.config(), [job(f"j{n}") for n in range(5)])
    assert {(record.state, len(record.attempts)) for record in records} == {("succeeded", 1)}


async def test_a_filter_that_refuses_for_good_rejects_a_burst_in_a_few_calls(slurm):
    slurm.refuse = lambda options, size: f"sbatch: error: no hours left\n{POLICY}"
    records = await run_all(slurm.config(), [job(f"j{n}") for n in range(500)])
    assert {(record.state, "no hours left" in record.reason) for record in records} == {("failed", True)}
    assert slurm.calls["sbatch"] == 2


async def test_a_filter_s_refusal_is_final_at_last_though_other_jobs_run(slurm):
    slurm.refuse = lambda options, size: "account" in options and POLICY
    slurm.fate = lambda task: FOREVER
    async with Runner(slurm.config(d={})) as runner:
        await runner.submit(job("other"))
        await until_state(runner, "other", "running")
        await runner.submit(job(destination={"params": {"account": "empty"}}))
        await asyncio.sleep(HOUR - 100)
        assert (await runner.get("j")).state == "waiting"
        assert column(await runner.wait("j"), "cause") == ["rejected"]


@pytest.mark.parametrize(
    ("status", "words"),
    [(200, "no project given"), (1, "sbatch: error: your allocation has timed out"), (1, "submissions disabled")],
)
async def test_a_wrapper_s_refusal_that_sounds_like_something_else(slurm, status, words):
    slurm.once["sbatch"] += [lambda _: (status, "", words)] * 2
    record = await run_one(slurm.config())
    assert (column(record, "cause"), words[-10:] in record.reason) == (["rejected"], True)


async def test_sbatch_that_is_ended_while_it_retries_has_not_refused(slurm):
    slurm.once["sbatch"] += [lambda _: (124, "", "sbatch: Job creation temporarily disabled, retrying")] * 3
    assert column(await run_one(slurm.config()), "cause") == [None]


async def test_a_wrapper_that_words_an_outage_itself_fails_no_job(slurm):
    slurm.down = {"sbatch": "submission is not possible", "squeue": f"slurm_load_jobs error: {TIMED_OUT}"}
    asyncio.get_running_loop().call_later(900, slurm.down.clear)
    assert column(await run_one(slurm.config()), "cause") == [None]


async def test_nor_if_the_outage_has_just_ended(slurm):
    slurm.once["sbatch"].append(lambda _: (1, "submission is not possible", ""))
    assert column(await run_one(slurm.config()), "cause") == [None]


async def test_a_wrapper_that_submits_and_prints_no_id(slurm):
    slurm.once["sbatch"].append(lambda submit: f"Thank you; it is job {submit()}")
    assert (column(await run_one(slurm.config()), "cause"), len(slurm.tasks)) == ([None], 1)


async def test_a_success_with_a_pipeline_waits_for_an_exit_record_that_is_late(slurm):
    slurm.fate = lambda task: Fate(codes=" pipeline=1:0\n", stderr="java.lang.OutOfMemoryError: Java heap space\n")

    def before_it_shows(usual):
        files, slurm.files = slurm.files, {}
        answer, slurm.files = usual(), files
        return answer

    slurm.once["records"] += [before_it_shows] * 4
    assert column(await run_one(slurm.config(d={"resubmit": []}), command="java | gzip"), "cause") == ["memory"]


async def test_a_success_without_one_costs_no_further_call(slurm):
    await run_one(slurm.config(), command="awk '/a|b/' || true")
    assert slurm.calls["records"] == 0


@pytest.mark.parametrize("ssh", ["elsewhere", None, {"host": "login", "port": 2222}, {"host": "login", "user": "you"}])
async def test_a_backend_with_jobs_in_flight_cannot_be_pointed_elsewhere(slurm, ssh):
    slurm.fate = lambda task: FOREVER
    async with Runner(slurm.config()) as runner:
        await runner.submit(job())
        await until_state(runner, "j", "running")
    with pytest.raises(InputError, match="'hpc' has jobs in flight on login; give the new backend another name"):
        await Runner(slurm.config({"ssh": ssh})).__aenter__()
    async with Runner(slurm.config({"ssh": {"host": "login", "port": 22, "key": "new"}})) as runner:
        assert (await runner.get("j")).state == "running"


async def test_nor_is_a_job_lost_when_the_same_name_leads_to_another_cluster(slurm):
    slurm.fate = lambda task: Fate(after=600)
    async with Runner(slurm.config()) as runner:
        await runner.submit(job())
        await until_state(runner, "j", "running")
    tasks, slurm.tasks, slurm.cluster_name = slurm.tasks, [], "two"
    async with Runner(slurm.config()) as runner:
        await until_problem(runner, "is on cluster one, but the backend now reaches two")
        await asyncio.sleep(HOUR)
        assert (await runner.get("j")).state == "running"
        slurm.tasks, slurm.cluster_name = tasks, "one"
        assert column(await runner.wait("j"), "cause") == [None]


def false_starts_until(slurm, moment):
    def start(task, usual=slurm.start):
        if time.time() >= moment:
            return usual(task)
        task.state, task.start, task.end, task.fate = "FAILED", time.time(), time.time(), Fate("FAILED", 117)
        return None

    slurm.start = start


async def test_nodes_that_cannot_use_the_workdir_for_a_minute_cost_no_attempt(slurm):
    false_starts_until(slurm, time.time() + 60)
    async with Runner(slurm.config(d={"resubmit": []})) as runner:
        await runner.submit_many(job(f"j{n}") for n in range(30))
        await until_reason(runner, "j0", "on a shared disk? Trying again")
        assert {tuple(column(await runner.wait(f"j{n}"), "cause")) for n in range(30)} == {(None,)}


async def test_the_folders_of_false_starts_are_pruned_too(slurm):
    false_starts_until(slurm, time.time() + 3)
    swept = []
    slurm._sweep = swept.append
    backend = {"type": "slurm", "ssh": "login", "workdir": "/jobs"}
    async with Runner(Config(backends={"hpc": backend}, retention="1h")) as runner:
        await runner.submit(job())
        await asyncio.sleep(6 * HOUR)
    folders = {task.options["chdir"] for task in slurm.tasks}
    assert (len(folders), all(f"rm -rf -- {folder}" in "".join(swept) for folder in folders)) == (2, True)


@pytest.mark.parametrize("start", [200, 1000])
async def test_peaks_at_the_limit_raise_nothing(slurm, start):
    slurm.fate = lambda task: Fate(after=600, peak_mb=task.memory_mb - 1)
    config = slurm.config({"max_active": 1}, d={"memory": "auto", "auto": {"start": f"{start}M"}})
    records = await run_all(config, [job(f"j{n}", tool="t") for n in range(6)])
    assert [record.attempts[0].memory_mb for record in records] == [start] * 6
    assert "# 6 jobs peaked at the memory limit" in cli("report").stdout
    async with Runner(config) as runner:
        [report] = await runner.report()
    assert (report.recommended_memory_mb, report.peaks_at_limit) == (start, 6)


async def test_a_small_job_does_not_lower_the_size_that_others_filled(slurm):
    slurm.fate = lambda task: Fate(after=600, peak_mb=task.memory_mb if task.name == "j0" else 50)
    config = slurm.config({"max_active": 1}, d={"memory": "auto", "auto": {"start": "500M"}})
    records = await run_all(config, [job(f"j{n}", tool="t") for n in range(3)])
    assert [record.attempts[0].memory_mb for record in records] == [500] * 3


PARTITIONS = """\
PartitionName=main Default=YES QoS=N/A MaxTime=2-00:00:00 MaxMemPerNode=UNLIMITED
PartitionName=short Default=NO QoS=short MaxTime=01:00:00 MaxMemPerNode=8000
"""
QOSES = """\
normal|||||||
short||00:30:00|mem=4G||||
long|PartitionTimeLimit,OverPartQOS|7-00:00:00|mem=6G||||
"""
ASSOCIATIONS = "lab||normal|long,normal|1-00:00:00|mem=1T||\n"


@pytest.mark.parametrize(
    ("asked", "nodes", "memory", "hours"),
    [
        (Request(), 1, 192_000, 24),
        (Request(), 8, 131_072, 24),
        (Request("short"), 1, 4096, 0.5),
        (Request("short", qos="long"), 1, 6144, 168),
        (Request("short,main"), 1, 192_000, 24),
    ],
)
def test_the_limit_that_slurm_obeys(asked, nodes, memory, hours):
    limits = Limits([PARTITIONS, "main 64000\nmain 192000\nshort 64000\n", QOSES, ASSOCIATIONS, "", "lab\n"], None)
    assert limits.most(asked, nodes) == Resources(memory_mb=memory, walltime_s=hours * HOUR)


def test_an_account_that_the_user_has_left_is_rejected_without_waiting():
    limits = Limits([PARTITIONS, "", QOSES, ASSOCIATIONS, "", "lab\n"], None)
    line = "5|N/A|PENDING|0:0|0:0|0|0|N/A|N/A|1:00|mem=1G|1|main||N/A|{}|normal|InvalidAccount|/w|x"
    gone, kept = (
        pending.rejection(output.parse_queue_row(line.format(a)), limits, 10, 0, HOUR) for a in ("old", "lab")
    )
    assert ("the user is not in account old" in gone.evidence[0].text, kept) == (True, None)
