import re
from pathlib import Path
from typing import Annotated, Any

from asyncrunner.backends.base import Backend, ClusterSettings, Params
from asyncrunner.model.clock import Clock
from asyncrunner.model.errors import InputError
from asyncrunner.model.settings import LocalPath, TimeOrNever

DEFAULT_REJECT_AFTER = 900


def _check_namespace(name: str) -> None:
    if not re.fullmatch(r"[a-z0-9-]{1,63}", name):
        raise InputError(f"{name!r} is no namespace; its name has only small letters, digits and -")


class KubernetesSettings(ClusterSettings, frozen=True, kw_only=True, tag="kubernetes"):
    """The config keys of a Kubernetes backend."""

    kubeconfig: LocalPath | None = None
    context: str | None = None
    namespace: Annotated[str, _check_namespace] | None = None
    image: str | None = None
    workdir: LocalPath | None = None  # for the logs. Default: inside the state folder
    poll: float = 0.25  # polls read what the watches have brought, and send few requests
    timeout: float = 90
    max_active: int = 1000
    reject_after: TimeOrNever = DEFAULT_REJECT_AFTER

    in_containers = True

    @property
    def address(self) -> str:
        return f"in namespace {self.namespace or '(the default)'} of context {self.context or '(the default)'}"

    @property
    def why_no_bundles(self) -> str:
        return "a bundle gets its work and leaves its results on a shared disk, which Kubernetes does not give us"

    def create(self, state: Path, clock: Clock) -> Backend:
        from asyncrunner.backends.kubernetes.backend import KubernetesBackend

        return KubernetesBackend(self, state, clock)

    def read_params(self, params: dict[str, Any]) -> Params:
        from asyncrunner.backends.kubernetes.params import read_params

        return read_params(params)
