"""A job_conf's runner, as one of our backends."""

import re
from pathlib import Path
from typing import Any

from asyncrunner.config.backends import read_backend
from asyncrunner.config.galaxy import kubernetes, slurm
from asyncrunner.galaxy.job_conf.contents import JobConf, Runner
from asyncrunner.model.errors import InputError

_SETTINGS = {
    "local": {"workers": "max_active"},
    "kubernetes": {"k8s_namespace": "namespace", "k8s_config_path": "kubeconfig"},
}
_SSH_KEYS = {"shell_hostname": "host", "shell_username": "user", "shell_port": "port", "shell_private_key": "key"}
# Grid Engine, PBS and LSF have no long options, and none has a -p that takes a name.
_SBATCH_OPTION = re.compile(r"(^|\s)(--[a-z]|-p\s+[A-Za-z])")


def backend_for(conf: JobConf, name: str, params: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The backend's keys and comments, for a destination with these params. Raises InputError if none fits."""
    runner = conf.runners.get(name, Runner(name, {}))
    if runner.module == "cli":
        return _backend_of_cli_runner(params)
    kind, notes = runner.backend_type, []
    if runner.module == "drmaa" and not _leads_to_slurm(conf, name):
        raise InputError(
            "nothing shows that its DRMAA runner leads to Slurm; if it does, import a copy of the job_conf that loads "
            "galaxy.jobs.runners.slurm:SlurmJobRunner"
        )
    if kind is None:
        is_ours = str(runner.load).startswith("asyncrunner.")
        lack = "the sidecar's own config has its backend" if is_ours else f"there is no backend like {runner.load}"
        kind = _guess(conf, name)
        if not kind:
            raise InputError(lack)
        notes.append(f"NOT CARRIED OVER: {lack}. Its jobs go to this one instead.")
    backend: dict[str, Any] = {"type": kind}
    rest = {key: value for key, value in runner.params.items() if key not in inherited_params(conf, name)}
    for theirs, ours in _SETTINGS.get(runner.backend_type or "", {}).items():
        value = rest.pop(theirs, None)
        try:
            read_backend(backend | {ours: value}, Path())
        except InputError as error:
            notes.append(f"Left out: {theirs} ({error.problem}).")
        else:
            backend |= {ours: value} if value else {}
    if unused := [key for key in rest if key not in ("load", "workers", "enabled")]:
        notes.append(f"Left out: {', '.join(unused)}.")
    return backend, notes


def _backend_of_cli_runner(params: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Each of its destinations says in `shell_*` params how the scheduler is reached."""
    scheduler = params.get("job_plugin")
    if not scheduler:
        raise InputError("no destination gives it `job_plugin: Slurm`")
    if scheduler != "Slurm":
        raise InputError(f"its job_plugin is {scheduler}, and only Slurm's has a backend")
    shell = params.get("shell_plugin") or "LocalShell"
    if shell == "LocalShell":
        return {"type": "slurm"}, []
    ssh: dict[str, Any] = {"host": "localhost"}
    ssh |= {ours: params[theirs] for theirs, ours in _SSH_KEYS.items() if params.get(theirs)}
    if "@" in str(ssh["host"]):
        user, _, ssh["host"] = str(ssh["host"]).rpartition("@")
        ssh.setdefault("user", user)
    if str(ssh.get("port")).isdecimal():
        ssh["port"] = int(ssh["port"])
    backend = {"type": "slurm", "ssh": ssh}
    read_backend(backend, Path())
    notes = [] if shell in ("SecureShell", "ParamikoShell") else [f"Galaxy's {shell} is replaced by plain SSH."]
    if unused := [key for key in params if key.startswith("shell_") and key not in (*_SSH_KEYS, "shell_plugin")]:
        notes.append(f"Left out: {', '.join(unused)}. The login needs a key, and a host that is in known_hosts.")
    return backend, notes


def inherited_params(conf: JobConf, name: str) -> dict[str, Any]:
    """The runner's settings that for us belong to each of its destinations."""
    params = conf.runners[name].params if name in conf.runners else {}
    return {key: value for key, value in params.items() if key in kubernetes.OF_THE_RUNNER}


def _all_params(conf: JobConf, name: str) -> list[tuple[str, Any]]:
    return [param for each in conf.environments.values() if each.runner == name for param in each.params.items()]


def _leads_to_slurm(conf: JobConf, name: str) -> bool:
    library = conf.runners[name].params.get("drmaa_library_path") if name in conf.runners else None
    specifications = [str(value) for key, value in _all_params(conf, name) if key in slurm.KEYS]
    return "slurm" in str(library).lower() or any(map(_SBATCH_OPTION.search, specifications))


def _guess(conf: JobConf, name: str) -> str | None:
    """Guesses the scheduler from the params, as behind Pulsar. Never local, which would run a cluster's jobs here."""
    keys = {key for key, _ in _all_params(conf, name)}
    if _leads_to_slurm(conf, name):
        return "slurm"
    if any(key.removeprefix("submit_") in ("request_memory", "request_cpus") for key in keys):
        return "htcondor"
    return "kubernetes" if keys & {"requests_memory", "limits_memory"} else None
