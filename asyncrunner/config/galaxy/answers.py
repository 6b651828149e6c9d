"""A rule function's JobDestination, as one of our destinations."""

from typing import Any

from asyncrunner.config import fields
from asyncrunner.config.galaxy.entries import env_and_setup, read_env_entry, read_resubmit
from asyncrunner.model.errors import InputError
from asyncrunner.model.galaxy import JobDestination


def as_ours(answer: JobDestination) -> dict[str, Any]:
    """For `read_static`."""
    readers = dict.fromkeys(JobDestination.__dataclass_fields__, fields.anything) | {
        "env": fields.list_of(read_env_entry),
        "resubmit": fields.list_of(read_resubmit),
    }
    given = fields.read_fields(vars(answer), readers, "JobDestination(runner='slurm')")
    if given.get("runner") == "dynamic":
        raise InputError("to pass the job on, return the name of a dynamic destination in the config", "runner")
    if "url" in given and "runner" not in given:
        raise InputError("runner URLs are not read; give `runner` and `params`", "url")
    return {
        "name": given.get("id"),
        "backend": given.get("runner"),
        "galaxy_params": given.get("params"),
        "resubmit": [rule.as_ours() for rule in given.get("resubmit", [])],
        **env_and_setup(given.get("env", [])),
    }
