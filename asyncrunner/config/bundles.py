"""The `bundle` key of a destination or a job."""

from collections.abc import Mapping
from typing import Any

from asyncrunner.config import fields
from asyncrunner.model.errors import InputError
from asyncrunner.model.resources import Resources, parse_resources
from asyncrunner.model.settings import BackendSettings

_READERS = {key: fields.RESOURCES[key] for key in ("cores", "memory", "walltime")}
_EXAMPLE = "{cores: 8, memory: 4G, walltime: 1h}"


def read_bundle(value: Any) -> dict[str, Any] | bool:
    if isinstance(value, Mapping):
        return fields.read_fields(value, _READERS, _EXAMPLE)
    try:
        return fields.flag(value)
    except InputError:
        raise InputError(f"expected true, false, or the size of each scheduler job, as in {_EXAMPLE}") from None


def compile_bundle(given: dict[str, Any] | bool | None, backend: BackendSettings) -> Resources | None:
    """The bundle's size, or None for no bundles. Amounts that are left unset are chosen later, to fit the jobs."""
    if given is None or given is False:
        return None
    if backend.why_no_bundles:
        raise InputError(f"{backend.why_no_bundles}; leave `bundle` out, or use Slurm or HTCondor", "bundle")
    return parse_resources(**{} if given is True else given)
