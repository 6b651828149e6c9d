"""Bundles on the real Slurm and HTCondor. The contract tests have what each job must be able to do in one."""

import os
import time
from collections import Counter
from pathlib import Path

import pytest

from asyncrunner import Runner
from tests.support.helpers import (
    cli,
    column,
    evidence,
    hold_memory,
    job,
    lines_of,
    read_log,
    run_all,
    until,
    until_reason,
    write,
)

SIZE = {"cores": 4, "memory": "1G", "walltime": "10m"}


@pytest.fixture(params=["cluster", "pool"])
def bed(request):
    return request.getfixturevalue(request.param)


def tallied(bed, name, then="true", **fields):
    return job(name, command=f"echo {name} $ASYNCRUNNER_ATTEMPT >> {bed.folder}/tally; {then}", **fields)


def tally(bed):
    return Counter(lines_of(bed.folder / "tally"))


def until_go(bed):
    return f"until [ -e {bed.folder}/go ]; do sleep 0.1; done"


async def test_many_jobs_share_a_few_bundles_and_only_a_hog_grows(bed):
    jobs = [tallied(bed, f"j{n}", hold_memory(80) if n % 100 == 50 else "true") for n in range(300)]
    jobs += [tallied(bed, "large", memory="2G"), tallied(bed, "talks", "echo words >&2", after=["j0"])]
    async with Runner(bed.config(bundle=SIZE, memory="64M")) as runner:
        records = {record.name: await runner.wait(record.name) for record in await runner.submit_many(jobs)}
        assert [await read_log(runner, name) for name in ("j0", "talks")] == ["", "words\n"]
    grown = {name: column(record, "memory_mb") for name, record in records.items() if len(record.attempts) > 1}
    assert grown == {name: [64, 128] for name in ("j50", "j150", "j250")}
    assert tally(bed) == Counter(f"{r.name} {a.number}" for r in records.values() for a in r.attempts)
    assert {record.state for record in records.values()} == {"succeeded"}
    assert column(records.pop("large"), "bundle") == [None]
    bundles = {attempt.bundle for record in records.values() for attempt in record.attempts}
    assert None not in bundles and len(bundles) <= 10
    await until(lambda: not bed.jobs())
    await until(lambda: len(list((bed.folder / "jobs").rglob("*"))) < 120)
    assert f"in a bundle, hpc job {records['j0'].attempts[0].bundle}, on" in cli("explain", "j0").stdout


async def test_a_cancelled_bundle_costs_only_the_attempts_that_it_interrupts(bed):
    jobs = [tallied(bed, "done"), *(tallied(bed, f"j{n}", until_go(bed)) for n in range(6))]
    async with Runner(bed.config({"max_active": 1}, bundle=SIZE, resubmit=[], walltime="5m")) as runner:
        await runner.submit_many(jobs)
        await until_reason(runner, "j5", "waiting for room in a bundle")
        assert len(bed.jobs()) == 1
        bed.cancel((await runner.get("j0")).attempts[0].bundle)
        await until(lambda: len(tally(bed)) == 9)
        (bed.folder / "go").touch()
        records = [await runner.wait(each.name) for each in jobs]
    assert [column(record, "cause") for record in records] == [[None], *[["preempted", None]] * 4, [None], [None]]
    assert "its bundle was cancelled" in evidence(records[1].attempts[0])
    assert (column(records[1], "walltime_s"), set(tally(bed).values())) == ([300, 300], {1})


async def test_a_size_is_chosen_that_the_site_can_run_and_a_bundle_is_no_job_to_rescue(bed):
    """Eight such jobs would need more memory than Slurm's node has."""
    async with Runner(bed.config(bundle=True, memory="2G")) as runner:
        await runner.submit(tallied(bed, "j", until_go(bed)))
        await until(lambda: tally(bed))
        async with runner._engine.lend("hpc") as backend:
            others = await backend.foreign.rescue.recent(time.time() - 5, time.time())
        assert not [each for each in others if "asyncrunner-" in (each.name or "")]
        (bed.folder / "go").touch()
        record = await runner.wait("j")
    assert (column(record, "cause"), record.attempts[0].bundle is not None) == ([None], True)


async def test_the_bundle_that_starts_does_all_and_those_in_the_queue_are_removed(cluster):
    config = cluster.config(bundle=SIZE | {"cores": 20})  # of which the node takes one
    jobs = [job(f"j{n}", command="sleep 0.2" if n else until_go(cluster)) for n in range(200)]
    async with Runner(config) as runner:
        await runner.submit_many(jobs)
        records = [await runner.wait(each.name) for each in jobs[1:]]
        await until(lambda: len(cluster.jobs()) == 1)
        (cluster.folder / "go").touch()
        await runner.wait("j0")
    assert len({record.attempts[0].bundle for record in records}) == 1
    await until(lambda: not cluster.jobs())
    assert len(list((cluster.folder / "jobs/queues").glob("*/*.journal"))) == 1


async def test_a_kill_by_the_kernel_grows_only_the_culprit(cluster):
    """`spike` is over its share, and the bundle over its limit, before the supervisor can look."""
    frozen = f"supervisor=$(ps -o ppid= -p $PPID); until [ -e {cluster.folder}/ready ]; do sleep 0.1; done; "
    frozen += "[ $ASYNCRUNNER_ATTEMPT != 1 ] || { kill -STOP $supervisor; trap 'kill -CONT $supervisor' EXIT; }; "
    jobs = [
        job("spike", command=f"{frozen}{hold_memory(300)}", memory="160M"),
        job("bystander", command=f"touch {cluster.folder}/ready; sleep 4", memory="20M"),
    ]
    spike, bystander = await run_all(cluster.config({"max_active": 1}, bundle=SIZE | {"memory": "250M"}), jobs)
    assert (column(spike, "cause"), column(spike, "memory_mb")) == (["memory", None], [160, 320])
    assert column(bystander, "cause") == [None]


async def test_when_the_kernel_s_victim_cannot_be_told_the_suspects_are_rerun_apart(cluster):
    """One of them hides the kill, and exits 0."""
    both_run = f"touch {cluster.folder}/$ASYNCRUNNER_JOB; until [ -e {cluster.folder}/other ]; do sleep 0.1; done"
    jobs = [
        job("hides", command=f"{both_run}; [ $ASYNCRUNNER_ATTEMPT != 1 ] || {hold_memory(300)}; true"),
        job("other", command=f"{both_run}; sleep 3"),
    ]
    records = await run_all(cluster.config({"max_active": 1}, bundle=SIZE | {"memory": "250M"}), jobs)
    for record in records:
        assert (record.attempts[0].cause, record.attempts[1].bundle, record.state) == ("preempted", None, "succeeded")
        assert "the kernel killed a process in its bundle" in evidence(record.attempts[0])


async def test_a_bundle_that_is_short_of_time_strands_no_job(cluster):
    """The first has time for another job only in its first three seconds."""
    jobs = [job("long", command=until_go(cluster)), job("a", command="sleep 4"), job("b", after=["a"])]
    async with Runner(cluster.config(bundle=SIZE | {"walltime": "1m"}, walltime="54s")) as runner:
        await runner.submit_many(jobs)
        await runner.wait("b")
        (cluster.folder / "go").touch()
        assert column(await runner.wait("long"), "cause") == [None]


async def test_the_brake_lets_jobs_finish_that_have_started(cluster):
    config = cluster.config({"max_active": 1}, bundle=SIZE, brake={"share": "50%", "of": 4})
    records = await run_all(config, [job(f"j{n}", command="sleep 0.2; exit 1", tool="t") for n in range(1000)])
    assert {attempt.exit_code for record in records for attempt in record.attempts} == {1, None}


async def test_srun_from_another_file_fails(cluster):
    path = write(cluster.folder / "inner.sh", f"srun touch {cluster.folder}/ran")
    [record] = await run_all(cluster.config(bundle=SIZE), [job(command=["bash", path])])
    assert (record.state, (cluster.folder / "ran").exists()) == ("failed", False), record.reason
    assert "srun" in record.reason


async def test_a_node_without_python_is_named(cluster):
    """Its programs are not to be touched, so bash is made to find others under their names."""
    names = "python3 /usr/bin/python3 python /usr/libexec/platform-python"
    startup = write(cluster.folder / "startup", "".join(f"function {name} {{ false; }}\n" for name in names.split()))
    [record] = await run_all(cluster.config({"setup": f"export BASH_ENV={startup}"}, bundle=True), [job()])
    assert (record.state, column(record, "cause")) == ("failed", ["rejected"])
    assert "node node1 has no Python 3.6 or later" in record.reason


def test_an_array_script_in_bundles(cluster, monkeypatch):
    for name, value in cluster.client_env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("FROM_THE_SHELL", "yes")
    monkeypatch.chdir(cluster.folder)
    write("asyncrunner.yaml", f"backends: {{hpc: {{type: slurm, poll: 500ms, workdir: {os.getcwd()}/jobs}}}}")
    head = "#!/bin/bash\n#SBATCH --array=1-20 --mem=50M -c 2 -o out-%j\n"
    write("a.sh", f"{head}echo $SLURM_ARRAY_TASK_ID $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE $FROM_THE_SHELL\n")
    cli("run", "--bundle", "a.sh")
    assert sorted(path.read_text() for path in Path().glob("out-*")) == sorted(f"{n} 2 50 yes\n" for n in range(1, 21))
    write("b.sh", f"{head.replace('1-20', '1-2')}srun true\n")
    assert "not in bundles: they call srun" in cli("run", "--bundle", "b.sh").stderr
