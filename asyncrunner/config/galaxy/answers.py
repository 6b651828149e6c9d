"""What Galaxy's rule functions return and raise. They import it from asyncrunner.galaxy."""

from dataclasses import dataclass, field
from typing import Any

from asyncrunner.config import fields
from asyncrunner.config.galaxy.entries import env_and_setup, read_env_entry, read_resubmit
from asyncrunner.model.errors import InputError, NotReady, Refused


@dataclass(kw_only=True)
class JobDestination:
    """A destination in Galaxy's terms, for a rule function to return. It may be changed until it is returned."""

    id: str | None = None
    runner: str | None = None
    params: dict[str, Any] = field(default_factory=dict)
    env: list[dict[str, Any]] = field(default_factory=list)
    resubmit: list[dict[str, Any]] = field(default_factory=list)
    # Accepted, and of no effect.
    tags: list[str] | None = None
    shell: str | None = None
    url: str | None = None
    legacy: bool = False
    converted: bool = False

    # In older versions of Galaxy it was also a dictionary.
    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self, key, value)

    def __contains__(self, key: str) -> bool:
        return key in vars(self)

    def get(self, key: str, default: Any = None) -> Any:
        return vars(self).get(key, default)


class JobMappingException(Refused):
    """Raised by a rule function to fail the job with this message."""

    def __init__(self, failure_message: str) -> None:
        super().__init__(failure_message)
        self.failure_message = failure_message


class JobNotReadyException(NotReady):
    """Raised by a rule function to be asked again later."""

    def __init__(self, job_state: str | None = None, message: str | None = None) -> None:
        super().__init__(message or "")
        self.job_state = job_state
        self.message = message


def as_ours(answer: JobDestination) -> dict[str, Any]:
    """The answer as the keys of an asyncrunner destination, for `read_static`."""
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
