"""From a Snakemake job's threads and resources to a job's fields."""

import shlex
from typing import Any

from asyncrunner import InputError, Route
from asyncrunner.model.errors import under
from asyncrunner.sbatch import options
from asyncrunner.snakemake.groups import members

LEAST_MEMORY_MB = 200  # for the node's own Snakemake, which a rule's `mem_mb` does not allow for

# The resources of Snakemake's Slurm plug-in, and the option of sbatch that each is.
_SBATCH_OPTIONS = {
    "slurm_partition": "partition",
    "slurm_account": "account",
    **dict.fromkeys(("slurm_cluster", "clusters", "cluster"), "clusters"),
    **dict.fromkeys(("slurm_qos", "qos"), "qos"),
    "constraint": "constraint",
    "gres": "gres",
    "nodes": "nodes",
    "tasks": "ntasks",
    "tasks_per_node": "ntasks-per-node",
    "tasks_per_gpu": "ntasks-per-gpu",
    "cpus_per_gpu": "cpus-per-gpu",
    "mem_mb_per_cpu": "mem-per-cpu",
}
_REPLACED_BY = {
    "memory": ("mem", "mem-per-cpu", "mem-per-gpu"),
    "walltime": ("time",),
    "cores": ("cpus-per-task", "cpus-per-gpu"),
    "gpus": ("gpus",),
    "disk": ("tmp",),
}


def fields_of(job: Any, route: Route) -> dict[str, Any]:
    """`route` is where it would go with no request of its own. Raises InputError."""
    memory, runtime, cores = _amount(job, "mem_mb"), _amount(job, "runtime"), _amount(job, "cpus_per_task")
    disk = _amount(job, "disk_mb") if _is_declared(job, "disk") else None
    if route.request.memory_mb and not _is_declared(job, "mem"):
        memory = None
    fields = {
        "cores": cores or job.threads,
        "memory": memory and f"{max(_in_mib(memory), LEAST_MEMORY_MB)}M",
        "walltime": runtime and f"{runtime}m",
        "disk": disk and f"{_in_mib(disk)}M",
        "gpus": _amount(job, "gpu") or _amount(job, "gpus") or _amount(job, "nvidia_gpu"),
    }
    if route.backend_type in ("slurm", None):  # a resolver is yet to say
        fields["params"] = params = _sbatch_options(job, fields["gpus"])
        fields |= {field: None for field, names in _REPLACED_BY.items() if params.keys() & names}
    return {key: value for key, value in fields.items() if value}


def growing(job: Any, fields: dict[str, Any]) -> list[dict[str, Any]]:
    """For node.py: the resources that follow the attempt, each with the job's request and the rules' amounts."""
    memory, runtime, found = _amount(job, "mem_mb"), _amount(job, "runtime"), []
    asked = memory and (int(fields["memory"][:-1]) if "memory" in fields else _in_mib(memory))
    is_per_core = fields.get("params", {}).keys() & _REPLACED_BY["memory"][1:]
    for name, variable, request in (
        ("mem_mb", "ASYNCRUNNER_MEMORY_MB", not is_per_core and asked),
        ("runtime", "ASYNCRUNNER_WALLTIME_S", runtime and runtime * 60),
    ):
        rules: dict[str, list[int]] = {}
        for member in members(job) if request else ():
            if amount := _amount(member, name):
                rules.setdefault(member.rule.name, []).append(amount)
        found += [{"name": name, "variable": variable, "asked": request, "rules": rules}] if rules else []
    return found


def _sbatch_options(job: Any, gpus: object) -> dict[str, Any]:
    resources = job.resources
    params: dict[str, Any] = {
        option: resources[name] for name, option in _SBATCH_OPTIONS.items() if resources.get(name)
    }
    if model := resources.get("gpu_model"):
        params["gpus"] = f"{model}:{gpus or 1}"
    with under("slurm_extra"):
        extra, left = options.from_words(_words(str(resources.get("slurm_extra") or "")))
        if left:
            raise InputError(f"{left[0]!r} is no option of sbatch; write them as in --qos=long")
    # Slurm's own restarts are off, and the rules rerun what it would have.
    return params | {name: value for name, value in extra.items() if name not in ("requeue", "no-requeue")}


def _words(text: str) -> list[str]:
    """In a profile it often has a second pair of quotes, which keep Snakemake from evaluating it."""
    try:
        words = shlex.split(text)
        return shlex.split(words[0]) if len(words) == 1 and text.strip()[0] in "'\"" else words
    except ValueError:
        raise InputError(f"a quote in {text!r} is not closed; close it") from None


def _amount(job: Any, name: str) -> int | None:
    """None also for what cannot be known until an earlier job of its group has run."""
    value = job.resources.get(name)
    if isinstance(value, str) and value != "<TBD>":
        if not value.isdecimal():
            raise InputError(f"{value!r} is not a number; write a whole one", name)
        value = int(value)
    return value if isinstance(value, int) and value > 0 else None


def _is_declared(job: Any, kind: str) -> bool:
    """Whether the Snakefile or a profile gives `mem` or `disk`. Snakemake's own default for the disk is up to 50 GB."""
    default = job.dag.workflow.resource_settings._parsed_default_resources.get(f"{kind}_mb")
    is_built_in = default.raw is None  # it was not typed
    return not is_built_in or any(member.rule.resources.get(f"{kind}_mb") != default for member in members(job))


def _in_mib(megabytes: int) -> int:
    return -(-megabytes * 10**6 // 2**20)
