"""From a call of sbatch to jobs. Each option is obeyed here, refused with the reason, or else passed on to Slurm."""

import os
import random
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, TypeVar

from msgspec.structs import replace

from asyncrunner.model.errors import InputError
from asyncrunner.model.handler import SECRET_VARIABLES
from asyncrunner.model.script import Script
from asyncrunner.model.spec import Job
from asyncrunner.sbatch import values
from asyncrunner.sbatch.call import Call
from asyncrunner.sbatch.directives import requeues_itself
from asyncrunner.sbatch.values import Array, Dependency

T = TypeVar("T")

VERSION = "script"  # among a job's labels
ARRAY_ID = "SLURM_ARRAY_JOB_ID"
_NO_TASK = "4294967294"  # what %a is in a job that is no array

_REFUSED = {
    "hold": "asyncrunner releases what it submits; use --begin or --dependency",
    "input": "its standard input is empty; write `exec <FILE` in the script",
    "export-file": "give the variables with --export",
    "uid": "its jobs are your own; run asyncrunner as that user",
    "gid": "its jobs are your own; run asyncrunner with that group",
    "bbf": "Slurm would not see the file's lines; use --bb",
}
_OBEYED = {
    *("array", "chdir", "dependency", "error", "export", "ignore-pbs", "job-name", "open-mode", "output", "wrap"),
    *("requeue", "no-requeue"),  # Slurm's own restarts are off, and the rules rerun what it would have
    *("help", "parsable", "quiet", "test-only", "usage", "verbose", "version", "wait"),  # handled in cli/sbatch.py
}
_RESOURCES: dict[str, tuple[str, Callable[[str], Any]]] = {
    "cpus-per-task": ("cores", str),
    "mem": ("memory", values.size),
    "time": ("walltime", values.walltime),
    "tmp": ("disk", values.size),
    "gpus": ("gpus", lambda text: text if text.isdecimal() else None),
}
OPTION_OF = {key: option for option, (key, _) in _RESOURCES.items()} | {"after": "dependency", "cwd": "chdir"}
_NOT_FOR_JOBS = ("SLURM_", "SLURMD_", *SECRET_VARIABLES)
_SLURM_SETTINGS = ("SLURM_CONF", "SLURM_JWT", "SLURM_MPI_TYPE", "SLURM_TIME_FORMAT")


def new_array_id() -> str:
    """A SLURM_ARRAY_JOB_ID that stays the same over all attempts. It is above Slurm's ids, so it names no job there."""
    return str(random.randrange(10**8, 10**9))


def array_of(call: Call) -> Array | None:
    if call.options.get("array") == "":
        raise InputError("--array lacks its tasks; was a variable empty?", file=call.path)
    array = _read(call, "array", Array.read)
    return replace(array, at_once=1) if array and is_singleton(call) else array  # its tasks share the name


def is_singleton(call: Call) -> bool:
    return _dependency(call).is_singleton


def script_settings(call: Call) -> dict[str, Any]:
    """The arguments of `add_script`, after the text."""
    return {"environment": passed_on(call.environment) if _exports_all(call) else None}


def passed_on(environment: Mapping[str, str]) -> dict[str, str]:
    """The environment without our secrets, and without the variables of a Slurm job that the submitter runs in."""
    return {
        name: value
        for name, value in environment.items()
        if name.startswith(_SLURM_SETTINGS) or not name.startswith(_NOT_FOR_JOBS)
    }


def version_of(call: Call) -> str:
    """A hash of the script's text alone. The script's key also covers the environment, which varies by login."""
    return Script(text=call.text).key


def jobs_of(call: Call, script: str, name: str, array_id: str, fields: Mapping[str, Any]) -> list[Job]:
    """`script` is the stored script's key. `fields` are Job fields, and override the call's. Raises InputError."""
    job, array, dependency = _common(call, script, fields), array_of(call), _dependency(call)
    after = [*dependency.after, *(job.after or ())]
    if array is None:
        after += dependency.corresponding
        return [replace(job, name=name, after=after or None, **_logs(call, "%j", None))]
    env = job.env | {
        ARRAY_ID: array_id,
        "SLURM_ARRAY_TASK_COUNT": str(len(array.indices)),
        "SLURM_ARRAY_TASK_MIN": str(array.indices[0]),
        "SLURM_ARRAY_TASK_MAX": str(array.indices[-1]),
        "SLURM_ARRAY_TASK_STEP": str(array.step),
    }
    tasks = [
        replace(
            job,
            name=f"{name}_{index}",
            array=name,
            at_once=array.at_once,
            after=[*after, *(f"{other}_{index}" for other in dependency.corresponding)] or None,
            env=env | {"SLURM_ARRAY_TASK_ID": str(index)},
            outputs=job.outputs and [path.replace("%a", str(index)) for path in job.outputs],
            **_logs(call, array_id, index),
        )
        for index in array.indices
    ]
    _check_logs_differ(call, tasks[:2])
    if tasks[1:] and (shared := [path for path in job.outputs or () if "%a" not in path]):
        problem = "one task's retry would set aside what the others have written; put %a in its name"
        raise InputError(f"--outputs {shared[0]}: {problem}", file=call.path)
    return tasks


def _common(call: Call, script: str, fields: Mapping[str, Any]) -> Job:
    for option in _REFUSED.keys() & call.options.keys():
        raise InputError(f"--{option} is not supported: {_REFUSED[option]}", file=call.path)
    params: dict[str, Any] = {option: value for option, value in call.options.items() if option not in _OBEYED}
    own: dict[str, Any] = {}
    for option, (key, read) in _RESOURCES.items():
        if (amount := _read(call, option, read)) is not None:
            own[key] = amount
            del params[option]
    for option in params.keys() & {"begin", "deadline"}:
        params[option] = values.moment(params[option], datetime.now())
    if for_slurm := _dependency(call).for_slurm:
        params["dependency"] = ",".join(for_slurm)
    # With --requeue and --signal, a program in the script probably requeues itself, as PyTorch Lightning does.
    if call.is_for_slurm and (requeues_itself(os.fsdecode(call.text)) or {"requeue", "signal"} <= call.options.keys()):
        params["self-requeue"] = True
    if not _exports_all(call):
        params["export"] = "NIL" if call.value("export") == "NIL" else "NONE"
    given = {key: value for key, value in fields.items() if value is not None}
    if call.is_for_slurm and "destination" not in given:
        own["backend"] = "slurm"
    env = _exported(call) | ({"SLURM_JOB_NAME": call.job_name} if call.is_for_slurm else {})
    if mode := _read(call, "open-mode", values.open_mode):
        env["SLURM_OPEN_MODE"] = mode
    own |= {"command": [call.path, *call.arguments], "script": script, "tool": call.name, "cwd": call.value("chdir")}
    joined = {"env": env | given.get("env", {}), "params": params | given.get("params", {}) or None}
    joined["labels"] = given.get("labels", {}) | {VERSION: version_of(call)}
    return Job(**own | given | joined)


def _read(call: Call, option: str, read: Callable[[str], T]) -> T | None:
    try:
        return None if (text := call.value(option)) is None else read(text)
    except InputError as error:
        raise InputError(f"--{option}: {error.problem}", file=call.path) from None


def _dependency(call: Call) -> Dependency:
    return _read(call, "dependency", Dependency.read) or Dependency()


def _exports_all(call: Call) -> bool:
    return "ALL" in (call.value("export") or "ALL").upper().split(",")


def _exported(call: Call) -> dict[str, str]:
    """The variables that --export names, and SLURM_EXPORT_ENV, from which srun reads the option."""
    if (text := call.value("export")) is None or text.upper() == "ALL":
        return {}
    variables = {"SLURM_EXPORT_ENV": text}
    for name, has_value, value in (part.partition("=") for part in values.export_parts(text)):
        if has_value or name in call.environment:
            variables[name] = value if has_value else call.environment[name]
    return variables


def _logs(call: Call, array_id: str, index: int | None) -> dict[str, Any]:
    if not call.is_for_slurm:
        return {}
    known = {"A": array_id, "a": _NO_TASK if index is None else str(index), "b": str((index or 0) % 10)}
    known |= {"j": "%j", "J": "%j", "N": "%N", "u": "%u", "x": call.job_name, "n": "0", "t": "0", "s": "batch"}
    out = call.value("output") or ("slurm-%j.out" if index is None else "slurm-%A_%a.out")
    patterns = {"stdout": out, "stderr": call.value("error") or out}
    return {key: values.log_name("/dev/null" if each == "none" else each, known) for key, each in patterns.items()}


def _check_logs_differ(call: Call, tasks: Sequence[Job]) -> None:
    for option, (first, *others) in (("output", [t.stdout for t in tasks]), ("error", [t.stderr for t in tasks])):
        if first and first in others and not first.startswith("/dev/") and not values.has_job_id(first):
            problem = "all tasks would write to this one file, so none could be diagnosed; put %a in its name"
            raise InputError(f"--{option}={call.value(option)}: {problem}", file=call.path)
