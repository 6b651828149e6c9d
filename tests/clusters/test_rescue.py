"""`diagnose --since` and `rescue`, on jobs that were submitted by other means."""

import json
import os
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import pytest
from msgspec.structs import replace

from asyncrunner import Job, Runner
from tests.support.helpers import background, cli, cli_json, column, hold_memory, lines_of, wait_for, write

ARRAY = f"""#!/bin/bash
#SBATCH --array=1-20%5 --mem=100M --time=1
#SBATCH --job-name=call --output=logs/%x-%A_%a.log
task=$SLURM_ARRAY_TASK_ID
echo "$task $SLURM_ARRAY_JOB_ID $SLURM_ARRAY_TASK_COUNT $SLURM_ARRAY_TASK_MAX $SLURM_SUBMIT_DIR $1" >>runs
echo "attempt ${{ASYNCRUNNER_ATTEMPT:-1}}"
case $task in
    3 | 7 | 8) {hold_memory(130, 0)} || exit ;;
    2) [ -n "$ASYNCRUNNER_ATTEMPT" ] || sleep 600 ;;
esac
touch "done-$task"
"""
HOG = f'#!/bin/sh\n#SBATCH --mem=100M\necho "$#:$*" >>runs\n{hold_memory(130, 0)}\n'
AWKWARD = '"q"$(id)\\z|%j\'é'


class User:
    """One who types on the login node, or who works over SSH."""

    def __init__(self, cluster, name, over_ssh=False):
        self.cluster, self.folder = cluster, cluster.folder / f"{name} jobs"
        (self.folder / "logs").mkdir(parents=True)
        for folder in (self.folder, self.folder / "logs"):
            folder.chmod(0o777)
        self.login = ["runuser", "-u", cluster.ssh["user"], "--"] if over_ssh else []
        backend = cluster.backend() | ({} if over_ssh else {"ssh": None, "workdir": str(cluster.folder / "own")})
        config = write(f"{name}.yaml", json.dumps({"backends": {"hpc": backend}}))
        self.options = ["--config", config, "--state", name]

    def sbatch(self, *words, **options):
        return self.cluster.admin(*self.login, "sbatch", "--parsable", *words, cwd=self.folder, **options).strip()

    def cli(self, *words, status=0):
        return cli(*words, *self.options, status=status).stdout

    def write(self, name, text):
        return write(self.folder / name, text)


@pytest.fixture
def user(cluster, monkeypatch):
    for name, value in cluster.client_env.items():
        monkeypatch.setenv(name, value)
    return User(cluster, "my")


def until_accounted(cluster, *ids, queue="pending,running,completing"):
    jobs = f"--jobs={','.join(ids * 2)}"
    wait_for(lambda: not cluster.admin("squeue", "-h", "-t", queue, jobs), pause=0.3)
    wait_for(lambda: set(ids) <= set(re.findall(r"(?m)^\d+", ended(cluster, jobs))), pause=0.3)


def ended(cluster, jobs):
    states = cluster.admin("sacct", "-nXP", "-a", "-o", "JobID,State,JobName", jobs)
    # On 22.05, a short job is called `allocation` until the rest of its record has arrived.
    return "" if re.search("PENDING|RUNNING|allocation", states) else states


def test_one_rescue_completes_an_array_here_and_over_ssh_and_unsure_jobs_are_left(cluster, user):
    """Side by side, since Slurm takes half a minute to notice a time limit, and as long to forget a job."""
    since, arrays = ["--since", datetime.now().isoformat(timespec="seconds")], {}
    for each in (user, User(cluster, "remote", over_ssh=True)):
        each.write("call.sbatch", ARRAY)
        arrays[each] = array = each.sbatch("call.sbatch", "it's.csv")
        wait_for(lambda: cluster.admin("squeue", "-h", "-t", "running", "-j", f"{array}_2"), pause=0.2)  # noqa: B023
        cluster.admin("scontrol", "update", f"JobId={array}_2", "EndTime=now+1")
    with ThreadPoolExecutor() as threads:
        others = threads.submit(check_what_is_skipped_or_refused, cluster, User(cluster, "other"))
        list(threads.map(check_rescue, arrays, arrays.values(), [since] * 2))
        others.result()


def check_rescue(each, array, since):
    until_accounted(each.cluster, array)
    summary = "20 jobs, 4 failed: 3 out of memory (call_3 ...), 1 out of time"
    shown = each.cli("diagnose", "slurm", *since)
    if each.login:  # the other user has more jobs
        assert shown.splitlines()[-1].endswith(summary.removeprefix("20"))
    else:
        since = [*since, "--name", "call"]
    assert re.search(rf"{array} +call +20 tasks +16 succeeded, 4 failed\n +{array}_\[3,7-8\] ", shown)
    assert f"call-{array}_7: ran out of memory at 100M" in each.cli("rescue", "slurm", *since, "--dry-run")
    assert not os.path.exists(each.options[-1])

    with background("rescue", "slurm", *since, *each.options) as killed:
        assert any("trying again" in line for line in killed.stdout)
    assert "4 succeeded" in each.cli("rescue", "slurm", *since)

    runs = [f"{task} {array} 20 20 {each.folder} it's.csv" for task in (*range(1, 21), 2, 3, 7, 8)]
    assert Counter(lines_of(each.folder / "runs")) == Counter(runs)
    assert len(list(each.folder.glob("done-*"))) == 20
    first, second = cli_json("explain", f"call-{array}_3", *each.options)["attempts"]
    assert (first["external_id"], first["cause"], second["memory_mb"]) == (f"{array}_3", "memory", 200)
    assert (first["evidence"] != [], second["stdout"]) == (True, f"{each.folder}/logs/call-{array}_3.log")
    for number in (1, 2):
        assert each.cli("logs", f"call-{array}_3", "--attempt", number).startswith(f"attempt {number}\n")

    again = each.cli("rescue", "slurm", array)
    assert (again.splitlines()[0], "rescued before, and has succeeded" in again) == (summary, True)
    assert f"rescued before, as call-{array}_3" in cli("rescue", "slurm", array, *each.options[:2]).stdout
    assert each.cli("diagnose", "slurm", *since[:2], "--json").count('"job_name": "call"') == 20
    assert len(lines_of(each.folder / "runs")) == 24


def check_what_is_skipped_or_refused(cluster, user):
    """Once the controller has forgotten them."""
    paths = {name: user.write(f"{name}.sh", HOG) for name in ("edited", "two", "mended", "queued", "gone", "after")}
    user.write("needs.sh", f'{HOG}echo "$SAMPLE"')
    ids = {name: user.sbatch(f"{name}.sh", name) for name in ("edited", "mended", "queued", "gone", "needs")}
    ids["two"] = user.sbatch("two.sh", "a", "b")
    ids["after"] = user.sbatch(f"--dependency=afterany:{ids['two']}", "-o", "after-%j.log", "after.sh", AWKWARD)
    ids["error"] = user.sbatch("--wrap", "echo 'gzip: unexpected end of file' >&2; exit 1")
    user.write("inner", HOG)
    ids["wrap"] = user.sbatch("--mem=100M", "-J", "wrap it", "--wrap", "sh inner 'one word'")
    ids["unsure"] = user.sbatch("--mem=100M", "--wrap", "sh inner -c 2")
    ids["stdin"] = user.sbatch(input=HOG)
    until_accounted(cluster, *ids.values())
    user.sbatch("--mem=300M", "./mended.sh", "mended")
    user.sbatch("--hold", "queued.sh", "queued")
    until_accounted(cluster, *ids.values(), queue="all")
    user.write("edited.sh", f"{HOG}touch edited")
    os.remove(paths["gone"])
    os.remove(user.folder / "runs")

    assert '1 "gzip: unexpected end of file"' in user.cli("rescue", "slurm", ids["error"])
    plan = cli_json("rescue", "slurm", *ids.values(), "--dry-run", *user.options, status=1)
    assert {each["id"] for each in plan["rescued"]} == {ids["after"], ids["wrap"]}
    reasons = {each["id"]: each["reason"] for each in plan["skipped"]}
    for name, words in {
        "edited": "has changed since it was submitted; --force",
        "two": "may be 2 arguments or fewer",
        "mended": "has since succeeded",
        "queued": "is queued again",
        "gone": "gone.sh is gone",
        "needs": "reads $SAMPLE",
        "error": "no rule retries",
        "unsure": "may be sbatch's or the command's",
        "stdin": "standard input",
    }.items():
        assert words in reasons[ids[name]]
    assert "leave 0" in user.cli("rescue", "slurm", *ids.values(), "--cause", "walltime")

    names = [word for name in ("edited", "two.sh", "aft*", "wrap it") for word in ("--name", name)]
    shown = user.cli("rescue", "slurm", *ids.values(), *names, "--force", "--unquoted")
    assert f"{paths['edited']}, the file as it is now" in shown
    assert sorted(lines_of(user.folder / "runs")) == [f"1:{AWKWARD}", "1:edited", "1:one word", "2:a b"]
    assert (user.folder / "edited").exists()


async def test_slurm_s_own_copy_is_run_and_two_state_folders_do_not_both_run_it(cluster, user):
    with cluster.reconfigured("MinJobAge=10", "MinJobAge=300\nAccountingStoreFlags=job_script"):
        user.write("a.sh", HOG)
        ids = [user.sbatch("a.sh", "a"), user.sbatch("--wrap", "sh a.sh -c 'b c'", "--mem=100M", "-J", "w")]
        stored, contested = user.sbatch(input=HOG), user.sbatch("a.sh", "contested")
        until_accounted(cluster, *ids, stored, contested)
        os.remove(user.folder / "runs")
        user.write("a.sh", HOG.replace("$#", "edited $#"))
        assert "--force runs Slurm's copy" in user.cli("rescue", "slurm", ids[0], status=1)
        assert "as the controller has it" in user.cli("rescue", "slurm", *ids, "--force")
    until_accounted(cluster, stored, queue="all")
    assert "standard input, as accounting has it" in user.cli("rescue", "slurm", stored, "--detach")
    user.cli("wait", f"sbatch-{stored}")
    assert sorted(lines_of(user.folder / "runs")) == ["0:", "1:a", "edited 2:-c b c"]

    job = Job(name="j", command="true", backend="slurm", rescues=contested)
    async with Runner(user.options[1], "one") as one, Runner(user.options[1], "other") as other:
        await one.submit(job), await other.submit(job)
        loser, winner = sorted([await one.wait("j"), await other.wait("j")], key=lambda record: record.state)
    assert (loser.state, column(loser, "cause"), "already been rescued" in loser.reason) == ("paused", ["memory"], True)
    assert (winner.state, column(winner, "cause")) == ("succeeded", ["memory", None])
    async with Runner(user.options[1], "third") as third:
        await third.submit(replace(job, name=f"a-{contested}", backend="hpc"))
        await third.wait(f"a-{contested}")
    shown = cli("rescue", "slurm", contested, *user.options[:2], "--state", "third", status=1).stdout
    assert ("already been rescued" in shown, "retry" in shown) == (True, False)


def test_held_htcondor_jobs_are_removed_and_run_again(pool):
    since = ["--since", datetime.now().isoformat(timespec="seconds")]
    script = f'#!/bin/sh\necho "$#|$1|$2|$GREETING" >&2\n{hold_memory(170, "($ENV{ASYNCRUNNER_ATTEMPT} ? 0 : 100)")}\n'
    os.chmod(write(pool.folder / "fit.sh", f'{script}echo "$2" >"result-$2"'), 0o755)
    common = "executable=fit.sh\narguments=\"'it''s one' $(Cluster)\"\nenvironment=\"GREETING='a b'\"\n"
    common += "error=$(Cluster).err\nrequest_memory=128\n"
    kinds = ("", "should_transfer_files=YES", "input=fit.sh", "periodic_release=HoldReasonCode == 1000")
    plain, sent, fed, released = ids = [
        pool.admin("condor_submit", "-terse", "-", input=f"{common}{kind}\nqueue\n", cwd=pool.folder).split()[0]
        for kind in kinds
    ]
    wait_for(lambda: pool.jobs() == [f"{each} 5" for each in ids], pause=0.3)
    backend = pool.backend(setup=[f"PATH={pool.bin}:$PATH", f"HOME={pool.folder}"])  # its user has none to write in
    backends = {"hpc": backend, "apart": backend | {"shared_filesystem": False}}
    write("asyncrunner.yaml", json.dumps({"backends": backends, "default": "hpc"}))

    assert "4 failed: 4 out of memory (fit.sh_0 ...)" in cli("diagnose", "hpc", *since).stdout
    shown = cli("rescue", "hpc", *since, "--dry-run", status=1).stdout
    assert (f"Would rescue {plain} (fit.sh)" in shown, len(pool.jobs())) == (True, 4)
    for each, words in ((sent, "it transfers files"), (fed, "its standard input"), (released, "its own periodic_rel")):
        assert f"Cannot rescue {each} (fit.sh): {words}" in shown
    with background("rescue", "apart", sent, "--state", sent) as apart:
        assert "1 succeeded" in cli("rescue", "hpc", plain, fed, "--state", plain, status=1).stdout
        assert "1 succeeded" in apart.communicate()[0]
    for each in (plain, sent):
        cluster = each.partition(".")[0]
        attempts = cli_json("explain", f"fit-{each}", "--state", each)["attempts"]
        assert [(a["external_id"] == each, a["cause"], a["memory_mb"]) for a in attempts] == [
            (True, "memory", 128),
            (False, None, 256),
        ]
        assert Path(attempts[1]["stderr"]).read_text() == f"2|it's one|{cluster}|a b\n"
        assert lines_of(pool.folder / f"result-{cluster}") == [cluster]
    wait_for(lambda: pool.jobs() == [f"{fed} 5", f"{released} 5"])
    assert "rescued before" in cli("rescue", "hpc", plain).stdout
