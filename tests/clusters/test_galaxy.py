"""The plug-in in real Galaxy with TPV, on real Slurm over SSH. One story, since each start of Galaxy takes long."""

import json
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tests.support.beds import ROOT
from tests.support.galaxy_site import VERSION, Site, installed_python
from tests.support.helpers import cli_json, hold_memory, lines_of, sidecar, wait_for, write


@pytest.fixture
def cluster(second_cluster):
    return second_cluster


def without_tpv(job_conf):
    """The same sizes as static destinations. An older Galaxy resubmits a job only once through a dynamic one."""
    environments = {
        f"m{size}": {
            "runner": "asyncrunner",
            "nativeSpecification": f"--mem={size} --time=10",
            "embed_metadata_in_job": False,
            "resubmit": [{"condition": "memory_limit_reached", "environment": f"m{2 * size}"}] * (size < 800),
        }
        for size in (100, 200, 400, 800)
    }
    return job_conf | {"execution": {"default": "m100", "environments": environments}}


@pytest.fixture
def galaxy(cluster):
    site = Site(cluster.folder, installed_python())
    for name in ("job_conf.yml", "tpv.yml"):
        example = (ROOT / "examples/galaxy" / name).read_text()
        write(site.folder / name, example.replace("/srv/galaxy", str(site.folder)))
    if VERSION < "26.1":
        write(
            site.folder / "job_conf.yml", json.dumps(without_tpv(YAML(typ="safe").load(site.folder / "job_conf.yml")))
        )
    write("asyncrunner.yaml", json.dumps({"backends": {"hpc": cluster.backend()}}))
    return site


@pytest.mark.timeout(1200)
def test_galaxy_runs_its_jobs_through_the_sidecar(cluster, galaxy):
    state, folder = str(cluster.folder / "asyncrunner"), cluster.folder

    def counted(name, line):
        return galaxy.ask("run", f"echo $GALAXY_MEMORY_MB >> {folder}/{name}; {line}")

    def attempts(name):
        return cli_json("explain", name, "--state", state)["attempts"]

    released = f"until [ -e {folder}/release ]; do sleep 0.2; done"
    with galaxy.running():
        # No sidecar yet.
        grows = counted("grows", f"{hold_memory(280, 1)} && echo green")
        wait_for(lambda: "Jobs wait for it" in Path("galaxy.log").read_text() and galaxy.ask("look", grows)["name"])
        with sidecar(state=state):
            java = "echo 'Exception in thread \"main\" java.lang.OutOfMemoryError: Java heap space' >&2; exit 1"
            heap = counted("heap", java)
            broken = counted("broken", "echo no such sample >&2; exit 3")
            deleted = counted("deleted", "sleep 600")

            done = galaxy.until(grows, "ok")
            assert (done["output"], lines_of(folder / "grows")) == ("green\n", ["100", "200", "400"])
            names = [f"{done['name'].removesuffix('-3')}-{n}" for n in (1, 2, 3)]
            assert [[each["cause"] for each in attempts(name)] for name in names] == [["memory"], ["memory"], [None]]

            assert galaxy.until(broken, "error")["stderr"] == "no such sample\n"
            assert lines_of(folder / "broken") == ["100"]
            failed = galaxy.until(heap, "error")
            assert lines_of(folder / "heap") == ["100", "200", "400", "800"]
            assert "ran out of memory (it had 800M)" in failed["info"]
            assert "Java heap space" in failed["stderr"]

            name = galaxy.until(deleted, "running")["name"]
            galaxy.ask("delete", deleted)
            wait_for(lambda: not cluster.jobs(), pause=0.3)
            wait_for(lambda: attempts(name)[0]["cause"] == "cancelled")

            killed = counted("killed", "sleep 600")
            cluster.cancel(attempts(galaxy.until(killed, "running")["name"])[0]["external_id"])
            assert "cancelled outside Galaxy" in galaxy.until(killed, "error")["info"]

            survivor = counted("survivor", f"{released}; {hold_memory(130, 1)} && echo green")
            forgotten = counted("forgotten", "sleep 600")
            for number in (survivor, forgotten):
                galaxy.until(number, "running")
        # The sidecar is killed, then Galaxy, with a cancellation that it could not pass on.
        galaxy.ask("delete", forgotten)
        galaxy.until(forgotten, "deleted")
    write(folder / "release", "")
    with galaxy.running(), sidecar(state=state):
        assert galaxy.until(survivor, "ok")["output"] == "green\n"
        assert lines_of(folder / "survivor") == ["100", "200"], "TPV's rule has outlived the restart"
        wait_for(lambda: not cluster.jobs(), pause=0.3)
    assert "asyncrunner/galaxy/" not in Path("galaxy.log").read_text(), "a traceback"
