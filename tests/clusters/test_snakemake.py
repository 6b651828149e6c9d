"""Real Snakemake with our installed wheel."""

import json
import os
import re
import signal
import subprocess
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.front_ends import environment
from tests.support.helpers import background_runner, cli_json, hold_memory, lines_of, stop, wait_for, write

RESTART = ("--rerun-incomplete", "--nolock")


class Workflow:
    def __init__(self, installed, *before, **variables):
        self._line = [
            "env",
            "--default-signal=INT",
            installed / "snakemake",
            "--executor",
            "asyncrunner",
            "--jobs",
            "20",
        ]
        self._line[:0] = before
        self._environment = environment(**variables)

    @contextmanager
    def running(self, *words):
        with (
            open("snakemake.log", "w") as log,
            subprocess.Popen([*self._line, *words], stdout=log, stderr=log, env=self._environment) as process,
        ):
            try:
                yield process
            finally:
                process.kill()

    def finish(self, process, status=0):
        found, log = process.wait(280), Path("snakemake.log").read_text()
        assert found == status and "Traceback" not in log, log
        return log

    def run(self, *words, status=0):
        with self.running(*words) as process:
            return self.finish(process, status)


@pytest.fixture
def on_slurm(installed, cluster):
    write("asyncrunner.yaml", json.dumps({"backends": {"hpc": cluster.backend(ssh=None)}, "learn": False}))
    return Workflow(installed, **cluster.client_env)


@pytest.fixture
def here(installed):
    write("asyncrunner.yaml", "backends: {here: {type: local, max_active: 8}}")
    return Workflow(installed)


def attempts(name, *fields):
    return [tuple(each[field] for field in fields) for each in cli_json("explain", name)["attempts"]]


def test_snakemake_s_own_suite_for_executors(installed, cluster):
    config = write("config.yaml", json.dumps({"backends": {"hpc": cluster.backend(ssh=None)}}))
    write(
        "suite.py",
        f"""
import snakemake.common.tests
from snakemake_executor_plugin_asyncrunner import ExecutorSettings

class TestWorkflows(snakemake.common.tests.TestWorkflowsLocalStorageBase):
    __test__ = True

    def get_executor(self):
        return "asyncrunner"

    def get_executor_settings(self):
        return ExecutorSettings(config={config!r})
""",
    )
    line = [installed / "pytest", "suite.py", "--basetemp", "suite"]
    result = subprocess.run(line, capture_output=True, text=True, env=environment(**cluster.client_env))
    for lock in Path("suite").glob("*/*/.asyncrunner/background.lock"):
        stop(background_runner(lock.parent))
    assert result.returncode == 0 and "2 passed" in result.stdout, result.stdout


RECOVERING = f"""
rule all:
    input: "out/small.txt", "out/large.txt", "kept.txt"

rule align:
    output: "out/{{sample}}.txt"
    threads: 2
    resources: mem_mb=300, runtime=2
    params: heap=lambda wildcards, resources: resources.mem_mb // 2
    shell:
        '''
        echo partial >> {{output}}
        if [ {{wildcards.sample}} = large ] && [ {{resources.mem_mb}} = 300 ]; then {hold_memory(300, 60)}; fi
        echo {{resources.mem_mb}} {{params.heap}} {{resources.runtime}} {{resources.licence}} >> {{output}}
        '''

rule first:
    output: temp("passed.txt")
    group: "pair"
    resources: mem="250MB"
    shell: "echo {{resources.mem_mb}} > {{output}}"

rule second:
    input: "passed.txt"
    output: "kept.txt"
    log: "second.log"
    group: "pair"
    resources: mem_mib=300
    shell:
        '''
        if [ {{resources.mem_mib}} = 300 ]; then echo std::bad_alloc > {{log}}; exit 1; fi
        cp {{input}} {{output}}
        '''
"""


def check_recovers(workflow):
    workflow.run("--set-resources", "align:licence=7", "align:runtime=3")
    assert lines_of("out/small.txt") == ["partial", "300 150 3 7"]
    assert lines_of("out/large.txt") == ["partial", "600 300 3 7"]
    assert lines_of("kept.txt") == ["500"]
    asked = attempts("align.sample=large", "cause", "memory_mb", "walltime_s", "cores")
    assert asked == [("memory", 287, 180, 2), (None, 574, 180, 2)]
    assert attempts("pair", "cause", "memory_mb") == [("memory", 300), (None, 600)]
    assert {each["tool"]: each["jobs"] for each in cli_json("report")["tools"]} == {"align": 2, "pair": 1}
    assert "Nothing to be done" in workflow.run("--set-resources", "align:licence=7")


def test_an_unchanged_snakefile_recovers_on_slurm(on_slurm):
    write("Snakefile", RECOVERING)
    check_recovers(on_slurm)


def test_it_recovers_on_htcondor(installed, pool, monkeypatch):
    """As the pool's user, on the access point."""
    monkeypatch.chdir(pool.folder)
    write("Snakefile", RECOVERING)
    with_a_home = {"d": {"env": {"HOME": str(pool.folder)}}}  # which that account lacks, and Snakemake needs
    write("asyncrunner.yaml", json.dumps({"backends": {"hpc": pool.backend(ssh=None)}, "destinations": with_a_home}))
    check_recovers(Workflow(installed, f"{pool.bin}/as-condor-user", PATH=pool.env["PATH"]))


def test_a_slurm_profile_s_resources_and_a_time_limit_and_a_failed_node(on_slurm, cluster):
    write(
        "Snakefile",
        """
rule all:
    input: "slow.txt", "where.txt"

rule slow:
    output: "slow.txt"
    resources: runtime=1, mem_mb=300
    shell:
        '''
        echo {resources.runtime} | tee -a {output} >> starts
        [ $ASYNCRUNNER_ATTEMPT = 3 ] || sleep 600
        '''

rule where:
    output: "where.txt"
    resources: mem_mb=5, disk_mb=1000, runtime=1, slurm_account="lab"
    shell: "scontrol show job $SLURM_JOB_ID > {output}"
""",
    )
    profile = {"default-resources": {"slurm_partition": "main", "slurm_extra": "'--comment=\"a b\" --nice=3'"}}
    write("profile/config.yaml", json.dumps(profile | {"set-resources": {"where": {"slurm_partition": "small"}}}))
    cluster.admin("sacctmgr", "--immediate", "add", "account", "lab")
    cluster.admin("sacctmgr", "--immediate", "add", "user", "root", "account=lab")
    with on_slurm.running("--profile", "profile") as process:
        wait_for(lambda: lines_of("starts") and "Finished jobid" in Path("snakemake.log").read_text())
        cluster.admin("scontrol", "update", "nodename=node1", "state=down", "reason=test")
        cluster.admin("scontrol", "update", "nodename=node1", "state=resume")
        wait_for(lambda: len(lines_of("starts")) == 2)
        # Slurm looks at time limits only every 30 s, and this one has then passed.
        cluster.admin("scontrol", "update", f"jobid={attempts('slow', 'external_id')[-1][0]}", "timelimit=00:00:01")
        log = on_slurm.finish(process)
    assert attempts("slow", "cause", "walltime_s") == [("node_failure", 60), ("walltime", 60), (None, 120)]
    assert lines_of("slow.txt") == ["2"]
    shown = Path("where.txt").read_text()
    assert all(
        each in shown for each in ("Partition=small", "Comment=a b", "Nice=3", "Account=lab", "MinMemoryNode=200M")
    ), shown
    assert "it is asked for no disk" in log


def test_plain_errors_run_once_and_show_their_cause(here):
    write(
        "Snakefile",
        """
rule all:
    input: "shell.txt", "logged.txt", "python.txt", "forgetful.txt", "grouped.txt", "typo.txt", "it's $HOME;`x` é.ok"

rule shell:
    output: "shell.txt"
    resources: mem_mb=300
    shell: "echo half > {output}; cat no-such-file  # once this was a std::bad_alloc"

rule logged:
    output: "logged.txt"
    log: "logged.log"
    shell: "echo 'error: no reference' > {log}; exit 42"

rule python:
    output: "python.txt"
    run:
        {}["sample"]

rule forgetful:
    output: "forgetful.txt"
    shell: "true"

rule grouped:
    output: "grouped.txt"
    group: "g"
    shell: "cat nor-this"

rule typo:
    output: "typo.txt"
    resources: gpu="two"
    shell: "touch {output}"

rule awkward:
    output: "{name}.ok"
    resources: gpu=2, disk="1GB", runtime="2h"
    run:
        open(output[0], "w").close()
""",
    )
    log = here.run("--keep-going", "--latency-wait", "0", "--default-resources", "other=1", status=1)
    for words in (
        "job shell failed: attempt 1 ended with exit code 1: cat: no-such-file: No such file",
        "exit code 42: error: no reference",
        "evidence: stderr: KeyError: 'sample'",
        "MissingOutputException",
        "cat: nor-this",
        "gpu: 'two' is not a number",
        "asyncrunner explain shell",
    ):
        assert words in log
    assert attempts("shell", "cause") == [("error",)]
    assert [path.name for path in Path().glob("*.ok")] == ["it's $HOME;`x` é.ok"]
    assert not list(Path().glob("*.txt"))
    assert attempts("awkward.name=it's $HOME;`x` é", "gpus", "disk_mb", "walltime_s") == [(2, 954, 7200)]
    assert attempts("python", "memory_mb", "disk_mb") == [(954, None)]


WAITING = """
rule all:
    input: expand("{name}.out", name=["finishes", "runs", "dies", "changes"]), "grouped.end"

rule wait:
    output: "{name}.out"
    params: version=lambda wildcards: config["version"] if wildcards.name == "changes" else 1
    resources: mem_mb=300
    shell:
        '''
        echo partial >> {output}
        echo {wildcards.name} >> starts
        until [ -e go ] || [ -e {wildcards.name}.go ]; do sleep 0.2; done
        if [ {wildcards.name}$ASYNCRUNNER_ATTEMPT = dies1 ]; then kill -9 $PPID; exit; fi
        echo {params.version} >> {output}
        '''

rule begin:
    output: "grouped.begin"
    group: "g"
    shell: "echo begin >> starts; touch {output}"

rule end:
    input: "grouped.begin"
    output: "grouped.end"
    group: "g"
    shell: "echo end >> starts; until [ -e go ]; do sleep 0.2; done; touch {output}"
"""


def test_after_kill_9_the_next_run_takes_up_the_jobs_and_none_runs_twice(on_slurm):
    write("Snakefile", WAITING)
    with on_slurm.running("--config", "version=1"):
        wait_for(lambda: len(lines_of("starts")) == 6)
    stop(background_runner())
    write("finishes.go", ""), write("dies.go", "")
    wait_for(lambda: lines_of("finishes.out") == ["partial", "1"])
    on_slurm.run("--unlock", "--config", "version=2")
    with on_slurm.running("--rerun-incomplete", "--config", "version=2") as process:
        wait_for(lambda: lines_of("starts").count("changes") == 2 or process.poll() is not None)
        write("go", "")
        log = on_slurm.finish(process)
    assert Counter(lines_of("starts")) == {"finishes": 1, "runs": 1, "dies": 2, "changes": 2, "begin": 1, "end": 1}
    assert [lines_of(f"{name}.out") for name in ("finishes", "runs", "dies")] == [["partial", "1"]] * 3
    assert lines_of("changes.out") == ["partial", "2"]
    assert "Taking up asyncrunner job wait.name=runs" in log
    assert not os.listdir(".snakemake/asyncrunner")


def test_what_an_attempt_that_we_judge_failed_has_made_is_never_a_result(on_slurm):
    """Slurm kills a process for memory, the rule goes on, and the node's Snakemake is content."""
    write("asyncrunner.yaml", json.dumps(json.loads(Path("asyncrunner.yaml").read_text()) | {"max_attempts": 1}))
    write(
        "Snakefile",
        f"""
rule careless:
    output: "out.txt"
    resources: mem_mb=300
    shell: "touch started; until [ -e go ]; do sleep 0.2; done; {hold_memory(400)} || true; touch {{output}}"
""",
    )
    with on_slurm.running():
        wait_for(lambda: os.path.exists("started"))
    write("go", "")
    wait_for(lambda: cli_json("explain", "careless")["state"] == "failed", pause=1)
    assert os.path.exists("out.txt")
    assert "IncompleteFilesException" in on_slurm.run("--nolock", status=1)
    assert "ran out of memory" in on_slurm.run(*RESTART, status=1)
    assert not os.path.exists("out.txt")


def test_an_update_is_undone_before_the_next_attempt_and_after_a_failure(here):
    for name in ("killed", "failed", "grouped", "refused"):
        write(f"{name}.db", "before\n")
    write(
        "Snakefile",
        """
rule all:
    input: "killed.db", "new.db", "failed.db", "refused.db", "after"

rule add:
    output: update("{name,killed|new|failed|refused}.db")
    resources: mem_mb=300, gpu=lambda wildcards: "x" if wildcards.name == "refused" else 0
    shell: "echo row >> {output}; [ {wildcards.name} != failed ]; [ $ASYNCRUNNER_ATTEMPT = 2 ] || kill -9 $PPID"

rule first:
    output: update("grouped.db"), protected("protected")
    group: "g"
    shell: "echo row >> grouped.db; touch protected"

rule second:
    input: "grouped.db"
    output: "after"
    group: "g"
    resources: mem_mb=400
    run:
        assert os.stat("protected").st_mode & 0o200, "a retry could not replace it"
        if resources.mem_mb == 400:
            raise MemoryError
        shell("touch after")
""",
    )
    here.run("--forceall", "--keep-going", status=1)
    found = [lines_of(f"{name}.db") for name in ("killed", "new", "grouped", "failed", "refused")]
    assert found == [["before", "row"], ["row"], ["before", "row"], ["before"], ["before"]]
    assert attempts("g", "cause") == [("memory",), (None,)]
    assert not os.stat("protected").st_mode & 0o200


def test_workdir_pipes_retries_and_a_cap_on_resources(here):
    write(
        "Snakefile",
        """
workdir: "sub"

rule all:
    input: "piped", "stubborn"

rule give:
    output: pipe("pipe")
    shell: "echo through > {output}"

rule take:
    input: "pipe"
    output: "piped"
    shell: "cat {input} > {output}"

rule stubborn:
    output: "stubborn"
    retries: 1
    resources: mem_mb=lambda wildcards, attempt: 300 * attempt
    shell: "echo {resources.mem_mb} >> tries; [ {resources.mem_mb} != 300 ]; touch {output}"
""",
    )
    here.run("--resources", "mem_mb=500")
    assert (lines_of("sub/piped"), lines_of("sub/tries")) == (["through"], ["300", "500"])
    assert cli_json("explain", "--state", "sub/.asyncrunner", "give+take")["state"] == "succeeded"
    here.run("piped", "--directory", "other")
    assert lines_of("other/piped") == ["through"]


def test_a_killed_run_s_job_is_not_taken_up_once_anything_has_changed(here):
    text = """
rule all:
    input: "scripted", "renamed", "remade", "grouped"

rule scripted:
    output: "scripted"
    script: "script.py"

rule OLD:
    output: "renamed"
    shell: "echo renamed >> starts; [ {rule} = NEW ] || sleep 600; echo {rule} > {output}"

rule remade:
    output: "remade"
    params: config["value"]
    shell: "echo remade >> starts; until [ -e go ]; do sleep 0.2; done; echo {params} > {output}"

rule grouped:
    output: "grouped"
    group: "g"
    run:
        shell("echo grouped >> starts; until [ -e go ]; do sleep 0.2; done; touch {output}")
"""
    script = 'import os; os.system("echo scripted >> starts; {}; echo {} > scripted")'
    write("Snakefile", text), write("script.py", script.format("sleep 600", "OLD"))
    with here.running("--config", "value=1"):
        wait_for(lambda: len(lines_of("starts")) == 4)
    write("Snakefile", text.replace("rule OLD", "rule NEW")), write("script.py", script.format("true", "NEW"))
    write("go", "")
    wait_for(lambda: cli_json("status")["counts"]["succeeded"] == 2, pause=1)
    here.run("remade", *RESTART, "--executor", "local", "--config", "value=2")
    log = here.run(*RESTART, "--config", "value=1")
    assert [lines_of(name) for name in ("scripted", "renamed", "remade")] == [["NEW"], ["NEW"], ["1"]]
    assert cli_json("explain", "OLD")["state"] == "cancelled"
    assert re.findall(r"Taking up asyncrunner job (\w+)", log) == ["g"]


def test_ctrl_c_cancels_also_what_a_killed_run_has_left(on_slurm, cluster):
    write("Snakefile", 'rule wait:\n    output: "{name}.out"\n    shell: "echo >> starts; sleep 600"')
    with on_slurm.running("a.out", "b.out"):
        wait_for(lambda: len(lines_of("starts")) == 2)
    with on_slurm.running("a.out", "b.out", *RESTART, "--jobs", "1") as process:
        wait_for(lambda: "Taking up" in Path("snakemake.log").read_text())
        process.send_signal(signal.SIGINT)
        on_slurm.finish(process, status=1)
    assert cli_json("status")["counts"]["cancelled"] == 2
    assert not cluster.jobs()


def test_it_refuses_what_it_cannot_do_rightly(installed):
    write("Snakefile", 'rule one:\n    output: "out"\n    shell: "touch {output}"')
    workflow = Workflow(installed)
    assert "add `--asyncrunner-on slurm`" in workflow.run(status=1)
    assert not os.path.exists(".asyncrunner")
    write("elsewhere.yaml", "backends: {hpc: {type: slurm, setup: ['PATH=/usr/lib']}}")
    log = workflow.run("--asyncrunner-config", "elsewhere.yaml", status=1)
    assert "Slurm's commands are not on PATH" in log
    assert not os.path.exists("out")
