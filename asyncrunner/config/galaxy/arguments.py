"""The arguments of Galaxy's rule functions, as far as they can be given without Galaxy."""

import inspect
from collections.abc import Callable, Collection
from copy import deepcopy
from typing import Any

from asyncrunner.config.galaxy import answers
from asyncrunner.model.spec import copy_of
from asyncrunner.model.state import JobState

_GALAXYS_OWN = ("app", "rule_helper", "job_wrapper")
ALIKE_FOR_ALL = (*_GALAXYS_OWN, "referrer", "resource_params", "workflow_resource_params", "workflow_invocation_uuid")
NAMES = ("tool_id", "user_email", "job_id", *ALIKE_FOR_ALL)


def _lacking(what: str) -> AttributeError:
    return AttributeError(f"only Galaxy has `{what}`; decide by `tool_id`, `user_email` or the destination's `params`")


class _Absent:
    """Stands in for an object that only Galaxy has. Functions often name one unused, so only a use is an error."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        raise _lacking(f"{vars(self).get('_name')}.{name}")


class _Tool(str):
    """A tool's name with the attributes of Galaxy's tool, so that it serves our resolvers and Galaxy's alike."""

    def __getattr__(self, name: str) -> Any:
        # A tool shed's ids read host/repos/owner/repository/tool/version.
        parts = self.split("/")
        is_from_shed = len(parts) >= 6 and parts[-5] == "repos"
        short, version = parts[-2:] if is_from_shed else (str(self), None)
        all_ids = [self.lower(), *([self.rpartition("/")[0].lower(), short.lower()] if is_from_shed else [])]
        known = {"id": str(self), "old_id": short, "version": version, "all_ids": all_ids}
        if name not in known:
            raise _lacking(f"tool.{name}")
        return known[name]


class _User(str):
    """A user's name with the attributes of Galaxy's user."""

    def __getattr__(self, name: str) -> str:
        if name not in ("email", "username"):
            raise _lacking(f"user.{name}")
        return str(self)


class _Job:
    """Stands in for Galaxy's job. It has our Job's fields too, since one file may have both kinds of function."""

    def __init__(self, job: JobState) -> None:
        before = job.basis.placement.destination if job.basis else None
        self._spec = copy_of(job.spec)
        self.id = job.name
        self.tool_id = job.spec.tool
        self.user = job.spec.user and _User(job.spec.user)
        self.destination_id = before.name if before else None
        self.destination_params = deepcopy(before.galaxy_params) if before else None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self._spec, name):
            raise _lacking(f"job.{name}")
        return getattr(self._spec, name)


def is_galaxys(function: Callable[..., Any], arguments: Collection[str]) -> bool:
    """Whether it names one of Galaxy's arguments, or its file imports from asyncrunner.galaxy."""
    imported = getattr(inspect.unwrap(function), "__globals__", {}).values()
    homes = (
        each.__name__ if inspect.ismodule(each) else inspect.isclass(each) and each.__module__ for each in imported
    )
    return any(name in NAMES for name in arguments) or any(h in (answers.__name__, "asyncrunner.galaxy") for h in homes)


def argument(name: str, job: JobState, referrer: str, params: dict[str, Any]) -> Any:
    """One of NAMES, or `job`, `tool` or `user`."""
    match name:
        case "job":
            return _Job(job)
        case "job_id":
            return job.name
        case "tool":
            return job.spec.tool and _Tool(job.spec.tool)
        case "tool_id":
            return job.spec.tool
        case "user":
            return job.spec.user and _User(job.spec.user)
        case "user_email":
            return job.spec.user
        case "referrer":
            return answers.JobDestination(id=referrer, runner="dynamic", params=deepcopy(params))
        case "resource_params" | "workflow_resource_params":
            return {}
    return _Absent(name) if name in _GALAXYS_OWN else None
