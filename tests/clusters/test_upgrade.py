"""A release is installed from this repository's history, and is killed with jobs in flight. We go on with its state."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.support.beds import ROOT
from tests.support.front_ends import environment
from tests.support.helpers import PATIENCE_S, background, cli, cli_json, lines_of, wait_for, write


@pytest.fixture(scope="session")
def released():
    subprocess.run(["flock", ROOT / "Makefile", "make", "-C", ROOT, "build/release/installed"], check=True)
    return ROOT / "build/release/bin/asyncrunner"


@pytest.mark.parametrize("bed_name", ["machine", "cluster", "pool", "kube"])
def test_jobs_in_flight_go_on_and_none_runs_twice(released, bed_name, request):
    bed = request.getfixturevalue(bed_name)
    runs, waits = bed.folder / "runs", f"until [ -e {bed.folder}/go ]; do sleep 0.1; done"
    commands = {
        "succeeded": "true",
        "failed": "exit 3",
        "running": waits,
        "will fail": f"{waits}; exit 4",
        "will grow": f"{waits}; [ $ASYNCRUNNER_ATTEMPT = 2 ] || {{ echo std::bad_alloc >&2; exit 1; }}",
        "will be cancelled": "sleep 600",
        "waiting": "true",
    }
    jobs = [{"name": name, "command": f"echo {name} >>{runs}; {line}"} for name, line in commands.items()]
    write("jobs.json", json.dumps(jobs))
    backend = bed.backend(max_active=4)
    if "ssh" in backend:
        backend["ssh"] = {key: value for key, value in backend["ssh"].items() if key != "client"}
    config = {"backends": {"hpc": backend}, "destinations": {"d": bed.destination(memory="100M")}}
    write("asyncrunner.yaml", json.dumps(config))
    with subprocess.Popen([released, "run", "jobs.json"], env=environment()) as earlier:
        try:
            wait_for(lambda: len(lines_of(runs)) == 6)
        finally:
            earlier.kill()
    with background("run", "jobs.json") as later:
        wait_for(lambda: f"process {later.pid} " in Path(".asyncrunner/runner.lock").read_text())
        cli("cancel", "will be cancelled")
        wait_for(lambda: "waiting" in lines_of(runs))  # in the slot that this has freed, while the others still run
        (bed.folder / "go").touch()
        assert later.wait(PATIENCE_S) == 1
    records = [cli_json("explain", name) for name in commands]
    assert records.pop(5)["state"] == "cancelled"
    assert [[(each["exit_code"], each["memory_mb"]) for each in record["attempts"]] for record in records] == [
        [(0, 100)],
        [(3, 100)],
        [(0, 100)],
        [(4, 100)],
        [(1, 100), (0, 200)],
        [(0, 100)],
    ]
    assert [record["state"] for record in records] == ["succeeded", "failed"] * 2 + ["succeeded"] * 2
    assert sorted(lines_of(runs)) == sorted([*commands, "will grow"])
    wait_for(lambda: bed_name == "kube" or not bed.jobs())  # Kubernetes keeps ended Jobs, for their logs
