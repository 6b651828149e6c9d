"""How to reach each kind of backend. Stored too, so that jobs can be followed without the config that started them."""

from msgspec import Struct


class SshSettings(Struct, frozen=True, kw_only=True):
    host: str
    port: int | None = None
    user: str | None = None
    key: str | None = None
    known_hosts: str | None = None


class LocalSettings(Struct, frozen=True, kw_only=True, tag="local"):
    workdir: str | None = None  # default: inside the state folder
    poll: float = 0.05
    max_active: int | None = None  # default: the number of cores


class SlurmSettings(Struct, frozen=True, kw_only=True, tag="slurm"):
    ssh: SshSettings | None = None
    workdir: str = "~/.asyncrunner-jobs"
    setup: tuple[str, ...] = ()
    poll: float = 10
    timeout: float = 90  # a stalled slurmdbd takes 45 s to say so
    max_active: int = 5000  # half of Slurm's default MaxJobCount, which all users share
    reject_after: float | None = 3600


class HtcondorSettings(Struct, frozen=True, kw_only=True, tag="htcondor"):
    ssh: SshSettings | None = None
    workdir: str = "~/.asyncrunner-jobs"
    setup: tuple[str, ...] = ()
    poll: float = 2  # of a file, which costs the schedd nothing
    timeout: float = 90
    max_active: int = 5000
    shared_filesystem: bool = True
    reject_after: float | None = 3600


class KubernetesSettings(Struct, frozen=True, kw_only=True, tag="kubernetes"):
    kubeconfig: str | None = None
    context: str | None = None
    namespace: str | None = None
    image: str | None = None
    workdir: str | None = None  # on this machine, for the logs. Default: inside the state folder
    poll: float = 0.25  # of what the watches have brought
    timeout: float = 90
    max_active: int = 1000
    reject_after: float | None = 900


BackendSettings = LocalSettings | SlurmSettings | HtcondorSettings | KubernetesSettings


def is_here(settings: BackendSettings) -> bool:
    """Whether its jobs can run in the folders of this machine."""
    return not isinstance(settings, KubernetesSettings) and getattr(settings, "ssh", None) is None


def address_of(settings: BackendSettings) -> str:
    """In words, where its jobs are to be found."""
    if isinstance(settings, KubernetesSettings):
        return f"in namespace {settings.namespace or '(the default)'} of context {settings.context or '(the default)'}"
    if isinstance(settings, LocalSettings) or (ssh := settings.ssh) is None:
        return "on this machine"
    return f"on {f'{ssh.user}@' if ssh.user else ''}{ssh.host}{f':{ssh.port}' if ssh.port not in (None, 22) else ''}"
