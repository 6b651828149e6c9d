"""Carrying files to and from the jobs of a backend."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from typing import Self, TypeVar

from asyncrunner import backends
from asyncrunner.api import logins
from asyncrunner.api.queries import as_list
from asyncrunner.backends.base import Misconfigured, Site, Unreachable
from asyncrunner.config.config import Config, routing_of
from asyncrunner.model.clock import Clock
from asyncrunner.model.errors import AsyncrunnerError, InputError, Unavailable

T = TypeVar("T")

_LONGEST_PAUSE_S = 30


class Workdir:
    """A backend's `workdir`, which its nodes can see, wherever it is. Paths are relative to it.

    `backend` is a name or a type, and may be left out if the config has one. `state` holds a local backend's workdir.
    While the host does not answer, a call keeps trying for `patience` seconds (None: for ever).
    """

    def __init__(
        self,
        config: Config | str | os.PathLike[str] | None = None,
        backend: str | None = None,
        state: str | os.PathLike[str] = ".asyncrunner",
        *,
        patience: float | None = 60,
    ) -> None:
        routing, self._clock = routing_of(config), Clock()
        if backend is None and len(routing.backends) > 1:
            names = ", ".join(routing.backends)
            raise InputError(f"files go to one backend, and the config has several; name one of: {names}")
        self._name, settings = routing.backend(backend or next(iter(routing.backends)))
        self._settings = settings
        self._backend = backends.create(settings, Path(state).expanduser().absolute(), self._clock)
        if self._backend.shared_files is None:
            raise InputError(
                f"the jobs of backend {self._name!r} share no folder with us, so files cannot be carried to them; "
                "use Slurm, this machine, or HTCondor with a shared file system"
            )
        self._files = self._backend.shared_files
        self._patience = patience
        self._site: Site | None = None

    async def __aenter__(self) -> Self:
        try:
            await logins.offer({self._name: self._settings})
            self._site = await self._patiently(lambda: self._backend.prepare({}))
        except BaseException:
            await self._backend.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._site = None
        await self._backend.close()

    @property
    def backend(self) -> str:
        """Its name."""
        return self._name

    @property
    def backend_type(self) -> str:
        return self._settings.type_name

    @property
    def is_here(self) -> bool:
        """On this machine, and not over SSH."""
        return self._settings.is_here

    @property
    def path(self) -> str:
        """Absolute, as jobs see it."""
        if self._site is None:
            raise AsyncrunnerError("this Workdir is not open; use it inside `async with`")
        return self._site.workdir

    async def write(self, files: Mapping[str, bytes]) -> None:
        """Folders are made as needed. Only the user can read what is made."""
        _checked(files)
        await self._patiently(lambda: self._files.write(self.path, files))

    async def read(self, paths: str | Iterable[str]) -> dict[str, bytes]:
        """The content of those that exist."""
        listed = _checked(paths)
        return await self._patiently(lambda: self._files.read(self.path, listed))

    async def remove(self, paths: str | Iterable[str]) -> None:
        """Files, or folders with all that is in them. They need not exist."""
        listed = _checked(paths)
        await self._patiently(lambda: self._files.remove(self.path, listed))

    async def _patiently(self, call: Callable[[], Awaitable[T]]) -> T:
        began, pause = self._clock.monotonic(), 1
        while True:
            try:
                return await call()
            except OSError as error:
                problem = f"cannot use the workdir of backend {self._name!r} ({error.strerror})"
                raise AsyncrunnerError(f"{problem}; mend that, or set another `workdir`") from None
            except Misconfigured as error:
                raise AsyncrunnerError(f"backend {self._name}: {error}") from None
            except Unreachable as error:
                if self._patience is not None and self._clock.monotonic() + pause > began + self._patience:
                    raise Unavailable(f"backend {self._name}: {error}") from None
                if pause == 1:
                    logging.getLogger("asyncrunner").warning("backend %s: %s; trying again", self._name, error)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_S)


def _checked(paths: str | Iterable[str]) -> list[str]:
    for path in (listed := as_list(paths)):
        if "\0" in path or {"", ".", ".."} & set(path.split("/")):
            raise InputError(f"{path!r} does not name something within the workdir; write it as in inputs/s1.txt")
    return listed
