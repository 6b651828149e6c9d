from pathlib import Path
from typing import Any

from asyncrunner.backends.base import Backend, Params, SchedulerSettings
from asyncrunner.model.clock import Clock
from asyncrunner.model.errors import InputError
from asyncrunner.model.settings import LocalPath


class LocalSettings(SchedulerSettings, frozen=True, kw_only=True, tag="local"):
    """The config keys of a local backend."""

    workdir: LocalPath | None = None  # default: inside the state folder
    poll: float = 0.05
    max_active: int | None = None  # by default, jobs are counted by their cores and memory

    @property
    def why_no_bundles(self) -> str:
        return "jobs on this machine need no bundles, since one supervisor runs them all"

    def create(self, state: Path, clock: Clock) -> Backend:
        from asyncrunner.backends.local.backend import LocalBackend

        return LocalBackend(self, state, clock)

    def read_params(self, params: dict[str, Any]) -> Params:
        for key in params:
            raise InputError(
                "a local backend has no options; remove `params`, or use a scheduler, "
                "as with `backends: {hpc: {type: slurm}}`",
                key,
            )
        return Params()
