from pathlib import Path
from typing import Any

from asyncrunner.backends.base import Backend, Params
from asyncrunner.backends.shell.settings import ShellSettings
from asyncrunner.model.clock import Clock


class HtcondorSettings(ShellSettings, frozen=True, kw_only=True, tag="htcondor"):
    """The config keys of an HTCondor backend."""

    poll: float = 2  # polls read the event log, which costs the schedd nothing
    shared_filesystem: bool = True

    @property
    def why_no_bundles(self) -> str | None:
        why = "a bundle gets its work and leaves its results on a shared disk, and this pool has no `shared_filesystem`"
        return None if self.shared_filesystem else why

    def create(self, state: Path, clock: Clock) -> Backend:
        from asyncrunner.backends.htcondor.backend import HtcondorBackend

        return HtcondorBackend(self, clock)

    def read_params(self, params: dict[str, Any]) -> Params:
        from asyncrunner.backends.htcondor.params import read_params

        return read_params(params, self.shared_filesystem)
