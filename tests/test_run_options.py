"""What `run` and `submit` take with no config, the line with which `run` begins, and scripts."""

import json
import os
from pathlib import Path

import pytest

from tests.support.helpers import background, cli, cli_json, lines_of, sidecar, write

ALIGN = """\
#!/bin/bash
#SBATCH --array=1-8%4
#SBATCH -c 2 --mem=100M
#SBATCH --time=1 -p main
echo "$SLURM_ARRAY_TASK_ID $*" >> log
"""


@pytest.fixture
def sbatch(monkeypatch):
    """It is on PATH, and is not to be called."""
    os.chmod(write("bin/sbatch", "#!/bin/sh\nexit 1\n"), 0o700)
    monkeypatch.setenv("PATH", f"{os.getcwd()}/bin:{os.environ['PATH']}")


def dry_run(*words):
    result = cli("run", "--dry-run", *words)
    assert not os.path.exists(".asyncrunner")
    return result


def test_a_dry_run_shows_each_job_and_where_it_would_go(sbatch):
    write("s.csv", "sample\ns1\n")
    line = ["--each", "s.csv", "--name", "{sample}", "--on", "slurm", "--partition", "main", "--account", "lab"]
    line += ["--mem", "4000", "--time", "2-12", "--param", "exclusive=true", "--param", "qos=long", "--cores", "1"]
    line += ["--scouts", "2", "--brake", "50%/10", "--after", "index", "--outputs", "{sample}.bam"]
    result = dry_run(*line, "--", "bwa {sample}")
    assert (result.stderr, *result.stdout.splitlines()) == (
        "",
        "s.csv: 1 job, 1 core, 3.91G, 2d12h, partition main, account lab, on Slurm here",
        "s1: bwa 's1'",
        "  1 core, 3.91G, 2d12h, exclusive, qos long, partition main, account lab, on Slurm here",
        "  tool s, after index, outputs s1.bam",
        "This was a dry run: nothing was submitted or stored.",
    )
    [shown] = json.loads(dry_run("--json", *line, "--", "bwa {sample}").stdout)["jobs"]
    assert (shown["job"]["scouts"], shown["job"]["brake"]) == ({"jobs": 2}, {"share": 0.5, "of": 10})
    assert shown["routes"][0]["request"] == {"cores": 1, "memory_mb": 4000, "walltime_s": 216_000}


def test_all_the_memory_and_no_time_limit_are_passed_on():
    shown = dry_run("--on", "slurm", "--mem", "0", "--time", "UNLIMITED", "--", "true").stdout
    assert "  mem 0, time 0, on Slurm here" in shown


def test_the_first_line_names_every_place():
    write("route.py", "print('loaded')\ndef route(): pass")
    destinations = "{big: {memory: 8G}, routed: {resolver: 'route.py:route'}}"
    write("asyncrunner.yaml", f"backends: {{pool: {{type: htcondor, ssh: ap}}}}\ndestinations: {destinations}")
    write("j.yaml", "[{command: a, destination: big}, {command: b, destination: routed}]")
    places = "on HTCondor on ap (destination big) or where the resolver of 'routed' says"
    assert dry_run("j.yaml").stdout.startswith(f"j.yaml: 2 jobs, 8G, {places}\n")


def test_under_json_the_first_line_is_on_stderr_and_a_large_file_is_not_read_for_it():
    result = cli("run", "--json", "--memory", "1G", write("j.txt", "true\n" + "# padding\n" * 30_000))
    assert result.stderr.splitlines()[0].endswith("j.txt: by default 1G, on this machine")
    assert json.loads(result.stdout)["counts"]["succeeded"] == 1


def test_a_config_from_a_pipe_is_left_for_the_runner():
    os.mkfifo("config")
    with background("run", "--config", "config", "--", "echo $SET > log") as process:
        Path("config").write_text("destinations: {d: {env: {SET: by the config}}}")
        assert process.wait(30) == 0
    assert lines_of("log") == ["by the config"]


def test_it_warns_of_this_machine_beside_sbatch_unless_that_is_asked_for(sbatch):
    result = cli("run", "--", "true")
    assert result.stdout.startswith("1 job, on this machine\n")
    assert "warning: jobs run on this machine, although sbatch is on PATH; add --on slurm" in result.stderr
    assert cli("run", "--on", "local", "--", "true").stderr == ""


def test_it_warns_of_a_config_in_a_parent_folder(monkeypatch):
    write("asyncrunner.yaml", "")
    os.makedirs("a/b")
    monkeypatch.chdir("a/b")
    assert "a parent folder has a config; add --config ../../asyncrunner.yaml" in dry_run("--", "true").stderr
    assert "parent" not in dry_run("--config", "../../asyncrunner.yaml", "--", "true").stderr


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("--partition main -- true", "would run on this machine, which has no such option; leave it out, or"),
        ("--mem 1G --memory 2G -- true", "give --mem or --memory, not both"),
        ("--time 1h -- true", "--time: '1h' is not a time to sbatch"),
        ("--param qos -- true", "--param takes KEY=VALUE"),
        ("--brake 50 --tool t -- true", "brake.share: '50' is not a share"),
        ("--each s.csv align.sbatch", "--each takes a command after `--`"),
        ("--each s.xlsx -- ls {a}", "save the sheet as CSV"),
        ("align.sbatch --on slrum", "align.sbatch: there is no backend 'slrum'; did you mean 'slurm'?"),
        ("align.sbatch --cores many", "align.sbatch: --cpus-per-task: expected a whole number"),
        ("align.sbatch --config local.yaml", "there is no backend 'slurm' in the config"),
        ("held.sbatch", "held.sbatch: --hold is not supported"),
        ("waits.sbatch --on local", "waits.sbatch: --dependency: the job would run on this machine"),
    ],
)
def test_a_mistake_leaves_no_state_folder(words, complaint):
    write("align.sbatch", ALIGN)
    write("held.sbatch", "#!/bin/sh\n#SBATCH --hold\n")
    write("waits.sbatch", "#!/bin/sh\n#SBATCH -d afterok:123\n")
    write("local.yaml", "backends: {here: {type: local}}")
    assert complaint in cli("run", *words.split(), status=2).stderr
    assert not os.path.exists(".asyncrunner")


def test_a_script_with_directives_goes_to_slurm(sbatch):
    write("align.sbatch", ALIGN + "#SBATCH --mem=1T\n")
    result = dry_run("align.sbatch")
    first = "align.sbatch: 8 tasks (1-8, 4 at once), 2 cores, 100M, 1m, partition main, on Slurm here"
    assert result.stdout.splitlines()[:2] == [first, "align_1: align.sbatch"]
    assert result.stderr.startswith("warning: align.sbatch:6: sbatch ignores this directive")
    assert (
        "2 cores, 500M, 5m, partition big,"
        in dry_run("align.sbatch", *["--mem", "500", "--time", "5", "--partition", "big"]).stdout
    )


def test_memory_takes_the_place_of_a_script_s_memory_per_cpu_and_test_only_is_a_dry_run():
    write("mpi.sh", "#SBATCH -n 4 --mem-per-cpu=1G --test-only\n")
    [shown] = cli_json("run", "mpi.sh", "--memory", "8G")["jobs"]
    assert (shown["job"]["memory"], shown["job"]["params"]) == ("8G", {"ntasks": "4"})


def test_without_slurm_such_a_script_runs_only_when_told_to_run_here(monkeypatch):
    write("align.sbatch", ALIGN)
    write(
        "asyncrunner.yaml", "backends: {here: {type: local}, hpc: {type: slurm, setup: PATH=/nowhere}}\ndefault: here"
    )
    assert "Slurm's commands are not on PATH" in cli("run", "align.sbatch", status=2).stderr
    assert not lines_of("log")
    line = ["run", "--state", "other", "--on", "local", "align.sbatch", "a", "--", "-b"]
    assert "it does not go to Slurm, so these have no effect: --partition" in cli(*line).stderr
    assert "Skipped 8 jobs" in cli(*line).stdout
    assert sorted(lines_of("log")) == [f"{index} a -b" for index in range(1, 9)]


def test_any_script_is_one_job_in_its_own_interpreter():
    write("hello.pl", '#!/usr/bin/env perl\nmy $who = shift;\nprint "hello $who\\n";\n')
    assert cli("run", "hello.pl", "a b").stdout.startswith("hello.pl: 1 job, on this machine\n")
    assert cli("logs", "hello").stdout == "hello a b\n"


def test_submit_a_script_and_wait_for_its_array():
    write("align.sbatch", ALIGN.replace("1-8", "1-3"))
    with sidecar():
        cli("submit", "--name", "other", "--", "false")
        assert (
            "3 tasks. To follow them: asyncrunner wait align" in cli("submit", "--on", "local", "align.sbatch").stdout
        )
        assert [job["name"] for job in cli_json("wait", "align")["jobs"]] == ["align_1", "align_2", "align_3"]
        assert cli_json("wait", "align", "other", status=1)["counts"]["succeeded"] == 3
        assert "no job named 'nobody'" in cli("wait", "align", "nobody", status=2).stderr


def test_a_request_over_the_limit_is_shown_as_it_is_with_a_warning():
    write("asyncrunner.yaml", "destinations: {d: {limits: {memory: 200M}}}")
    result = cli("run", "--dry-run", "--on", "local", "--memory", "1G", "--", "true")
    assert "1 job, 1G" in result.stdout
    assert "memory 1G is over the limit of 200M on destination 'd', so it will be rejected" in result.stderr
