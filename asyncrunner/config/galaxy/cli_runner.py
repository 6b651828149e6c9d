"""How Galaxy's CLI runner reaches a scheduler, which each of its destinations says in `shell_*` params."""

from pathlib import Path
from typing import Any

from asyncrunner.config.backends import read_backend
from asyncrunner.model.errors import InputError

_SSH_KEYS = {"shell_hostname": "host", "shell_username": "user", "shell_port": "port", "shell_private_key": "key"}


def backend_for(params: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Its keys, and comments. Raises InputError if we have no such backend."""
    if not (scheduler := params.get("job_plugin")):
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
    read_backend(backend := {"type": "slurm", "ssh": ssh}, Path())
    notes = [] if shell in ("SecureShell", "ParamikoShell") else [f"Galaxy's {shell} is replaced by plain SSH."]
    if unused := [key for key in params if key.startswith("shell_") and key not in (*_SSH_KEYS, "shell_plugin")]:
        notes.append(f"Left out: {', '.join(unused)}. The login needs a key, and a host that is in known_hosts.")
    return backend, notes
