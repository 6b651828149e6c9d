"""`diagnose` and `adopt`, on jobs that were submitted by other means."""

import json
import os

import pytest

from asyncrunner import Runner, StateFolder, UnknownJob, diagnose
from tests.support.helpers import cli, column, evidence, hold_memory, read_log, until, until_state, wait_for, write


def on_slurm(cluster, command, memory_mb):
    options = [f"--mem={memory_mb}", f"--chdir={cluster.folder}", "--wrap", command]
    return cluster.admin("runuser", "-u", cluster.ssh["user"], "--", "sbatch", "--parsable", *options).strip()


def on_htcondor(pool, command, memory_mb):
    os.chmod(program := write(pool.folder / os.urandom(4).hex(), f"#!/bin/sh\n{command}\n"), 0o755)
    description = f"executable={program}\nerror=$(Cluster).err\nrequest_memory={memory_mb}\nqueue\n"
    return pool.admin("condor_submit", "-terse", "-", input=description, cwd=pool.folder).split()[0]


def on_kubernetes(kube, command, memory_mb):
    container = {"name": "theirs", "image": kube.image, "command": ["sh", "-c", command]}
    container["resources"] = {"limits": {"memory": f"{memory_mb}Mi"}}
    template = {"spec": {"restartPolicy": "Never", "terminationGracePeriodSeconds": 1, "containers": [container]}}
    name = f"theirs-{os.urandom(4).hex()}"
    kube.apply(
        apiVersion="batch/v1", kind="Job", metadata={"name": name}, spec={"backoffLimit": 0, "template": template}
    )
    return name


@pytest.mark.parametrize(
    ("fixture", "submit"),
    [("cluster", on_slurm), ("pool", on_htcondor), ("kube", on_kubernetes)],
    ids=["slurm", "htcondor", "kubernetes"],
)
async def test_adopt_watches_and_diagnoses_but_never_resubmits(request, fixture, submit):
    bed = request.getfixturevalue(fixture)
    commands = ["true", f"{bed.hog(200, 100)}; sleep 2", "echo std::bad_alloc >&2; exit 1", "sleep 600"]
    ids = [submit(bed, command, 128) for command in commands]
    config, expected = bed.config(), [("succeeded", None), ("failed", "memory"), ("failed", "memory")]
    async with Runner(config) as runner:
        with pytest.raises(UnknownJob, match="hpc knows no job 999999"):
            await runner.adopt("hpc", [*ids, 999999])
        assert await runner.jobs() == []
        names = [record.name for record in await runner.adopt(bed.name, ids)]
        assert names == [f"hpc-{each}" for each in ids]
    async with Runner(config) as runner:
        records = [await runner.wait(name) for name in names[:3]]
        assert [(record.state, *column(record, "cause")) for record in records] == expected
        assert (column(records[1], "memory_mb"), "bad_alloc" in await read_log(runner, names[2])) == ([128], True)
        assert [record.state for record in await runner.retry(names[1])] == ["failed"]
        assert [record.state for record in await runner.adopt("hpc", ids[0])] == ["succeeded"]
        await until_state(runner, names[3], "running")
    diagnosed = await diagnose("hpc", ids, config)
    assert [(record.state, *column(record, "cause")) for record in diagnosed] == [*expected, ("running", None)]
    assert "bad_alloc" in evidence(diagnosed[2].attempts[0])
    async with StateFolder() as folder:
        assert [record.state for record in await folder.cancel(names[3])] == ["cancelled"]


def test_diagnose_on_a_login_node_with_no_config_also_once_slurm_has_purged_the_jobs(cluster, monkeypatch):
    for name, value in cluster.client_env.items():
        monkeypatch.setenv(name, value)
    folder = cluster.folder / "my | jobs"
    (folder / "logs").mkdir(parents=True)
    script = '#!/bin/sh\n#SBATCH -J "a|b"\n#SBATCH --error=logs/%x-%A_%3a.err # mine\n'
    write(
        folder / "job.sh", f'{script}[ "$SLURM_ARRAY_TASK_ID" = 1 ] || {{ echo No space left on device >&2; exit 1; }}'
    )
    array = cluster.admin("sbatch", "--parsable", "--array=1-2", "job.sh", cwd=folder).strip()
    plain = cluster.admin(
        "sbatch", "--parsable", "--array=4", "--wrap", "grep -e x nope; echo MemoryError; exit 1", cwd=folder
    ).strip()
    hog = on_slurm(cluster, hold_memory(300), 100)
    late = cluster.admin("sbatch", "--parsable", "--wrap", "echo MemoryError; exit 1", "-o", "late", cwd=folder).strip()
    for states in ("pending,running,completing", "all"):
        wait_for(lambda: not cluster.admin("squeue", "-h", "-t", states))  # noqa: B023
        lines = map(json.loads, cli("diagnose", "slurm", "--json", array, f"{plain}_4", hog, late).stdout.splitlines())
        assert [(line["external_id"], line["state"], line["cause"]) for line in lines] == [
            (f"{array}_1", "succeeded", None),
            (f"{array}_2", "failed", "disk"),
            (f"{plain}_4", "failed", "memory"),
            (hog, "failed", "memory"),
            (late, "failed", "memory"),
        ]
    result = cli("diagnose", "slurm", hog, "999999", status=2)
    assert ("ran out of memory at 100M" in result.stdout, "knows no job 999999" in result.stderr) == (True, True)
    assert os.listdir() == ["home"]
    assert "1 failed" in cli("adopt", "slurm", hog, status=1).stdout


async def test_a_whole_htcondor_cluster_in_the_queue_and_in_the_history(pool):
    description = (
        "executable=/bin/sh\narguments=\"-c 'exit $(Process)'\"\nhold=$(Held)\nqueue Held in false false true\n"
    )
    cluster = pool.admin("condor_submit", "-terse", "-", input=description).partition(".")[0]
    await until(lambda: len(pool.jobs()) == 1)
    records = await diagnose("htcondor", cluster, pool.config())
    assert [(r.state, *column(r, "exit_code")) for r in records] == [("succeeded", 0), ("failed", 1), ("queued", None)]


async def test_a_kubernetes_job_fails_of_whichever_container_did(kube):
    commands = {"first": "true", "second": "echo No space left on device; exit 1"}
    containers = [{"name": name, "image": kube.image, "command": ["sh", "-c", line]} for name, line in commands.items()]
    spec = {"backoffLimit": 0, "template": {"spec": {"restartPolicy": "Never", "containers": containers}}}
    kube.apply(apiVersion="batch/v1", kind="Job", metadata={"name": "two"}, spec=spec)
    kube.kubectl("wait", "--for=condition=Failed", "--timeout=100s", "job/two")
    [record] = await diagnose("kubernetes", "job/two", kube.config())
    assert (record.state, column(record, "cause")) == ("failed", ["disk"])
