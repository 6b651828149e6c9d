"""`galaxy_params`, and a `backend` that is named as Galaxy names its runner."""

import pytest

from asyncrunner import Config, InputError, Resources
from asyncrunner.backends.htcondor.settings import HtcondorSettings
from asyncrunner.backends.slurm.settings import SlurmSettings
from asyncrunner.config.config import routing_of
from asyncrunner.config.galaxy.params import translate

BACKENDS = {
    "hpc": {"type": "slurm"},
    "pool": {"type": "htcondor"},
    "cloud": {"type": "kubernetes"},
    "here": {"type": "local"},
}


def destination(runner, params, backends=BACKENDS, **more):
    config = Config(backends=backends, destinations={"d": {"backend": runner, "galaxy_params": params, **more}})
    return routing_of(config).destinations["d"].placement().destination


@pytest.mark.parametrize(
    ("line", "amounts", "options"),
    [
        (
            "--nodes=1 --ntasks=4 --mem=15565 --time=24:00:00 --partition=main",
            {"cores": 4, "memory_mb": 15565, "walltime_s": 86400},
            {"nodes": "1", "partition": "main"},
        ),
        ("-n2 -c 3 -t 90 -pmain --mem 4G", {"cores": 6, "memory_mb": 4096, "walltime_s": 5400}, {"partition": "main"}),
        ("-N 2 -n 8 --exclusive -t 1-12", {"walltime_s": 129600}, {"nodes": "2", "ntasks": "8", "exclusive": True}),
        ("--time=2:00 --mem=1G --mem=2G", {"walltime_s": 7200, "memory_mb": 2048}, {}),
        ("--comment='a b; $(c)' -C \"x|y\" --mem=0", {}, {"comment": "a b; $(c)", "constraint": "x|y", "mem": "0"}),
        ("-J mine --output=o --requeue -H --signal=B:USR1 --time=48:0:0", {"walltime_s": 172800}, {}),
        ("--signal=b:USR1", {}, {}),
    ],
)
def test_a_native_specification(line, amounts, options):
    found = destination("drmaa", {"nativeSpecification": line, "native_specification": "--mem=1", "tmp_dir": True})
    assert (found.backend, found.request, found.params) == ("hpc", Resources(**amounts), options)


def test_memory_for_each_core_from_pulsar():
    found = destination("slurm", {"submit_native_specification": "--ntasks=4 --mem-per-cpu=7680"})
    assert (found.request, found.memory_per_core_mb) == (Resources(cores=4), 7680)


def test_submit_keys():
    theirs = {"Request_Memory": "4.0G", "submit_request_cpus": 4.0, "request_walltime": "3600", "+Group": '"g"'}
    galaxys = {"docker_enabled": True, "tmp_dir": "$(mktemp)", "__resubmit_delay_seconds": "3", "SCALING_FACTOR": "2"}
    found = destination("condor", theirs | galaxys | {"container": [{"type": "docker"}], "log": "x", "rank": None})
    assert (found.request, found.params) == (Resources(cores=4, memory_mb=4096, walltime_s=3600), {"+Group": '"g"'})
    assert destination("condor", {"request_memory": 1536.0}).request.memory_mb == 1536


def test_an_expression_is_left_to_htcondor():
    found = destination("htcondor", {"request_memory": "1024 * $(scaling_factor)", "SCALING_FACTOR": 2})
    assert found.request == Resources()
    assert found.params == {"request_memory": "1024 * $(scaling_factor)", "scaling_factor": "2"}


def test_kubernetes():
    amounts = {"requests_memory": "500m", "limits_memory": "4G", "requests_cpu": 2, "limits_cpu": "2.5"}
    image = {"docker_owner_override": "lab", "docker_image_override": "bwa", "docker_tag_override": "1.10"}
    pod = {"k8s_node_selector": "disk: ssd", "k8s_run_as_user_id": "0", "k8s_fs_group_id": "$gid", "max_pod_retries": 3}
    found = destination("k8s", amounts | image | pod)
    assert found.request == Resources(cores=2, memory_mb=3815)
    assert found.params == {
        "pod": {"nodeSelector": {"disk": "ssd"}, "securityContext": {"runAsUser": 0}},
        "container": {"image": "lab/bwa:1.10", "resources": {"requests": {}, "limits": {"cpu": "2.5"}}},
    }


def test_a_local_backend_takes_none():
    found = destination("local", {"local_slots": 4, "nativeSpecification": "--mem=4G"})
    assert (found.backend, found.request, found.params) == ("here", Resources(), {})


def test_it_says_what_it_left_out():
    assert set(translate(SlurmSettings(), {"native_specification": "-J a -p b", "x": 1}).left_out) == {
        "--job-name",
        "x",
    }
    assert "`resubmit`" in translate(HtcondorSettings(), {"max_retries": 3}).left_out["max_retries"]


@pytest.mark.parametrize(
    ("runner", "params", "words"),
    [
        ("slurm", {"nativeSpecification": "-l h_vmem=4G"}, "nativeSpecification: '-l' is no option of sbatch"),
        ("slurm", {"nativeSpecification": "--comment='a"}, "unclosed quote"),
        ("slurm", {"nativeSpecification": "--mem=lots"}, "nativeSpecification.mem: 'lots' is not a size"),
        ("condor", {"request_memory": "4 gallons"}, "galaxy_params.request_memory: '4 gallons' is not a size"),
        ("condor", {"request_memory": "1 +\nqueue 9"}, "line break"),
        ("condor", {"request_walltime": "soon"}, "is not a time"),
        ("k8s", {"limits_memory": "4GB"}, "as in 4Gi"),
        ("k8s", {"k8s_affinity": "[a"}, "k8s_affinity: this is not YAML"),
        ("pbs", {}, "there is no backend 'pbs'"),
    ],
)
def test_what_the_scheduler_could_not_take_is_refused(runner, params, words):
    with pytest.raises(InputError, match=words):
        destination(runner, params)


def test_a_name_comes_before_a_type_and_a_type_must_be_unique():
    two = {"a": {"type": "slurm"}, "slurm": {"type": "slurm"}}
    assert destination("slurm", {}, two).backend == "slurm"
    with pytest.raises(InputError, match="several backends are of type slurm; use one of: a, slurm"):
        destination("drmaa", {}, two)
