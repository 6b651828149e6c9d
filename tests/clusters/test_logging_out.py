"""The background runner with real Slurm, and its absence with real PostgreSQL."""

import json
import os
import subprocess

from tests.support.helpers import COMMAND, PATIENCE_S, background_runner, cli, lines_of, sidecar, stop, write


def test_cron_resumes_a_chain_though_it_has_no_sbatch_on_its_path(cluster, monkeypatch):
    for name, value in cluster.client_env.items():
        monkeypatch.setenv(name, value)
    backend = {"type": "slurm", "workdir": str(cluster.folder / "jobs"), "poll": "500ms"}
    write("site.yaml", json.dumps({"backends": {"hpc": backend}}))
    first = {"name": "first", "command": "until [ -e go ]; do sleep 0.1; done; echo first >> log"}
    second = {"name": "second", "command": 'echo "second${SLURM_JOB_ID:+ on Slurm}" >> log', "after": ["first"]}
    jobs = write("jobs.yaml", json.dumps([first, second]))
    cli("run", "--detach", "--config", "site.yaml", "--memory", "20M", "--cwd", cluster.folder, jobs)
    stop(background_runner())
    write(cluster.folder / "go", "")
    bare = {"PATH": "/usr/bin:/bin", "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    line = [*COMMAND, "resume", "--state", os.path.abspath(".asyncrunner")]
    output = subprocess.check_output(line, env=bare, cwd="/", text=True, timeout=PATIENCE_S)
    assert "2 jobs, 2 attempts: 2 succeeded." in output
    assert lines_of(cluster.folder / "log") == ["first", "second on Slurm"]


def test_on_postgresql_a_handler_takes_the_place_of_a_background_runner(postgres):
    write("asyncrunner.yaml", json.dumps({"database": postgres.url}))
    assert "start `asyncrunner serve`" in cli("run", "--detach", "--", "true", status=2).stderr
    cli("run", "--notify", "cat > told", "--", "false", status=1)
    assert "1 job, 1 attempt: 1 failed." in lines_of("told")
    with sidecar() as handler:
        cli("run", "--detach", "--name", "k", "--", "until [ -e go ]; do sleep 0.05; done")
        assert "A runner is alive" in cli("resume").stdout
        assert not background_runner()
        handler.terminate()
        handler.wait()
    assert "start `asyncrunner serve`" in cli("resume", status=2).stderr
    write("go", "")
