"""How jobs end on the real Slurm, over SSH unless a test says otherwise."""

import json
import os
import re
from collections import Counter

import pytest

from asyncrunner import Job, Runner
from tests.support.helpers import (
    AWKWARD_TEXT,
    FIRST_ATTEMPT_SLEEPS,
    background,
    cli,
    cli_json,
    column,
    evidence,
    hold_memory,
    job,
    lines_of,
    read_log,
    run_all,
    run_one,
    running_id,
    until,
    until_state,
    wait_for,
    write,
)


def write_config(cluster, **backend):
    write("asyncrunner.yaml", json.dumps({"backends": {"hpc": cluster.backend(**backend)}}))


def test_a_job_that_needs_300m_goes_from_100m_through_200m_to_400m(cluster):
    write_config(cluster)
    cli("run", "--name", "hog", "--memory", "100M", "--", f"{hold_memory(300, seconds=3)} && echo done")
    attempts = cli_json("explain", "hog")["attempts"]
    assert [(a["memory_mb"], a["cause"], a["certainty"], a["node"]) for a in attempts] == [
        (100, "memory", "certain", "node1"),
        (200, "memory", "certain", "node1"),
        (400, None, None, "node1"),
    ]
    assert 300 <= attempts[2]["peak_memory_mb"] <= 400
    story = cli("explain", "hog").stdout
    for attempt in attempts[:2]:
        assert f"job {attempt['external_id']} OUT_OF_MEMORY" in story
    assert cli("logs", "hog").stdout == "done\n"
    assert re.search("oom.kill event", cli("logs", "hog", "--attempt", "1").stdout)


async def test_200_jobs_of_one_tool_do_not_each_fail_in_turn(cluster):
    jobs = [job(f"j{n}", tool="t", command=hold_memory(300, seconds=0), memory="100M") for n in range(200)]
    records = await run_all(cluster.config({"max_active": 10}), jobs)
    assert {record.state for record in records} == {"succeeded"}
    failed = sum(len(record.attempts) - 1 for record in records)
    assert failed < 30, failed


async def test_auto_learns_from_a_peak_that_slurm_sampled(cluster):
    jobs = [job(name, tool="t", command=hold_memory(150, seconds=4)) for name in "ab"]
    first, second = (record.attempts[0] for record in await run_all(cluster.config(memory="auto", scouts=1), jobs))
    assert (first.memory_mb, 180 <= second.memory_mb < 300) == (1024, True)


async def test_node_failure(cluster):
    async with Runner(cluster.config()) as runner:
        await runner.submit(job(command=FIRST_ATTEMPT_SLEEPS))
        await running_id(runner)
        cluster.admin("scontrol", "update", "nodename=node1", "state=down", "reason=test")
        cluster.testbed("up")
        record = await runner.wait("j")
    assert column(record, "cause") == ["node_failure", None]


async def test_scancel_of_one_pending_task_and_our_cancel_of_others(cluster):
    async with Runner(cluster.config(params={"begin": "now+1hour"})) as runner:
        await runner.submit_many([job(f"j{n}") for n in range(6)])
        await until_state(runner, "j0", "queued")
        cluster.admin("scancel", (await runner.get("j0")).attempts[0].external_id)
        record = await runner.wait("j0")
        assert (record.state, column(record, "certainty")) == ("cancelled", ["probable"])
        assert {r.state for r in await runner.cancel(["j1", "j2", "j4"])} == {"cancelled"}
        assert [(r.name, r.reason) for r in await runner.jobs(state="queued")] == [
            ("j3", "BeginTime"),
            ("j5", "BeginTime"),
        ]
        assert cluster.admin("squeue", "-h", "-r", "-t", "pending", "-o", "%K").split() == ["3", "5"]


def test_cancel_without_a_runner_or_a_config(cluster):
    write_config(cluster)
    with background("run", "--name", "j", "--", f"touch {cluster.folder}/started; sleep 600"):
        wait_for((cluster.folder / "started").exists)
    os.remove("asyncrunner.yaml")
    assert cli_json("cancel", "j")["jobs"][0]["state"] == "cancelled"
    assert cluster.admin("squeue", "-h", "-t", "running,completing") == ""


ENDINGS = {
    "fine": ("true", None, 0),
    "exit 3": ("exit 3", "error", 3),
    "exit 128": ("exit 128", "error", 128),
    "exit 200": ("exit 200", "error", 200),
    "segfault": ("kill -SEGV $$", "error", 139),
    "says killed": ("echo Killed >&2; nosuchcommand", "error", 127),
    "says memory": ("echo MemoryError >&2; exit 1", "memory", 1),
    "oom": (f"exec {hold_memory(300)}", "memory", 137),
    "oom of a child": (f"{hold_memory(300)}; exit 0", "memory", 0),
    "oom of a step": (f"srun {hold_memory(300)}; exit 0", "memory", 0),
}


async def check_endings(cluster, is_forgotten):
    config = cluster.config(memory="100M", resubmit=[])
    async with Runner(config) as runner:
        await runner.submit_many([job(name, command=command) for name, (command, _, _) in ENDINGS.items()])
        await until_state(runner, "fine", "queued")
    if is_forgotten:
        await until(lambda: str(cluster.folder) not in cluster.admin("squeue", "-h", "-t", "all", "-o", "%Z"))
    async with Runner(config) as runner:
        attempts = {name: (await runner.wait(name)).attempts for name in ENDINGS}
    assert {name: (a.cause, a.exit_code) for name, [a] in attempts.items()} == {n: e[1:] for n, e in ENDINGS.items()}
    return {name: evidence(attempt) for name, [attempt] in attempts.items()}


@pytest.mark.parametrize("is_forgotten", [False, True], ids=["still in the queue", "purged"])
async def test_endings(cluster, is_forgotten):
    shown = await check_endings(cluster, is_forgotten)
    assert ".0 OUT_OF_MEMORY" in shown["oom of a step"]


@pytest.mark.parametrize("is_forgotten", [False, True], ids=["still in the queue", "purged"])
async def test_endings_with_accounting_switched_off(cluster, is_forgotten):
    with cluster.reconfigured("accounting_storage/slurmdbd", "accounting_storage/none"):
        shown = await check_endings(cluster, is_forgotten)
    assert re.search(
        "oom.kill event|srun: .* Out Of Memory" if is_forgotten else "DerivedExitCode", shown["oom of a step"]
    )


@pytest.mark.parametrize("tracking", ["cgroup", "pgid"])
async def test_memory_kills_without_cgroups(cluster, tracking):
    with_cgroups = "cgroup\nTaskPlugin=task/cgroup\nJobAcctGatherType=jobacct_gather/cgroup"
    without = "TaskPlugin=task/none\nJobAcctGatherType=jobacct_gather/linux\nJobAcctGatherParams=OverMemoryKill"
    with cluster.reconfigured(with_cgroups, f"{tracking}\n{without}"):
        record = await run_one(cluster.config(resubmit=[]), command=hold_memory(200, seconds=600), memory="100M")
    assert (column(record, "cause"), column(record, "certainty")) == (["memory"], ["certain"])


async def test_refusals(cluster):
    config = cluster.config()
    jobs = [job(name, destination={"params": {name: value}}) for name, value in (("partition", "no"), ("bogus", "1"))]
    jobs += [job("clusters", destination={"params": {"clusters": "no"}}), job("huge", memory="999G"), job("fine")]
    *refused, fine = await run_all(config, jobs)
    complaints = ["Invalid partition", "unrecognized option", "No cluster 'no'", "no node has what it asks for"]
    for record, complaint in zip(refused, complaints, strict=True):
        assert column(record, "cause") == ["rejected"]
        assert complaint in record.reason
    assert fine.state == "succeeded"


async def test_a_job_over_a_partition_s_limits_that_slurm_leaves_pending_is_rejected(cluster):
    small = {"params": {"partition": "small"}}
    jobs = [
        job("time", destination=small, walltime="10m"),
        job("memory", destination=small, memory="500M"),
        job("nodes", destination={"params": {"nodes": 2}}),
    ]
    with cluster.reconfigured("EnforcePartLimits=ALL", "EnforcePartLimits=NO"):
        records = await run_all(cluster.config(), jobs)
        assert cluster.admin("squeue", "-h", "-t", "pending") == ""
    for record, reason in zip(records, ("PartitionTimeLimit", "MaxMemPerLimit", "Partition"), strict=True):
        assert (column(record, "cause"), reason in record.reason) == (["rejected"], True)


async def test_a_submit_limit_is_waited_out(cluster):
    user = cluster.ssh["user"]
    cluster.admin("sacctmgr", "-i", "add", "account", "tests")
    cluster.admin("sacctmgr", "-i", "add", "user", user, "account=tests", "maxsubmitjobs=3")
    with cluster.reconfigured("MpiDefault", "AccountingStorageEnforce=limits\nMpiDefault"):
        records = await run_all(cluster.config(), [job(f"j{n}") for n in range(8)])
    assert {(record.state, len(record.attempts)) for record in records} == {("succeeded", 1)}
    assert len({record.attempts[0].external_id.partition("_")[0] for record in records}) >= 3


async def test_arrays_stay_within_the_site_s_size(cluster):
    with cluster.reconfigured("MaxArraySize=20001", "MaxArraySize=4"):
        records = await run_all(cluster.config(), [job(f"j{n}", command=f"exit {n}") for n in range(10)])
    assert [record.attempts[0].exit_code for record in records] == list(range(10))
    assert sorted(Counter(r.attempts[0].external_id.partition("_")[0] for r in records).values()) == [2, 4, 4]


async def test_a_named_cluster(cluster):
    async with Runner(cluster.config(params={"clusters": "testbed"})) as runner:
        await runner.submit_many([job(command=hold_memory(150), memory="100M"), job("long", command="sleep 600")])
        record = await runner.wait("j")
        assert (column(record, "cause"), column(record, "cluster")) == (["memory", None], ["testbed"] * 2)
        assert [record.state for record in await runner.cancel("long")] == ["cancelled"]


async def test_text_arrives_byte_for_byte(cluster):
    workdir = cluster.folder / "it's 100%j é $(touch pwned)"
    script = 'printf "%s|" "$1" "$V" "$ASYNCRUNNER_JOB" "$SLURM_JOB_NAME" >&2'
    command = ["sh", "-c", script, "sh", AWKWARD_TEXT]
    async with Runner(cluster.config({"workdir": str(workdir)})) as runner:
        await runner.submit_many([Job(name=AWKWARD_TEXT, command=command, env={"V": AWKWARD_TEXT}), job()])
        assert (await runner.wait(AWKWARD_TEXT)).state == "succeeded"
        assert (await read_log(runner, AWKWARD_TEXT)).startswith(f"{AWKWARD_TEXT}|" * 3 + "asyncrunner-")
    assert not list(cluster.folder.parents[1].glob("home/pwned")) + list(cluster.folder.rglob("pwned"))


async def test_attempts_share_a_work_folder_under_the_default_workdir(cluster):
    command = "pwd; test -e checkpoint || { touch checkpoint; exit 1; }"
    async with Runner(cluster.config({"workdir": None}, resubmit=[{"condition": "attempt < 2"}])) as runner:
        await runner.submit(job(command=command))
        assert (await runner.wait("j")).state == "succeeded"
        assert "/.asyncrunner-jobs/work/j-" in await read_log(runner, "j", stream="stdout")


async def test_directly_and_undisturbed_by_slurm_s_variables(cluster, monkeypatch):
    for name, value in {
        **cluster.client_env,
        "SBATCH_PARTITION": "nowhere",
        "SBATCH_WAIT": "1",
        "SQUEUE_PARTITION": "small",
        "SLURM_ARRAY_TASK_ID": "7",
        "SLURM_JOB_ID": "99999",
        "SRUN_CPUS_PER_TASK": "8",
        "CUDA_VISIBLE_DEVICES": "3",
        "INHERITED": "yes",
    }.items():
        monkeypatch.setenv(name, value)
    command = f'{hold_memory(150)} && srun echo "$INHERITED$CUDA_VISIBLE_DEVICES" > seen'
    record = await run_one(cluster.config({"ssh": None}), command=command, memory="100M")
    assert (column(record, "cause"), lines_of("seen")) == (["memory", None], ["yes"])


def test_a_sheet_and_a_script_on_a_login_node_with_no_config(cluster, monkeypatch):
    for name, value in cluster.client_env.items():
        monkeypatch.setenv(name, value)
    write("s.csv", "sample,mem\na b,100\nc,120\n")
    line = ["--each", "s.csv", "--on", "slurm", "--partition", "main", "--mem", "{mem}", "--time", "2"]
    command = 'echo {sample} "$SLURM_JOB_PARTITION $SLURM_MEM_PER_NODE $SLURM_JOB_NAME" > {sample}.txt'
    output = cli("run", *line, "--tool", "bwa", "--param", "comment=mine", "--", command).stdout
    assert output.startswith("s.csv: 2 jobs, 100M to 120M, 2m, partition main, on Slurm here\n")
    assert [lines_of(f"{name}.txt")[0].partition(".")[0] for name in ("a b", "c")] == [
        "a b main 100 bwa",
        "c main 120 bwa",
    ]

    write("merge.sbatch", '#!/bin/bash\n#SBATCH --mem=50M -o merged\necho "$SLURM_MEM_PER_NODE $1"\n')
    output = cli("run", "--after", "tool:bwa", "merge.sbatch", "an argument").stdout
    assert output.startswith("merge.sbatch: 1 job, 50M, on Slurm here\n")
    assert lines_of("merged") == ["50 an argument"]


async def test_a_workdir_that_the_node_cannot_write(cluster, monkeypatch):
    monkeypatch.setattr("asyncrunner.policy.lifecycle.AFTER_FALSE_STARTS", (1,))
    shim = write(cluster.folder / "bin/sbatch", '#!/bin/bash\n/usr/bin/sbatch "$@" && rm -r "$(dirname "${@: -1}")"\n')
    os.chmod(shim, 0o755)
    record = await run_one(cluster.config({"setup": f"PATH={cluster.folder}/bin:$PATH"}))
    assert (column(record, "cause"), "on a shared disk" in record.reason) == (["rejected"], True)


def test_kill_9_then_the_same_line_finishes_every_job_and_runs_no_attempt_twice(cluster):
    write_config(cluster, max_active=12)
    log = cluster.folder / "log"
    command = f'echo "$ASYNCRUNNER_JOB $ASYNCRUNNER_ATTEMPT" >> {log}; {hold_memory(70, seconds=0)}'
    write("jobs.jsonl", "".join(json.dumps({"name": f"j{n}", "command": command}) + "\n" for n in range(40)))
    line = ["run", "jobs.jsonl", "--memory", "50M"]
    for progress in (1, 13, 25, 41, 60):
        with background(*line):
            wait_for(lambda: len(lines_of(log)) >= progress)  # noqa: B023
    cli(*line)
    assert Counter(lines_of(log)) == {f"j{n} {attempt}": 1 for n in range(40) for attempt in (1, 2)}


@pytest.mark.parametrize("tool", ["sbatch", "scontrol"])
def test_kill_9_between_a_call_and_its_answer(cluster, tool):
    folder = cluster.folder
    stall_once = f"[ -e {folder}/called ] || {{ touch {folder}/called; sleep 20; }}"
    shim = f'#!/bin/sh\n/usr/bin/{tool} "$@"\n[ "$1" = show ] || {stall_once}'
    os.chmod(write(folder / "bin" / tool, shim), 0o755)
    write_config(cluster, setup=f"PATH={folder}/bin:$PATH")
    write("jobs.txt", f"echo $ASYNCRUNNER_JOB >> {folder}/log\n" * 3)
    with background("run", "jobs.txt"):
        wait_for((folder / "called").exists)
    cli("run", "jobs.txt")
    assert list(Counter(lines_of(folder / "log")).values()) == [1, 1, 1]
    assert cluster.admin("squeue", "-h", "-t", "pending") == ""
