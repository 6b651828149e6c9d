"""Where the config and the state are by default, and the files that both the store and the front ends know."""

import os
import socket
from pathlib import Path

from msgspec import Struct

from asyncrunner.model.errors import StateError

DEFAULT_STATE = ".asyncrunner"
DEFAULT_CONFIGS = ("asyncrunner.yaml", "asyncrunner.yml")

SQLITE = "state.sqlite"
DATABASE_URL = "database"
RUNNER_LOCK = "runner.lock"
BACKGROUND_LOCK = "background.lock"  # held by the background runner, also while it stands by
TAKEOVER_LOCK = "takeover.lock"  # held to ask the background runner to stop; a signal reaches only one host
CONFIGS = "configs.json"

NO_CONFIG = ""
NO_FILE = "?"  # a program's own Config, a pipe, or whatever an earlier release had


class ConfigUse(Struct, frozen=True):
    """From `since` until the next one, jobs were submitted under this config."""

    path: str
    modified_ns: int = 0
    since: float = 0

    @classmethod
    def of(cls, config: object) -> "ConfigUse":
        if not isinstance(config, str | os.PathLike):
            return cls(NO_CONFIG if config is None else NO_FILE)
        folder, name = os.path.split(os.path.expanduser(config))
        try:
            path = os.path.join(os.path.realpath(folder), name)  # a symlinked config's paths are relative to the link
            if path.startswith(("/dev/", "/proc/")):  # /dev/stdin is something else to another process
                path = os.path.realpath(path)
            return cls(path, os.stat(path).st_mtime_ns) if os.path.isfile(path) else cls(NO_FILE)
        except OSError:
            return cls(NO_FILE)


def find_config(given: str | None) -> str | None:
    return given or next(filter(os.path.lexists, DEFAULT_CONFIGS), None)


def make_state_folder(path: Path) -> None:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise unusable_for_state(path, error) from None


def unusable_for_state(path: Path, error: OSError) -> StateError:
    return StateError(f"cannot use {path} for state ({error.strerror}); give another `--state`")


def this_process() -> str:
    """What the holder of a lock writes in it."""
    return f"process {os.getpid()} on {socket.gethostname()}"
