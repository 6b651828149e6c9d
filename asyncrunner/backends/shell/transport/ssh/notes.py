"""Small files about a host's logins, for all of the user's processes. Where none can be kept, there are none."""

import os
from contextlib import suppress
from typing import TypeVar

import msgspec

from asyncrunner.backends.base import Unreachable
from asyncrunner.backends.shell.settings import SshSettings
from asyncrunner.backends.shell.transport.ssh import sockets

T = TypeVar("T")


def read(settings: SshSettings, suffix: str, kind: type[T]) -> T | None:
    with suppress(OSError, msgspec.DecodeError):
        if path := sockets.path_for(settings):
            return msgspec.json.decode(path.with_suffix(suffix).read_bytes(), type=kind)
    return None


def write(settings: SshSettings, suffix: str, note: object) -> None:
    with suppress(OSError, Unreachable):
        path = sockets.prepare_path_for(settings).with_suffix(suffix)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_bytes(msgspec.json.encode(note))
        draft.replace(path)


def remove(settings: SshSettings, suffix: str) -> None:
    if path := sockets.path_for(settings):
        path.with_suffix(suffix).unlink(missing_ok=True)
