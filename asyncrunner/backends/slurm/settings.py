from pathlib import Path
from typing import Any

from asyncrunner.backends.base import Backend, Params
from asyncrunner.backends.shell.settings import ShellSettings
from asyncrunner.model.clock import Clock


class SlurmSettings(ShellSettings, frozen=True, kw_only=True, tag="slurm"):
    """The config keys of a Slurm backend."""

    def create(self, state: Path, clock: Clock) -> Backend:
        from asyncrunner.backends.slurm.backend import SlurmBackend

        return SlurmBackend(self, clock)

    def read_params(self, params: dict[str, Any]) -> Params:
        from asyncrunner.backends.slurm.options import read_params

        return read_params(params)
