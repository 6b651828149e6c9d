"""What this process knows of the jobs in one state folder, and its way to their files."""

import asyncio
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import msgspec
from submitit.core.utils import JobPaths

from asyncrunner import AsyncrunnerError, Job, JobRecord, Workdir
from asyncrunner.handover.place import Place
from asyncrunner.model.state import State
from asyncrunner.synchronous import loop
from asyncrunner.synchronous.detached import DetachedJobs


class Whereabouts(msgspec.Struct, frozen=True):
    """Where an array's jobs are. It is saved in submitit's folder, so that another process needs only a job's id."""

    config: str | None
    state: str
    backend: str
    remote_folder: str | None  # within the workdir, if that is reached over SSH

    def save(self, folder: Path, array: str) -> None:
        _file(folder, array).write_bytes(msgspec.json.encode(self))

    @classmethod
    def load(cls, folder: Path, array: str) -> Self:
        try:
            return msgspec.json.decode(_file(folder, array).read_bytes(), type=cls)
        except FileNotFoundError:
            raise AsyncrunnerError(f"there is no job {array} in {folder}; give the folder of its executor") from None


def _file(folder: Path, array: str) -> Path:
    return JobPaths.get_first_id_independent_folder(folder) / f"{array}_asyncrunner.json"


class Following:
    """Its coroutines run on the shared event loop."""

    def __init__(self, config: str | None, state: str) -> None:
        self._config, self._state = config, state
        self._jobs: DetachedJobs | None = None
        self._has_submitted = False
        self._opening = asyncio.Lock()
        self._error: Exception | None = None
        self._workdirs: dict[str, Workdir] = {}
        self._succeeded: dict[str, JobRecord] = {}

    async def submit(self, script: str, jobs: Sequence[Job]) -> None:
        await (await self._opened(to_submit=True)).submit(script, jobs)

    def state_of(self, name: str) -> State:
        """Callable from any thread. A failed job is looked up each time, since someone may have retried it."""
        known = self._jobs and not self._error and self._jobs.follower.states.get(name)
        return "succeeded" if name in self._succeeded else known or loop.run(self._follow(name))

    async def record_of(self, name: str) -> JobRecord | None:
        return self._succeeded.get(name) or await (await self._opened()).find(name)

    async def cancel(self, name: str, timeout: float) -> None:
        await (await self._opened()).cancel([name], timeout)

    async def send(self, where: Whereabouts, files: dict[str, bytes]) -> str:
        """Returns the remote folder's absolute path."""
        workdir = await self._workdir(where)
        await workdir.write({f"{where.remote_folder}/{name}": content for name, content in files.items()})
        return f"{workdir.path}/{where.remote_folder}"

    async def fetch(self, where: Whereabouts, paths: Sequence[Path]) -> None:
        """Copies the remote files of the same names to these paths, where they exist."""
        remote = {f"{where.remote_folder}/{path.name}": path for path in paths}
        for name, content in (await (await self._workdir(where)).read(remote)).items():
            draft = remote[name].with_suffix(f".{secrets.token_hex(4)}.new")
            await asyncio.to_thread(draft.write_bytes, content)
            draft.replace(remote[name])

    async def remove(self, where: Whereabouts, paths: Sequence[Path]) -> None:
        await (await self._workdir(where)).remove([f"{where.remote_folder}/{path.name}" for path in paths])

    async def _follow(self, name: str) -> State:
        return (await (await self._opened()).follow(name)).state

    async def _opened(self, to_submit: bool = False) -> DetachedJobs:
        """An error is raised once. The next call starts afresh, since the user may have mended its cause."""
        async with self._opening:
            error, self._error = self._error, None
            if self._jobs and (error or (to_submit and (self._jobs.has_lost_its_state() or not self._has_submitted))):
                earlier, self._jobs = self._jobs, None
                await earlier.close()
            if error and not to_submit:
                raise error
            if self._jobs is None:
                place = Place.from_here(self._state)
                jobs = DetachedJobs(self._config, place, self._state, self._note_end, self._note_error)
                await jobs.open(to_submit=to_submit)
                self._jobs, self._has_submitted = jobs, to_submit
            return self._jobs

    async def _workdir(self, where: Whereabouts) -> Workdir:
        async with self._opening:
            if where.backend not in self._workdirs:
                self._workdirs[where.backend] = await Workdir(where.config, where.backend, patience=None).__aenter__()
            return self._workdirs[where.backend]

    def _note_end(self, record: JobRecord) -> None:
        if record.state == "succeeded":
            self._succeeded[record.name] = record

    def _note_error(self, error: Exception) -> None:
        self._error = error


_all: dict[tuple[object, ...], Following] = {}


def following(where: Whereabouts) -> Following:
    key = loop.shared_loop(), where.config, where.state
    return _all.get(key) or _all.setdefault(key, Following(where.config, where.state))
