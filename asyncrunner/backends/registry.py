"""The types of backend. Each has a folder here, whose settings are all that is imported until it is used."""

from pathlib import Path
from typing import Any, Union

import msgspec

from asyncrunner.backends.base import Backend, Params, SchedulerSettings
from asyncrunner.backends.htcondor.settings import HtcondorSettings
from asyncrunner.backends.kubernetes.settings import KubernetesSettings
from asyncrunner.backends.local.settings import LocalSettings
from asyncrunner.backends.slurm.settings import SlurmSettings
from asyncrunner.model.clock import Clock
from asyncrunner.model.errors import StateError
from asyncrunner.model.settings import BackendSettings

_ALL = (LocalSettings, SlurmSettings, HtcondorSettings, KubernetesSettings)

TYPES: dict[str, type[BackendSettings]] = {kind().type_name: kind for kind in _ALL}
DEFAULT: BackendSettings = LocalSettings()  # for a config that names no backend


def create(settings: BackendSettings, state: Path, clock: Clock) -> Backend:
    assert isinstance(settings, SchedulerSettings)
    return settings.create(state, clock)


def read_params(settings: BackendSettings, params: dict[str, Any]) -> Params:
    assert isinstance(settings, SchedulerSettings)
    return settings.read_params(params)


def decode_settings(body: bytes) -> BackendSettings:
    """From the JSON that the store keeps. Raises StateError."""
    try:
        settings: BackendSettings = msgspec.json.decode(body, type=Union[_ALL])  # noqa: UP007
    except msgspec.DecodeError as error:
        raise StateError(f"a backend's stored settings are damaged, or from a later release: {error}") from None
    return settings
