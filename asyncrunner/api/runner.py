"""The async API."""

import asyncio
import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from typing import Any, Self

from asyncrunner.api.logins import RunnerLogins
from asyncrunner.api.queries import NAMES_PER_QUERY, Queries, as_list
from asyncrunner.backends.base import Backend
from asyncrunner.backends.hanging import in_a_thread
from asyncrunner.config import fields
from asyncrunner.config.config import Config, routing_of
from asyncrunner.config.database import database_from_environment
from asyncrunner.config.jobs import check_jobs, read_resources
from asyncrunner.config.jobs_file import CheckedFile
from asyncrunner.config.preview import routes_of
from asyncrunner.config.routing import Routing
from asyncrunner.engine import adopted
from asyncrunner.engine.changes import Resubmission
from asyncrunner.engine.engine import Engine
from asyncrunner.engine.ownership import Ownership, SharedOwnership
from asyncrunner.model.errors import AsyncrunnerError, InputError, located, of_one_job, under
from asyncrunner.model.folder_files import DEFAULT_STATE, ConfigUse
from asyncrunner.model.handler import DEFAULT_HANDLER
from asyncrunner.model.portions import portions
from asyncrunner.model.records import JobRecord, check_within_limits, record_of
from asyncrunner.model.resources import NOTHING
from asyncrunner.model.script import Script
from asyncrunner.model.spec import Job, routing_keys
from asyncrunner.model.state import LIVE_STATES, RETRIABLE_STATES, JobState, State
from asyncrunner.store.store import Request, Store

_CHECKED_ON_THE_LOOP = 200  # jobs; more go to a thread
_LOAD_S = 120
_GATHERING_S = 0.05  # between looks at many jobs that are being cancelled
MAX_HANDLER = 100


class Runner(Queries):
    """Submits, watches and resubmits jobs while its `async with` block lasts. Leaving the block leaves them running.

    `config` is a path or a Config. Without one, jobs run on this machine. `state` is the folder where jobs are
    recorded. With `resume=False`, an earlier runner's jobs get no new attempt until they are submitted again.

    If the config has a `database`, several runners can share the jobs, and `handler` is this runner's name.
    """

    def __init__(
        self,
        config: Config | str | os.PathLike[str] | None = None,
        state: str | os.PathLike[str] = DEFAULT_STATE,
        *,
        resume: bool = True,
        handler: str | None = None,
    ) -> None:
        super().__init__(state)
        self._config_use = ConfigUse.of(config)
        self._first_routing = routing_of(config)
        self._resume = resume
        self._usual_database = database_from_environment()
        self._database = self._first_routing.database or self._usual_database
        with under("handler"):
            self._handler = DEFAULT_HANDLER if handler is None else fields.name(handler)
            if len(self._handler) > MAX_HANDLER:
                raise InputError(f"it is longer than {MAX_HANDLER} characters; shorten it")
            if handler and not self._database:
                raise InputError(
                    "handlers share a PostgreSQL database; set `database` in the config, or leave this out"
                )
        self._started: Engine | None = None
        self._logins = RunnerLogins()

    async def __aenter__(self) -> Self:
        await self._logins.before_start(self._state, self._first_routing)
        if self._database:
            ownership: Ownership = SharedOwnership(
                self._handler, self._state, self._database, self._first_routing, self._clock
            )
        else:
            ownership = Ownership(Store(self._state, None, self._clock))
        self._started = await Engine.start(ownership, self._first_routing, self._clock, resume=self._resume)
        self._opened = ownership.store
        self._store.folder.note_config(self._config_use, self._clock.now())
        await self._logins.keep_open(self._first_routing.backends)
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        engine, self._first_routing = self._engine, self._routing
        self._opened = self._started = None
        try:
            await engine.stop(drain=error_type is None)
        finally:
            await self._logins.keep_open({})

    async def submit(self, job: Job, *, again: bool = False, replace: bool = False) -> JobRecord:
        """Submit one job, and return its record once it is stored. See `submit_many` for the keywords."""
        with of_one_job():
            return (await self.submit_many([job], again=again, replace=replace))[0]

    async def submit_many(
        self,
        jobs: Iterable[Job | Mapping[str, Any]],
        *,
        again: bool = False,
        origin: str | None = None,
        replace: bool = False,
    ) -> list[JobRecord]:
        """Submit Jobs or dicts, and return their records once they are stored. On an InputError, none is submitted.

        A job that is already known is not added twice. With `again`, it is rerun if it has ended or paused.

        With `replace`, a known job that you have changed runs in its new form. If its command, cwd or env has changed,
        that is an InputError while the job is at the scheduler, and also after a success unless `again` is set.

        `origin` is the absolute path of the folder that the jobs count as submitted from. Default: the current folder.
        """
        engine = self._engine
        with under("origin"):
            if origin is not None and not os.path.isabs(origin := fields.text(origin)):
                raise InputError(f"{origin!r} is not an absolute path; start it with /")
        records: dict[str, JobRecord] = {}

        def note(job: JobState) -> None:
            records[job.name] = record_of(job)

        with located(jobs):
            listed, check = list(jobs), partial(check_jobs, routing=self._routing, others=engine.ownership.others)
            specs = check(listed) if len(listed) <= _CHECKED_ON_THE_LOOP else await asyncio.to_thread(check, listed)
            if origin is None:  # otherwise the submitter is another process, and cannot answer on this terminal
                await self._logins.offer_for(specs, self._routing)
            await engine.requests.submit(
                specs, any(job.after for _, job in specs), origin, self._resubmission(again, replace), note
            )
        return [records[name] for name, _ in specs]

    async def submit_file(
        self, path: str | os.PathLike[str], *, again: bool = False, replace: bool = False, **defaults: Any
    ) -> dict[str, State]:
        """Submit a jobs file, and return each job's state by its name.

        Like `submit_many(load_jobs(path, **defaults))`, but it needs far less memory.
        """
        engine, states = self._engine, dict[str, State]()
        check = partial(CheckedFile, path, defaults, self._routing, engine.ownership.others)
        jobs = await in_a_thread(check, None)  # the file may be a pipe, whose read must not block Ctrl-C
        await self._logins.offer_for(jobs, self._routing)

        def note(job: JobState) -> None:
            states[job.name] = job.state

        with jobs.locating():
            await engine.requests.submit(jobs, jobs.has_chains, None, self._resubmission(again, replace), note)
        return states

    async def add_script(self, text: str | bytes, *, environment: Mapping[str, str] | None = None) -> str:
        """Store a script, and return the key to give as a Job's `script`.

        On this machine, and on Slurm without `ssh`, the script's jobs get `environment` instead of the runner's.
        """
        (script := Script.of(text, environment)).check()
        self._store.save_script(script)
        await self._store.flush()
        return script.key

    async def adopt(self, backend: str, ids: str | int | Iterable[str | int]) -> list[JobRecord]:
        """Watch and diagnose jobs that were submitted without asyncrunner. They are never resubmitted.

        `backend` is a type, or a backend's name in the config. Each job is named BACKEND-ID, and an array's id stands
        for all its tasks. Raises UnknownJob for an id that the scheduler does not know.
        """
        engine, (name, settings) = self._engine, self._routing.backend(backend)
        async with engine.lend(name, settings) as scheduler:
            found = await adopted.find(name, scheduler, ids, self._clock.now())
        return await engine.requests.adopt([job for job, _ in found])

    async def wait(self, name: str) -> JobRecord:
        """Wait until the job has ended or paused, and return its record.

        Check its `state`: a failure raises nothing.
        """
        while True:
            await self._engine.until_at_rest(name)
            record = await self.get(name)
            if record.state not in LIVE_STATES:
                return record

    async def cancel(self, names: str | Iterable[str], *, timeout: float = 60) -> list[JobRecord]:
        live = listed = await self._order(Request("cancel", as_list(names)))
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while live := await self._store.still_live(live):
                    await self._engine.until_at_rest(live[-1])
                    await asyncio.sleep(_GATHERING_S * (len(live) > 1))
        return await self._records(listed)

    async def retry(self, names: str | Iterable[str], **resources: str | int | None) -> list[JobRecord]:
        request = Request("retry", as_list(names), read_resources(resources))
        for some in portions(request.names if request.resources != NOTHING else (), NAMES_PER_QUERY):
            stopped = (job for job in await self._records(some) if job.state in RETRIABLE_STATES and not job.adopted)
            for job in {repr(routing_keys(job.job)): job for job in stopped}.values():
                check_within_limits(request.resources, routes_of(job.job, self._routing))
        return await self._records(await self._order(request))

    async def forget(self, names: str | Iterable[str]) -> list[str]:
        return await self._gone(await self._order(Request("forget", as_list(names))))

    async def reload(self, config: Config | str | os.PathLike[str] | None) -> None:
        """Switch to another config, without disturbing running jobs. After an InputError, the old config stays."""
        routing = await _loaded(config)
        if (routing.database or self._usual_database) != self._database:
            raise InputError("it cannot change while the runner runs; put it back, or restart", "database")
        await self._engine.reload(routing)
        await self._logins.keep_open(routing.backends)
        self._config_use = ConfigUse.of(config)
        self._store.folder.note_config(self._config_use, self._clock.now())

    async def metrics(self) -> str:
        """Return the metrics in Prometheus' text format."""
        return await self._engine.metrics()

    def _resubmission(self, again: bool, replace: bool) -> Resubmission:
        return Resubmission(again, replace, self._routing)

    async def _order(self, request: Request) -> list[str]:
        await self._check_known(request.names)
        await self._engine.requests.order(request)
        return request.names

    @property
    def _routing(self) -> Routing:
        """Kept only in the engine, so that a reload that is cancelled midway cannot leave two configs in use."""
        return self._engine.routing or self._first_routing

    @property
    def _engine(self) -> Engine:
        if self._started is None:
            raise AsyncrunnerError("this Runner is not open; use it inside `async with`")
        return self._started

    def _backend(self, name: str) -> AbstractAsyncContextManager[Backend]:
        return self._engine.lend(name)


async def _loaded(config: Config | str | os.PathLike[str] | None) -> Routing:
    """Loads in a thread with a time limit, since importing a resolver's file may hang."""
    try:
        return await in_a_thread(lambda: routing_of(config), _LOAD_S, "asyncrunner-config")
    except TimeoutError:
        raise InputError(f"it did not load within {_LOAD_S}s; see what its resolvers do when imported") from None
