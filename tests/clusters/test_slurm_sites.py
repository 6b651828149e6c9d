"""The real Slurm, with a site's limits, filters, prolog, preemption and login profile."""

import asyncio
import json
import os
from pathlib import Path

import pytest

from asyncrunner import Client, Config, Runner, UnknownJob, diagnose
from tests.support.helpers import (
    FIRST_ATTEMPT_SLEEPS,
    cli,
    column,
    evidence,
    hold_memory,
    job,
    lines_of,
    read_log,
    run_all,
    run_one,
    running_id,
    sidecar,
    until,
    until_problem,
    until_reason,
    until_state,
    write,
)


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setattr("asyncrunner.backends.slurm.pending.NEVER_STARTS", 2)


def with_params(name, **params):
    return job(name, destination={"params": params})


def wrapped(site, script):
    """Backend settings with a script named sbatch first on PATH."""
    os.chmod(write(site.folder / "bin/sbatch", f"#!/bin/bash\n{script}\n"), 0o755)
    return {"setup": f"PATH={site.folder}/bin:$PATH"}


async def until_purged(site):
    await until(lambda: str(site.folder) not in site.admin("squeue", "-h", "-t", "all", "-o", "%Z"))


async def test_our_arrays_are_invisible_and_a_task_can_cancel_itself_alone(slurm_site):
    folder = slurm_site.folder
    script = write(
        folder / "a.sh", f'echo "${{SLURM_ARRAY_TASK_ID:-$1}}" >> {folder}/samples; srun env | grep _ARRAY_.*_ID='
    )
    jobs = [job(f"j{n}", command=f"! bash {script} {n} && until [ -e {folder}/go ]; do sleep 0.1; done") for n in "789"]
    async with Runner(slurm_site.config()) as runner:
        await runner.submit_many([*jobs, job("last", command='scancel "$ASYNCRUNNER_SCHEDULER_ID"; sleep 600')])
        last = await runner.wait("last")
        assert (last.state, last.attempts[0].external_id[-2:]) == ("cancelled", "_3")
        (folder / "go").touch()
        assert [(await runner.wait(each.name)).state for each in jobs] == ["succeeded"] * 3
    assert sorted(lines_of(folder / "samples")) == ["7", "8", "9"]


async def test_sigterm_from_outside_and_from_within(slurm_site):
    ready = slurm_site.folder / "ready"
    jobs = [
        job(command=f"trap 'exit 0' TERM; touch {ready}; sleep 600 & wait"),
        job("tidy", command="trap 'trap \"\" TERM; kill 0' EXIT; sleep 600 &"),
        job("our own status", command="exit 117"),
    ]
    async with Runner(slurm_site.config()) as runner:
        await runner.submit_many(jobs)
        await until(ready.exists)
        slurm_site.admin("scancel", "--batch", "--signal=TERM", await running_id(runner))
        records = [await runner.wait(each.name) for each in jobs]
    assert [(r.state, *column(r, "exit_code")) for r in records] == [
        ("cancelled", 0),
        ("succeeded", 0),
        ("failed", 117),
    ]


async def test_page_cache_does_not_raise_auto(slurm_site):
    command = "dd if=/dev/zero of=big bs=1M count=700 && sleep 3 && rm big"
    config = slurm_site.config({"max_active": 1}, memory="auto", auto={"start": "200M"})
    records = await run_all(config, [job(f"j{n}", tool="writer", command=command) for n in range(3)])
    assert {record.state for record in records} == {"succeeded"}
    assert max(record.attempts[0].memory_mb for record in records) == 200
    if records[0].attempts[0].peak_memory_mb > 100:  # 22.05 leaves the cache out
        assert "# 3 jobs peaked at the memory limit" in cli("report").stdout


async def test_a_prolog_that_fails_on_one_node(slurm_site):
    (broken := slurm_site.conf.with_name("broken-node1")).touch()
    try:
        record = await run_one(slurm_site.config())
    finally:
        broken.unlink()
        slurm_site.testbed("up")
    assert [(a.cause, a.node) for a in record.attempts] == [("node_failure", "node1"), (None, "node2")]
    assert "Prolog error" in evidence(record.attempts[0])
    [seen] = await diagnose("hpc", record.attempts[0].external_id, slurm_site.config())
    assert column(seen, "cause") == ["node_failure"]


async def test_growth_past_a_limit_is_tried_once_at_that_limit(slurm_site):
    limited = {"partition": {"partition": "small"}, "per user": {"qos": "per_user"}, "refusing": {"qos": "denying"}}
    jobs = [
        job(name, command=hold_memory(170, seconds=0), memory="150M", destination={"params": params})
        for name, params in limited.items()
    ]
    for record in await run_all(slurm_site.config(), jobs):
        assert [(a.memory_mb, a.cause) for a in record.attempts] == [(150, "memory"), (300, "rejected"), (200, None)]
    story = cli("explain", "partition").stdout
    assert "try again: memory 150M -> 200M" in story
    assert "the most that the site takes" in story


async def test_jobs_that_would_be_pending_for_ever(slurm_site):
    rule = {"condition": "cause == 'rejected'", "destination": "open"}
    cases = {
        "QOS not permitted": {"params": {"partition": "picky"}},
        "account": {"params": {"partition": "private"}},
        "QOSMaxMemoryPerUser": {"params": {"qos": "per_user"}, "memory": "300M"},
        "PartitionTimeLimit": {"params": {"partition": "small"}, "walltime": "10m"},
    }
    destinations = {name: each | {"resubmit": [rule]} for name, each in cases.items()} | {"open": {}}
    config = Config(backends={"hpc": slurm_site.backend()}, destinations=destinations)
    for record in await run_all(config, [job(name, destination=name) for name in cases]):
        assert column(record, "cause") == ["rejected", None]
        assert record.name in evidence(record.attempts[0])


async def test_a_job_whose_qos_is_taken_from_its_user(slurm_site):
    change = ("sacctmgr", "--immediate", "modify", "user", slurm_site.ssh["user"], "set")
    async with Runner(slurm_site.config(params={"qos": "special", "begin": "now+1hour"})) as runner:
        await runner.submit(job())
        await until_reason(runner, "j", "BeginTime")
        slurm_site.admin(*change, "qos-=special")
        await until(lambda: "special" not in slurm_site.admin("sacctmgr", "-P", "show", "assoc", "format=qos"))
        slurm_site.admin(
            "scontrol", "update", f"job={column(await runner.get('j'), 'external_id')[0]}", "starttime=now+3"
        )
        record = await runner.wait("j")
    slurm_site.admin(*change, "qos+=special")
    assert (column(record, "cause"), "may not use QOS special" in record.reason) == (["rejected"], True)


async def test_a_job_that_only_waits_for_the_user_s_others_is_not_rejected(slurm_site):
    config = slurm_site.config({"reject_after": "3s"}, params={"qos": "per_user"}, memory="150M")
    records = await run_all(config, [job("long", command="sleep 8"), job()])
    assert [column(record, "cause") for record in records] == [[None], [None]]


async def test_refusals_for_good_in_the_words_of_a_passing_limit(slurm_site):
    for name, params in {"no hours left": {"comment": "no hours"}, "MaxSubmitJob": {"qos": "closed"}}.items():
        for record in await run_all(slurm_site.config(), [with_params(f"{name} {n}", **params) for n in range(3)]):
            assert (column(record, "cause"), name in record.reason) == (["rejected"], True)


@pytest.mark.parametrize(
    "script", ['echo "Give a project"; exit 1', 'echo "Give a project" >&2; exit 255', "echo Give a project"]
)
async def test_a_wrapper_that_refuses_in_its_own_words(slurm_site, script):
    record = await run_one(slurm_site.config(wrapped(slurm_site, script)))
    assert (column(record, "cause"), record.reason.endswith(": Give a project")) == (["rejected"], True)


def test_a_denied_release_needs_repair(slurm_site):
    config = {"backends": {"hpc": slurm_site.backend()}, "destinations": {"d": {"params": {"comment": "frozen"}}}}
    write("asyncrunner.yaml", json.dumps(config))
    assert "Access/permission denied" in cli("run", "--name", "j", "--", "true", status=2).stderr
    assert "needs repair" in cli("status").stdout
    cli("cancel", "j")
    assert slurm_site.jobs() == []


async def test_a_workdir_that_is_unwritable_for_a_while(slurm_site):
    config, workdir = slurm_site.config(params={"begin": "now+1hour"}, resubmit=[]), slurm_site.folder / "jobs"
    async with Runner(config) as runner:
        await runner.submit_many(job(f"j{n}", command=f"echo {n} >> {slurm_site.folder}/runs") for n in range(30))
        await until_state(runner, "j0", "queued")
        slurm_site.admin("chmod", "-R", "a-w", workdir)

        async def are(state):
            for line in slurm_site.admin("squeue", "-h", "-o%F %r").splitlines():
                if line.endswith("BeginTime"):
                    slurm_site.admin("scontrol", "update", f"job={line.split()[0]}", "starttime=now")
            return (await runner.counts())[state] == 30

        await until(lambda: are("waiting"))
        await until_problem(runner, "Permission denied")
        slurm_site.admin("chmod", "-R", "u+w", workdir)
        await until(lambda: are("succeeded"))
        assert {len(record.attempts) for record in await runner.jobs()} == {1}
    assert sorted(map(int, lines_of(slurm_site.folder / "runs"))) == list(range(30))


async def test_a_login_profile_s_module_function(slurm_site):
    modules, profile = slurm_site.folder, Path(slurm_site.workdir).with_name("home") / ".bash_profile"
    os.chmod(write(modules / "bwa/bwa", "#!/bin/sh\necho aligned"), 0o755)
    load = f'[ -d {modules}/"$2" ] || {{ echo "no module $2" >&2; return 1; }}; PATH={modules}/$2:$PATH'
    write(profile, f"echo Welcome; module() {{ {load}; }}; cd() {{ echo chatter; }}; sleep 600 &\n")
    try:
        in_a_script = write(modules / "align.sh", "module load bwa && bwa")
        jobs = [job(command="bwa", destination={"setup": "module load bwa"}), job("s", command=["bash", in_a_script])]
        records = await run_all(slurm_site.config(), jobs)
        records += await run_all(slurm_site.config({"setup": "module load bwa"}), [job("inherits", command="bwa")])
        assert [lines_of(record.attempts[0].stdout) for record in records] == [["aligned"]] * 3
        async with Runner(slurm_site.config({"setup": ["module load nosuch", "true"]})) as runner:
            await runner.submit(job("never"))
            await until_problem(runner, "`module load nosuch` failed on 127.0.0.1 (no module nosuch)")
    finally:
        profile.unlink()


async def test_what_the_backend_s_setup_exports_is_obeyed_or_refused(slurm_site):
    setup = ["export SBATCH_ACCOUNT=spare SLURM_CLUSTERS=testbed SQUEUE_PARTITION=small", "test -e nothing"]
    record = await run_one(slurm_site.config({"setup": setup}), command="echo $SLURM_JOB_ACCOUNT")
    assert (lines_of(record.attempts[0].stdout), column(record, "cluster")) == (["spare"], ["testbed"])
    [seen] = await diagnose("hpc", record.attempts[0].external_id, slurm_site.config({"setup": setup}))
    assert (seen.state, seen.attempts[0].stdout) == ("succeeded", record.attempts[0].stdout)
    async with Runner(slurm_site.config({"setup": "export SBATCH_WAIT=1"})) as runner:
        await runner.submit(job("never"))
        await until_problem(runner, "exports SBATCH_WAIT")


async def test_a_sidecar_whose_start_folder_is_removed(slurm_site, tmp_path, monkeypatch):
    for name, value in slurm_site.client_env.items():
        monkeypatch.setenv(name, value)
    config = write("config.yaml", json.dumps({"backends": {"hpc": slurm_site.backend(ssh=None)}}))
    monkeypatch.setenv("ASYNCRUNNER_TOKEN", "t" * 64)
    os.mkdir("start")
    monkeypatch.chdir("start")
    state, log = tmp_path / "state", tmp_path / "log"
    with sidecar("--config", config, "--listen", "127.0.0.1:0", state=state, log=log) as process:
        monkeypatch.chdir(tmp_path)
        os.rmdir("start")
        over_tcp = Client(process.url)
        for name, client, folder in (("socket", Client(state=state), tmp_path), ("tcp", over_tcp, tmp_path / "home")):
            async with client:
                await client.submit(job(name, command="pwd"))
                assert (await client.wait(name)).state == "succeeded"
                assert await read_log(client, name, stream="stdout") == f"{folder}\n"


async def test_diagnose_takes_the_ids_that_sacct_takes(slurm_site):
    folder, config = slurm_site.folder, slurm_site.config()

    def sbatch(*options, command):
        return slurm_site.admin("sbatch", "--parsable", f"--chdir={folder}", *options, f"--wrap={command}").strip()

    array = sbatch("--array=1-3", command="echo $SLURM_JOB_ID > id$SLURM_ARRAY_TASK_ID; exit $SLURM_ARRAY_TASK_ID")
    plain, mixed = sbatch(command="exit 9"), sbatch("-n1", ":", "-n1", command="exit 5")
    await until(lambda: not slurm_site.jobs())
    [own] = lines_of(folder / "id1")
    expected = {
        own: [(f"{array}_1", 1)],
        f"{own}.batch": [(f"{array}_1", 1)],
        f"{plain},{array}_2": [(plain, 9), (f"{array}_2", 2)],
        f"{array}_[1,3]": [(f"{array}_1", 1), (f"{array}_3", 3)],
        f"{array}_3.0": [(f"{array}_3", 3)],
        f"{mixed}+0": [(mixed, 5)],
        mixed: [(mixed, 5)],
    }
    for _ in ("in the queue", "purged"):
        found = await asyncio.gather(*(diagnose("hpc", ids, config) for ids in expected))
        seen = [[(*column(r, "external_id"), *column(r, "exit_code")) for r in records] for records in found]
        assert dict(zip(expected, seen, strict=True)) == expected
        assert column((await diagnose("hpc", f"{mixed}+1", config))[0], "external_id") == [str(int(mixed) + 1)]
        with pytest.raises(UnknownJob):
            await diagnose("hpc", f"{int(plain) - 1}+1", config)
        await until_purged(slurm_site)


def test_check_finds_what_slurm_would_not_run(slurm_site):
    destinations = {
        "fine": {"params": {"partition": "small"}, "memory": "200M", "walltime": "2m"},
        "misspelt": {"params": {"partition": "mian"}},
        "filtered": {"params": {"comment": "no hours"}},
        "huge": {"memory": "999G"},
        "left_pending": {"params": {"partition": "small"}, "walltime": "1h"},
    }
    write("asyncrunner.yaml", json.dumps({"backends": {"hpc": slurm_site.backend()}, "destinations": destinations}))
    problems = json.loads(cli("check", "--connect", "--json", status=2).stdout)["problems"]
    assert [each["message"].partition(":")[0] for each in problems] == [f"destinations.{d}" for d in destinations][1:]
    assert "invalid partition specified: mian" in problems[0]["message"]
    assert (slurm_site.jobs(), os.listdir(slurm_site.folder / "jobs")) == ([], [])


async def test_a_federation_that_runs_the_job_on_a_sibling(slurm_site):
    slurm_site.testbed("sibling")
    manage = ("sacctmgr", "--immediate")
    slurm_site.admin(*manage, "add", "account", "lab", "cluster=sibling")
    slurm_site.admin(*manage, "add", "user", slurm_site.ssh["user"], "account=lab", "cluster=sibling")
    slurm_site.admin(*manage, "add", "federation", "both", "clusters=testbed,sibling")
    await until(lambda: "PersistConnSend/Recv:Yes/Yes Synced:Yes" in slurm_site.admin("scontrol", "show", "federation"))
    slurm_site.admin("scontrol", "update", "nodename=node[1-3]", "state=drain", "reason=test")
    try:
        async with Runner(slurm_site.config(memory="100M")) as runner:
            await runner.submit(job("long", command="sleep 600"))
            await until_state(runner, "long", "running")
            assert [(r.state, *column(r, "node")) for r in await runner.cancel("long")] == [("cancelled", "node9")]
            await runner.submit(job(command=hold_memory(150)))
            record = await runner.wait("j")
        assert [(a.cause, a.node) for a in record.attempts] == [("memory", "node9"), (None, "node9")]
        named = await run_one(slurm_site.config(params={"clusters": ["testbed", "sibling"]}), name="named")
        assert (named.state, column(named, "node")) == ("succeeded", ["node9"])
    finally:
        slurm_site.admin(*manage, "delete", "federation", "both")
        slurm_site.testbed("up")


@pytest.mark.parametrize("site_bed", ["22.05", "24.11"], indirect=True)
async def test_preemption_with_a_grace_time(slurm_site):
    """24.11 says PREEMPTED of all three, also of the one that was left to finish."""
    folder, config = slurm_site.folder, slurm_site.config(params={"partition": "grace"}, resubmit=[])
    ready = f'touch {folder}/"$ASYNCRUNNER_JOB".ready'
    commands = {
        "traps": f"srun bash -c 'trap \"exit 0\" TERM; {ready}; sleep 600 & wait'",
        "dies": f"srun bash -c '{ready}; {FIRST_ATTEMPT_SLEEPS}'",
        "finishes": f"{ready}; until [ -e {folder}/go ]; do sleep 0.1; done",
    }
    states = {"in the queue": "first", "purged": "second"}
    for state in states.values():
        async with Runner(config, state) as runner:
            await runner.submit_many(job(f"{name}-{state}", command=command) for name, command in commands.items())
            await until(lambda: len(list(folder.glob(f"*-{state}.ready"))) == 3)  # noqa: B023
    slurm_site.admin("sbatch", "--partition=urgent", "--cpus-per-task=32", "--output=/dev/null", "--wrap=true")
    await until(
        lambda: (
            slurm_site.admin("squeue", "-h", "-p", "grace", "-O", "PreemptTime").count("T")
            == 2
            == len(slurm_site.jobs()) - 1
        )
    )
    (folder / "go").touch()
    untouched = None if slurm_site.settings["TESTBED_SLURM_SUITE"] == "bookworm" else "preempted"
    for state in states.values():
        async with Runner(config, state) as runner:
            causes = [column(await runner.wait(f"{name}-{state}"), "cause") for name in commands]
        assert causes == [["preempted"], ["preempted"], [untouched]]
        await until_purged(slurm_site)
