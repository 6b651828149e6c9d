"""A job_conf's runner, as one of our backends."""

from pathlib import Path
from typing import Any

from asyncrunner.config.backends import read_backend
from asyncrunner.config.galaxy import kubernetes, slurm
from asyncrunner.config.galaxy.job_conf import JobConf, Runner
from asyncrunner.model.errors import InputError

_SETTINGS = {
    "local": {"workers": "max_active"},
    "kubernetes": {"k8s_namespace": "namespace", "k8s_config_path": "kubeconfig"},
}


def backend_for(conf: JobConf, name: str) -> tuple[dict[str, Any], list[str]]:
    """Its keys, and comments."""
    runner = conf.runners.get(name, Runner(name, {}))
    kind, notes = runner.backend_type, []
    if kind is None:
        kind = _guess({key for each in conf.environments.values() if each.runner == name for key in each.params})
        is_ours = str(runner.load).startswith("asyncrunner.")
        lack = "the sidecar's own config has its backend" if is_ours else f"there is no backend like {runner.load}"
        notes.append(f"NOT CARRIED OVER: {lack}. Its jobs go to this one instead.")
    backend: dict[str, Any] = {"type": kind}
    rest = {key: value for key, value in runner.params.items() if key not in inherited_params(conf, name)}
    for theirs, ours in _SETTINGS.get(runner.backend_type or "", {}).items():
        try:
            read_backend(backend | {ours: (value := rest.pop(theirs, None))}, Path())
        except InputError as error:
            notes.append(f"Left out: {theirs} ({error.problem}).")
        else:
            backend |= {ours: value} if value else {}
    if unused := [key for key in rest if key not in ("load", "workers", "enabled")]:
        notes.append(f"Left out: {', '.join(unused)}.")
    return backend, notes


def inherited_params(conf: JobConf, name: str) -> dict[str, Any]:
    """The runner's settings that for us belong to each of its destinations."""
    params = conf.runners[name].params if name in conf.runners else {}
    return {key: value for key, value in params.items() if key in kubernetes.OF_THE_RUNNER}


def _guess(params: set[str]) -> str:
    """Behind Pulsar, say, the params show which scheduler it is."""
    if params.intersection(slurm.KEYS):
        return "slurm"
    if any(key.removeprefix("submit_") in ("request_memory", "request_cpus") for key in params):
        return "htcondor"
    return "kubernetes" if params & {"requests_memory", "limits_memory"} else "local"
