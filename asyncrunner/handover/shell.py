"""The folder, environment and umask of a command, saved for a runner that starts later."""

import os
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from asyncrunner.model.handler import SECRET_VARIABLES

_CREDENTIALS = ("SSH_AUTH_SOCK", "KRB5CCNAME", "SLURM_JWT")  # these expire, so the current login's are used
_NOT_COMPARED = (*_CREDENTIALS, "_", "*PWD", "SHLVL", "SSH_*", "XDG_*", "DBUS_*", "TERM*", "TMUX*", "STY", "DISPLAY")


class Shell(Struct, frozen=True):
    folder: str
    environment: dict[str, str]
    umask: int

    @classmethod
    def here(cls) -> Self:
        os.umask(umask := os.umask(0o077))
        folder = "/"
        with suppress(OSError):
            folder = os.getcwd()
        return cls(folder, {name: value for name, value in os.environ.items() if name not in SECRET_VARIABLES}, umask)

    def with_this_login(self) -> Self:
        fresh = {name: os.environ[name] for name in _CREDENTIALS if name in os.environ}
        return replace(self, environment=self.environment | fresh)

    def as_it_is_now(self) -> Self:
        """Without the folders that have since been removed, as a login's own TMPDIR is."""
        environment = dict(self.environment)
        for name in ("TMPDIR", "XDG_RUNTIME_DIR"):
            if not os.path.isdir(environment.get(name, "/")):
                del environment[name]
        return replace(self, folder=self.folder if os.access(self.folder, os.X_OK) else "/", environment=environment)

    def enter(self) -> None:
        shell = self.as_it_is_now()
        os.chdir(shell.folder)
        os.umask(shell.umask)
        os.environ.clear()
        os.environ.update(shell.environment)

    def differences(self, other: "Shell") -> list[str]:
        """The names of the variables that differ, apart from those that change with every login."""
        names = {name for name, _ in self.environment.items() ^ other.environment.items()}
        return sorted(name for name in names if not any(fnmatchcase(name, each) for each in _NOT_COMPARED))
