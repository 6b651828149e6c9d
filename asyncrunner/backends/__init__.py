"""The schedulers, behind one contract (base.py). Each is imported only when it is used."""

from pathlib import Path
from typing import Any

from asyncrunner.backends.base import Backend, Params
from asyncrunner.model.clock import Clock
from asyncrunner.model.errors import InputError
from asyncrunner.model.settings import (
    BackendSettings,
    HtcondorSettings,
    KubernetesSettings,
    LocalSettings,
    SlurmSettings,
)


def create(settings: BackendSettings, state: Path, clock: Clock) -> Backend:
    match settings:
        case LocalSettings():
            from asyncrunner.backends.local.backend import LocalBackend

            return LocalBackend(settings, state)
        case SlurmSettings():
            from asyncrunner.backends.slurm.backend import SlurmBackend

            return SlurmBackend(settings)
        case HtcondorSettings():
            from asyncrunner.backends.htcondor.backend import HtcondorBackend

            return HtcondorBackend(settings)
        case KubernetesSettings():
            from asyncrunner.backends.kubernetes.backend import KubernetesBackend

            return KubernetesBackend(settings, state)


def read_params(settings: BackendSettings, params: dict[str, Any]) -> Params:
    """Check a destination's params, and take out those that set a resource. Raises InputError."""
    match settings:
        case LocalSettings():
            for key in params:
                raise InputError("a local backend has no options; remove `params`", key)
            return Params()
        case SlurmSettings():
            from asyncrunner.backends.slurm import options

            return options.read_params(params)
        case HtcondorSettings():
            from asyncrunner.backends.htcondor import params as htcondor

            return htcondor.read_params(params, settings.shared_filesystem)
        case KubernetesSettings():
            from asyncrunner.backends.kubernetes import params as kubernetes

            return kubernetes.read_params(params)
