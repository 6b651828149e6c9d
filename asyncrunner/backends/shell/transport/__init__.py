"""Running shell scripts where a scheduler's commands are: on this machine, or over SSH."""

from collections.abc import Sequence

from asyncrunner.backends.shell.settings import SshSettings
from asyncrunner.backends.shell.transport.base import Result, Transport
from asyncrunner.backends.shell.transport.direct import DirectTransport
from asyncrunner.model.clock import Clock

__all__ = ["Result", "Transport", "connect"]


def connect(
    ssh: SshSettings | None, setup: Sequence[str], timeout: float, clock: Clock, before_setup: str = ""
) -> Transport:
    """`before_setup` is our own shell, which clears what is inherited. `setup` is the user's."""
    if ssh is None:
        return DirectTransport(setup, timeout, clock, before_setup)
    from asyncrunner.backends.shell.transport.ssh.transport import SshTransport

    return SshTransport(ssh, setup, timeout, clock, before_setup)
