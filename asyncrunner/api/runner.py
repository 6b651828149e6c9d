"""The async API."""

import asyncio
import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, Self

from asyncrunner.api.queries import Queries, as_list
from asyncrunner.backends.base import Backend
from asyncrunner.config import fields
from asyncrunner.config.config import Config, routing_of
from asyncrunner.config.database import database_from_environment
from asyncrunner.config.jobs import check_jobs, read_resources
from asyncrunner.config.jobs_file import CheckedFile
from asyncrunner.config.routing import Routing
from asyncrunner.engine.engine import Engine
from asyncrunner.engine.ownership import describe
from asyncrunner.engine.threads import in_a_daemon
from asyncrunner.model.errors import AsyncrunnerError, InputError, located, of_one_job, under
from asyncrunner.model.handler import DEFAULT_HANDLER
from asyncrunner.model.records import JobRecord
from asyncrunner.model.spec import Job
from asyncrunner.model.state import LIVE_STATES, State
from asyncrunner.store.folder import Folder
from asyncrunner.store.shared import SharedStore
from asyncrunner.store.store import Request, Store

_CHECKED_ON_THE_LOOP = 200  # jobs; more go to a thread
_LOAD_S = 120
_GATHERING_S = 0.05  # between looks at many jobs that are being cancelled
MAX_HANDLER = 100


class Runner(Queries):
    """Sees jobs through for as long as its `async with` block lasts. Leaving the block leaves them running.

    With `resume=False`, jobs that an earlier runner left get no new attempt until they are submitted again.
    With a `database` in the config it is one of several handlers, and `handler` is its name.
    """

    def __init__(
        self,
        config: Config | str | os.PathLike[str] | None = None,
        state: str | os.PathLike[str] = ".asyncrunner",
        *,
        resume: bool = True,
        handler: str | None = None,
    ) -> None:
        super().__init__(state)
        self._routing = routing_of(config)
        self._resume = resume
        self._usual_database = database_from_environment()
        self._database = self._routing.database or self._usual_database
        with under("handler"):
            self._handler = DEFAULT_HANDLER if handler is None else fields.name(handler)
            if len(self._handler) > MAX_HANDLER:
                raise InputError(f"it is longer than {MAX_HANDLER} characters; shorten it")
            if handler and not self._database:
                raise InputError(
                    "handlers share a PostgreSQL database; set `database` in the config, or leave this out"
                )
        self._started: Engine | None = None

    async def __aenter__(self) -> Self:
        if self._database:
            me = describe(self._handler, Folder(self._state).path, self._routing)
            store: Store = SharedStore(self._state, self._database, me)
        else:
            store = Store(self._state)
        await store.open(as_runner=True)
        engine = Engine(store, self._routing, resume=self._resume)
        try:
            await engine.start()
        except BaseException:
            await _shut_down(engine, store, drain=False)
            raise
        self._opened, self._started = store, engine
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        engine, store = self._engine, self._store
        self._opened = self._started = None
        await _shut_down(engine, store, drain=error_type is None)

    async def submit(self, job: Job, *, again: bool = False) -> JobRecord:
        """As `submit_many`."""
        with of_one_job():
            return (await self.submit_many([job], again=again))[0]

    async def submit_many(
        self, jobs: Iterable[Job | Mapping[str, Any]], *, again: bool = False, origin: str | None = None
    ) -> list[JobRecord]:
        """Returns once the jobs are stored, with their records as of submission. On InputError, none is submitted.

        A job that is already known is not added twice; with `again` it runs again if it has ended or paused.
        `origin` stands for the current folder, when the jobs are another process's.
        """
        engine = self._engine
        with under("origin"):
            if origin is not None and not os.path.isabs(origin := fields.text(origin)):
                raise InputError(f"{origin!r} is not an absolute path; start it with /")
        with located(jobs):
            listed, store = list(jobs), self._store
            others = store.roster.live + store.roster.absent if isinstance(store, SharedStore) else None
            if len(listed) <= _CHECKED_ON_THE_LOOP:
                specs = check_jobs(listed, self._routing, others)
            else:
                specs = await asyncio.to_thread(check_jobs, listed, self._routing, others)
            return await engine.desk.submit(specs, origin, again=again)

    async def submit_file(
        self, path: str | os.PathLike[str], *, again: bool = False, **defaults: Any
    ) -> dict[str, State]:
        """As `submit_many(load_jobs(path, **defaults))`, in little memory. Returns each job's state, by its name."""
        engine, store = self._engine, self._store
        others = store.roster.live + store.roster.absent if isinstance(store, SharedStore) else None
        jobs = await asyncio.to_thread(CheckedFile, path, defaults, self._routing, others)
        with jobs.locating():
            return {job.name: job.state for job in await engine.desk.submit(list(jobs), None, again=again)}

    async def adopt(self, backend: str, ids: str | int | Iterable[str | int]) -> list[JobRecord]:
        """Watch and diagnose jobs that were submitted by other means, each named `BACKEND-ID`. None is resubmitted.

        `backend` is a name in the config, or a type. An array's id stands for its members. Raises UnknownJob.
        """
        return await self._engine.adopt(*self._routing.backend(backend), ids)

    async def wait(self, name: str) -> JobRecord:
        """Returns when the job has ended or paused."""
        while True:
            if self._database and (record := await self.get(name)).state not in LIVE_STATES:
                return record  # without waiting for the next look at other handlers' jobs
            await self._engine.until_at_rest(name)
            if (record := await self.get(name)).state not in LIVE_STATES:
                return record

    async def cancel(self, names: str | Iterable[str], *, timeout: float = 60) -> list[JobRecord]:
        """Returns when the jobs are gone, or after `timeout` seconds. The wish is stored and stands either way."""
        listed = await self._order(Request("cancel", as_list(names)))
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while live := [job.name for job in await self._records(listed) if job.state in LIVE_STATES]:
                    await self._engine.until_at_rest(live[-1])
                    await asyncio.sleep(_GATHERING_S * (len(live) > 1))
        return await self._records(listed)

    async def retry(self, names: str | Iterable[str], **resources: str | int | None) -> list[JobRecord]:
        """Give paused, failed or cancelled jobs a new attempt, and new budgets. Others are left as they are.

        `cores`, `memory`, `walltime`, `disk` and `gpus` replace the jobs' own.
        """
        return await self._records(await self._order(Request("retry", as_list(names), read_resources(resources))))

    async def reload(self, config: Config | str | os.PathLike[str] | None) -> None:
        """Go on under another config. After an InputError, the old one stands. Running jobs are not disturbed."""
        routing = await _loaded(config)
        if (routing.database or self._usual_database) != self._database:
            raise InputError("it cannot change while the runner runs; put it back, or restart", "database")
        await self._engine.reload(routing)
        self._routing = routing

    async def metrics(self) -> str:
        """In Prometheus' text format."""
        return await self._engine.metrics()

    async def _order(self, request: Request) -> list[str]:
        await self._records(request.names)
        await self._engine.desk.order(request)
        return request.names

    @property
    def _engine(self) -> Engine:
        if self._started is None:
            raise AsyncrunnerError("this Runner is not open; use it inside `async with`")
        return self._started

    def _backend(self, name: str) -> AbstractAsyncContextManager[Backend]:
        return self._engine.lend(name)


async def _loaded(config: Config | str | os.PathLike[str] | None) -> Routing:
    """It runs the resolvers' files, which may hang."""
    try:
        return await asyncio.wait_for(in_a_daemon(lambda: routing_of(config), "asyncrunner-config"), _LOAD_S)
    except TimeoutError:
        raise InputError(f"it did not load within {_LOAD_S}s; see what its resolvers do when imported") from None


async def _shut_down(engine: Engine, store: Store, *, drain: bool) -> None:
    try:
        await engine.stop(drain=drain)
    finally:
        await store.close()
