"""A destination's params, which are submit commands."""

import re
from difflib import get_close_matches
from typing import Any

from asyncrunner.backends.base import Params
from asyncrunner.model.errors import InputError, under
from asyncrunner.model.resources import Resources
from asyncrunner.model.units import parse_size, parse_walltime

_RULES = "add a rule under `resubmit`"
_RESERVED = {
    **dict.fromkeys(("executable", "arguments", "args", "shell", "transfer_executable"), "give the job a `command`"),
    **dict.fromkeys(("environment", "env"), "use `env`"),
    **dict.fromkeys(("initialdir", "initial_dir", "iwd"), "give the job a `cwd`"),
    **dict.fromkeys(("output", "stdout"), "give the job a `stdout`"),
    **dict.fromkeys(("error", "stderr"), "give the job a `stderr`"),
    **dict.fromkeys(("input", "stdin"), "redirect it in the job's `command`"),
    "should_transfer_files": "set `shared_filesystem` on the backend",
    **dict.fromkeys(("max_retries", "retry_until", "success_exit_code", "on_exit_remove", "periodic_release"), _RULES),
    **dict.fromkeys(("retry_request_memory", "retry_request_disk", "+onexitremove"), _RULES),
    **dict.fromkeys(("log", "log_xml", "hold", "queue", "leave_in_queue", "submit_event_notes"), "remove it"),
    **dict.fromkeys(("max_idle", "max_materialize"), "set `max_active` on the backend"),
    **dict.fromkeys(("include", "if", "elif", "else", "endif", "use", "warning"), "remove it"),
    **dict.fromkeys(("+asyncrunnerkey", "+userlogusexml", "+userlog", "+cmd", "+iwd", "+jobstatus"), "remove it"),
}
_SAME_AS = {
    **{f"{mark}request{name}": f"request_{name}" for mark in ("", "+") for name in ("memory", "cpus", "disk", "gpus")},
    "+allowedjobduration": "allowed_job_duration",
}
_RESOURCE_OF = {
    "request_cpus": "cores",
    "request_memory": "memory_mb",
    "request_disk": "disk_mb",
    "request_gpus": "gpus",
    "allowed_job_duration": "walltime_s",
}
# condor_submit takes a misspelt command for a variable, and says nothing. This is not all there are.
_COMMON = (
    *_RESOURCE_OF,
    *("requirements", "rank", "priority", "universe", "getenv", "notification", "notify_user", "batch_name"),
    *("accounting_group", "accounting_group_user", "concurrency_limits", "concurrency_limits_expr", "require_gpus"),
    *("container_image", "docker_image", "allowed_execute_duration", "job_lease_duration", "job_max_vacate_time"),
    *(f"transfer_{what}" for what in ("input", "output", "error", "input_files", "output_files", "output_remaps")),
    *("transfer_input_remaps", "when_to_transfer_output", "stream_input", "stream_output", "stream_error"),
    *(f"{when}_hold{part}" for when in ("periodic", "on_exit") for part in ("", "_reason", "_subcode")),
    *("periodic_remove", "periodic_vacate", "x509userproxy", "use_x509userproxy"),
)


def read_params(params: dict[str, Any], shared_filesystem: bool = False) -> Params:
    options: dict[str, Any] = {}
    amounts: dict[str, int] = {}
    seen: set[str] = set()
    for key, value in params.items():
        with under(key):
            name, text = _command_name(key), command_text(value)
            if name.lower() in seen:
                raise InputError(f"{name} is set twice; remove one")
            if shared_filesystem and re.fullmatch(r"transfer_\w+_(files|remaps)|when_to_transfer_output", name):
                raise InputError("files are transferred only with `shared_filesystem: false` on the backend")
            seen.add(name.lower())
            if name in _RESOURCE_OF:
                amounts[_RESOURCE_OF[name]] = _amount(name, text)
            else:
                options[name] = text
    return Params(options, Resources(**amounts))


def _command_name(key: str) -> str:
    """A job attribute keeps its case, as `+Name`."""
    if not (match := re.fullmatch(r"(\+|my\.)?([a-z_][a-z0-9_]*)", key, re.I | re.A)):
        raise InputError("name a submit command, as in `requirements`, or a job attribute, as in `+Project`")
    name = f"+{match[2]}" if match[1] else match[2].lower()
    name = _SAME_AS.get(name.lower(), name)
    if name.lower() in _RESERVED:
        raise InputError(f"{name} is asyncrunner's to set: {_RESERVED[name.lower()]}")
    if not match[1] and name not in _COMMON and (close := get_close_matches(name, _COMMON, n=1, cutoff=0.9)):
        raise InputError(f"HTCondor would silently ignore this; did you mean {close[0]!r}?")
    return name


def command_text(value: Any) -> str:
    parts = value if isinstance(value, list) else [value]
    if not parts or any(isinstance(part, dict | list | None) for part in parts):
        raise InputError("a command's value is text, a number, true or false, or a list")
    text = ", ".join(str(part).lower() if isinstance(part, bool) else str(part).strip() for part in parts)
    if re.search(r"[\x00-\x08\x0a-\x1f]|\\$", text):
        raise InputError("a submit file cannot take a line break or a final backslash; write it on one line")
    if "$$(" in text:
        raise InputError("a `$$(...)` that cannot be expanded crashes some schedds; read $_CONDOR_MACHINE_AD instead")
    return text


def _amount(name: str, text: str) -> int:
    """In HTCondor's own units where none is given."""
    bare = bool(re.fullmatch(r"[0-9.]+", text))
    if not text[:1].isdecimal() or (name in ("request_cpus", "request_gpus") and not text.isdecimal()):
        raise InputError(f"{text!r} is not a plain amount, so no rule could grow it; write a number")
    if name == "allowed_job_duration":
        return parse_walltime(f"{text}s" if bare else text)
    if name in ("request_memory", "request_disk"):
        return parse_size(text + ("M" if name == "request_memory" else "K") if bare else text)
    return int(text)
