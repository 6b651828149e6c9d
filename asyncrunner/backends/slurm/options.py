"""From a destination's params and an attempt's resources to sbatch's options."""

import math
import re
from collections.abc import Sequence
from typing import Any

from asyncrunner.backends.base import Params
from asyncrunner.model.errors import InputError, under
from asyncrunner.model.resources import Resources
from asyncrunner.model.state import Batch
from asyncrunner.model.units import parse_size, parse_walltime

NAME_PREFIX = "asyncrunner-"
SELF_REQUEUE = "self-requeue"  # a param of ours: the job may call `scontrol requeue`
_TO_THE_SCRIPT = re.compile(r"R?BR?:(?:SIG)?([A-Z0-9]+)(?:@\d+)?", re.I)  # as the value of --signal

LONG_NAME = {
    "A": "account",
    "a": "array",
    "B": "extra-node-info",
    "b": "begin",
    "C": "constraint",
    "c": "cpus-per-task",
    "D": "chdir",
    "d": "dependency",
    "e": "error",
    "F": "nodefile",
    "G": "gpus",
    "H": "hold",
    "i": "input",
    "J": "job-name",
    "k": "no-kill",
    "L": "licenses",
    "M": "clusters",
    "m": "distribution",
    "N": "nodes",
    "n": "ntasks",
    "O": "overcommit",
    "o": "output",
    "p": "partition",
    "Q": "quiet",
    "q": "qos",
    "S": "core-spec",
    "s": "oversubscribe",
    "t": "time",
    "W": "wait",
    "w": "nodelist",
    "x": "exclude",
    "cluster": "clusters",
}
RESERVED = {
    "job-name": "it identifies the batch after a crash; give the job a `name`",
    "output": "give the job a `stdout`",
    "error": "give the job a `stderr`",
    "chdir": "give the job a `cwd`",
    "wrap": "give the job a `command`",
    "array": "list each task as a job, and they are submitted as an array",
    "requeue": "Slurm's own restarts are off; add a rule under `resubmit`, or see `self-requeue`",
    "no-requeue": "it is always set; remove it",
    **dict.fromkeys(
        ("hold", "wait", "parsable", "test-only", "open-mode", "quiet", "help", "usage", "version"), "remove it"
    ),
}
_SWITCHES = (
    "contiguous",
    "exclusive",
    "no-kill",
    "overcommit",
    "oversubscribe",
    "reboot",
    SELF_REQUEUE,
    "spread-job",
    "use-min-nodes",
)
_RESOURCE_OPTIONS = ("mem", "mem-per-cpu", "time", "cpus-per-task", "gpus", "tmp")
_STANDS_FOR = {"mem": "memory_mb", "mem-per-gpu": "memory_mb", "time": "walltime_s", "gpus": "gpus"}


def read_params(params: dict[str, Any]) -> Params:
    options: dict[str, Any] = {}
    for key, value in params.items():
        with under(key):
            name = _option_name(key)
            if name in options:
                raise InputError(f"--{name} is set twice; remove one")
            options[name] = _option_value(name, value)
    options = {name: value for name, value in options.items() if value is not False}

    amounts: dict[str, int] = {}
    for name in _RESOURCE_OPTIONS:
        with under(*[key for key in params if _option_name(key) == name]):
            if name in options and (amount := _amount(name, str(options[name]))) is not None:
                amounts[name] = amount
                del options[name]
    if "mem" in amounts and "mem-per-cpu" in amounts:
        raise InputError("Slurm takes either `mem` or `mem-per-cpu`; remove one")
    request = Resources(
        cores=amounts.get("cpus-per-task"),
        memory_mb=amounts.get("mem"),
        walltime_s=amounts.get("time"),
        disk_mb=amounts.get("tmp"),
        gpus=amounts.get("gpus"),
    )
    stand_for = tuple(field for name, field in _STANDS_FOR.items() if name in options)
    return Params(options, request, amounts.get("mem-per-cpu"), stand_for)


def _option_name(key: str) -> str:
    name = key.lstrip("-")
    name = LONG_NAME.get(name) or LONG_NAME.get(name.lower() if len(name) > 1 else name, name)
    name = name.lower().replace("_", "-")
    if name in ("nativespecification", "native-specification") or not re.fullmatch(r"[a-z][a-z0-9-]+", name):
        raise InputError("name each sbatch option by its long name, as in `params: {partition: main, exclusive: true}`")
    # sbatch also takes any unambiguous beginning of an option's name.
    for option in () if name in _RESOURCE_OPTIONS else (*RESERVED, *_RESOURCE_OPTIONS, "clusters"):
        if option in RESERVED and option.startswith(name):
            raise InputError(f"--{option} is asyncrunner's to set: {RESERVED[option]}")
        if option.startswith(name) and option != name:
            raise InputError(f"write the option's name in full, as in `{option}`")
    return name


def _option_value(name: str, value: Any) -> str | bool:
    if isinstance(value, bool) and name not in (*_RESOURCE_OPTIONS, "clusters"):
        return value
    parts = value if isinstance(value, list) else [value]
    if not parts or any(isinstance(part, dict | list | bool | None) for part in parts):
        raise InputError("an option's value is text, a number or a list; for an option without one, write `true`")
    text = ",".join(map(str, parts))
    if name in _SWITCHES and text.lower() in ("yes", "no"):
        raise InputError(f"sbatch takes no {text!r} for it; write true or false")
    if name == "clusters" and (text.lower() == "all" or not re.fullmatch(r"[\w.-]+(,[\w.-]+)*", text)):
        raise InputError("name each cluster, as in `clusters: [north, south]`")
    if name == "signal" and signals_the_script(text) and not _TO_THE_SCRIPT.fullmatch(text):
        raise InputError("it takes a signal and a number of seconds, as in B:USR1@120")
    return text


def signals_the_script(value: str) -> bool:
    """Whether this value of --signal has `B:`."""
    return bool(re.match("R?BR?:", value, re.I))


def _amount(name: str, text: str) -> int | None:
    """In Slurm's own units where none is given. None for a value that is no amount, such as `--mem=0` (all of it)."""
    if text.lower() in ("0", "unlimited", "infinite") or (name == "gpus" and not text.isdecimal()):
        return None
    if name == "time":
        return parse_walltime(f"{text}m" if text.isdecimal() else text)
    if name in ("mem", "mem-per-cpu", "tmp"):
        return parse_size(f"{text}M" if text.isdecimal() else text)
    if not text.isdecimal():
        raise InputError(f"{text!r} is not a number of cores; write a whole number, as in 4")
    return int(text)


def warning_signal(batch: Batch) -> str | None:
    """The signal that Slurm is to send to the batch's script before its time limit."""
    match = _TO_THE_SCRIPT.fullmatch(str(_signal_option(batch)))
    return match[1].upper() if match else None


def _signal_option(batch: Batch) -> Any:
    """The value of --signal. Without a `walltime`, only Slurm knows when a checkpoint is due."""
    destination = batch.placement.destination
    checkpoint = None if batch.request.walltime_s else destination.checkpoint
    return destination.params.get("signal") or (checkpoint and f"B:{checkpoint.signal}@{min(checkpoint.lead_s, 65535)}")


def excluded(batch: Batch, avoided: Sequence[str]) -> str:
    return ",".join(filter(None, (batch.placement.destination.params.get("exclude"), *avoided)))


def job_name(batch: Batch) -> str:
    """`TOOL.asyncrunner-KEY`. A script keeps its own name, as under sbatch, so only its folder has the key."""
    if batch.title is None:
        return NAME_PREFIX + batch.key
    title = re.sub(r"[\x00-\x1f\x7f]", "_", batch.title)[:100]
    return title if batch.script else f"{title}.{NAME_PREFIX}{batch.key}"


def sbatch_options(batch: Batch, clusters: Sequence[str | None]) -> list[str]:
    destination, request = batch.placement.destination, batch.request
    options = dict(destination.params)
    requeue = "requeue" if options.pop(SELF_REQUEUE, False) else "no-requeue"
    if request.memory_mb:
        for rival in ("mem", "mem-per-cpu", "mem-per-gpu"):
            options.pop(rival, None)
        if destination.memory_per_core_mb:
            options["mem-per-cpu"] = f"{math.ceil(request.memory_mb / (request.cores or 1))}M"
        else:
            options["mem"] = f"{request.memory_mb}M"
    logs = f"{batch.folder.replace('%', '%%')}/{'%a' if batch.size > 1 else 0}"
    ours = {
        "cpus-per-task": request.cores,
        "time": request.walltime_s and math.ceil(request.walltime_s / 60),
        "tmp": request.disk_mb and f"{request.disk_mb}M",
        "gpus": request.gpus,
        "array": batch.size > 1 and f"0-{batch.size - 1}",
        "exclude": excluded(batch, batch.avoided),
        "signal": _signal_option(batch),
        "clusters": ",".join(filter(None, clusters)),
        "job-name": job_name(batch),
        "chdir": batch.folder,
        "output": f"{logs}.out",
        "error": f"{logs}.err",
        "open-mode": "append",  # a site may restart the job all the same
        **dict.fromkeys((requeue, "hold", "parsable"), True),
    }
    options |= {name: value for name, value in ours.items() if value}
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
