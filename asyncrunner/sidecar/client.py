"""The Runner's methods, against a sidecar."""

import asyncio
import os
from collections.abc import AsyncGenerator, Iterable, Mapping
from typing import Any, Self
from urllib.parse import quote

import msgspec

import asyncrunner
from asyncrunner.model.errors import InputError, Unavailable, UnknownJob, located, of_one_job
from asyncrunner.model.folder_files import DEFAULT_STATE
from asyncrunner.model.handler import TOKEN_VARIABLE
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.log_files import Stream
from asyncrunner.model.names import GENERATED_NAME
from asyncrunner.model.portions import portions
from asyncrunner.model.records import (
    LARGEST_PAGE,
    BackendHealth,
    Event,
    FailureCount,
    FailureGroup,
    JobPage,
    JobRecord,
    Overview,
    ToolReport,
)
from asyncrunner.model.script import Script
from asyncrunner.model.spec import Job
from asyncrunner.model.state import State
from asyncrunner.sidecar import protocol
from asyncrunner.sidecar.connection import ANSWER_S, BROKEN, Connection, Patience
from asyncrunner.sidecar.waiting import Waiting


class Client(JobSource):
    """A Runner's methods, against a sidecar (`asyncrunner serve`). Use it inside `async with`.

    It connects to `url`, or else to the socket in the `state` folder. `token` defaults to $ASYNCRUNNER_TOKEN, and
    `ca_file` names a private certificate authority. While the sidecar does not answer, each call keeps trying for
    `patience` seconds (None: for ever), and then raises Unavailable.
    """

    def __init__(
        self,
        url: str | None = None,
        state: str | os.PathLike[str] = DEFAULT_STATE,
        *,
        token: str | None = None,
        ca_file: str | None = None,
        patience: float | None = 60,
    ) -> None:
        self._connection = Connection(url, state, token or os.environ.get(TOKEN_VARIABLE), ca_file, patience)
        self._waiting = Waiting(self)

    async def __aenter__(self) -> Self:
        self._connection.is_open = True
        return self

    async def __aexit__(self, *_: object) -> None:
        self._connection.is_open = False
        await self._waiting.close()
        await self._connection.close()

    async def submit(self, job: Job, *, again: bool = False, replace: bool = False) -> JobRecord:
        """Submit one job, and return its record once it is stored. See `Runner.submit_many` for the keywords."""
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
        """Submit Jobs or dicts, and return their records once they are stored. See `Runner.submit_many`.

        `origin` defaults to this process's current folder through the socket, and to the sidecar's through a URL.
        """
        protocol.check_batch(listed := list(jobs))
        query = {"again": again, "origin": origin or (_current_folder() if self._connection.is_local else None)}
        with located(jobs):  # an earlier sidecar would refuse even a false `replace`
            return await self._post("/v1/jobs", listed, query=query | {"replace": replace or None}, once=again)

    async def submit_file(
        self, path: str | os.PathLike[str], *, again: bool = False, replace: bool = False, **defaults: Any
    ) -> dict[str, State]:
        """Submit a jobs file, and return each job's state by its name.

        The file is read on this machine and sent as one request, so it may have at most 100,000 jobs.
        """
        jobs = await asyncio.to_thread(asyncrunner.load_jobs, path, **defaults)
        return {job.name: job.state for job in await self.submit_many(jobs, again=again, replace=replace)}

    async def add_script(self, text: str | bytes, *, environment: Mapping[str, str] | None = None) -> str:
        """Store a script, and return the key to give as a Job's `script`. See `Runner.add_script`."""
        script = msgspec.to_builtins(Script.of(text, environment))  # with its bytes in base64
        return (await self._connection.call(protocol.StoredScript, "POST", "/v1/scripts", body=script)).key

    async def adopt(self, backend: str, ids: str | int | Iterable[str | int]) -> list[JobRecord]:
        """Watch and diagnose jobs that were submitted without asyncrunner. See `Runner.adopt`."""
        return await self._post("/v1/adopt", {"backend": backend, "ids": _as_list(ids)})

    async def wait(self, name: str) -> JobRecord:
        """Wait until the job has ended or paused, and return its record. All waits share one connection."""
        return await self._waiting.until_at_rest(name)

    async def cancel(self, names: str | Iterable[str], *, timeout: float = 60) -> list[JobRecord]:
        body = {"names": _as_list(names), "timeout": min(max(0, timeout), 10**9)}
        return await self._post("/v1/cancel", body, silence=min(timeout, 10**9) + ANSWER_S)

    async def retry(self, names: str | Iterable[str], **resources: str | int | None) -> list[JobRecord]:
        return await self._post("/v1/retry", {"names": _as_list(names), "resources": resources}, once=True)

    async def forget(self, names: str | Iterable[str]) -> list[str]:
        body = {"names": _as_list(names)}
        return (await self._connection.call(protocol.Forgotten, "POST", "/v1/forget", body=body, once=True)).names

    async def get(self, name: str) -> JobRecord:
        return await self._connection.call(JobRecord, "GET", _path_of(name))

    async def jobs(
        self, *, state: State | Iterable[State] | None = None, tool: str | None = None, limit: int | None = None
    ) -> list[JobRecord]:
        states, cursor = None if state is None else _as_list(state), None
        found: list[JobRecord] = []
        while limit is None or len(found) < limit:
            size = LARGEST_PAGE if limit is None else min(LARGEST_PAGE, limit - len(found))
            page = await self.page(state=states, tool=tool, cursor=cursor, limit=size, oldest_first=True)
            found += page.jobs
            if (cursor := page.next) is None:
                break
        return found

    async def page(
        self,
        *,
        state: State | Iterable[State] | None = None,
        tool: str | None = None,
        search: str | None = None,
        cursor: str | None = None,
        limit: int = 100,
        oldest_first: bool = False,
    ) -> JobPage:
        if (states := None if state is None else _as_list(state)) == []:
            return JobPage(jobs=[], next=None)
        query = {"state": states, "tool": tool, "search": search, "cursor": cursor, "limit": limit}
        return await self._connection.call(JobPage, "GET", "/v1/jobs", query=query | {"oldest_first": oldest_first})

    async def tasks(self, array: str) -> dict[str, State]:
        return (await self._connection.call(protocol.Tasks, "GET", "/v1/tasks", query={"array": array})).tasks

    async def counts(self, *, tool: str | None = None) -> dict[State, int]:
        return (await self._status(tool)).counts

    async def backends(self) -> list[BackendHealth]:
        return (await self._status()).backends

    async def last_event_id(self) -> int:
        return (await self._status()).last_event_id

    async def report(self, *, tool: str | None = None) -> list[ToolReport]:
        return (await self._connection.call(protocol.Report, "GET", "/v1/report", query={"tool": tool})).tools

    async def failure_groups(self, *, tool: str | None = None) -> list[FailureGroup]:
        return (await self._connection.call(protocol.Groups, "GET", "/v1/failure-groups", query={"tool": tool})).groups

    async def overview(self, *, tool: str | None = None) -> Overview:
        return await self._connection.call(Overview, "GET", "/v1/overview", query={"tool": tool})

    async def display_names(self, names: Iterable[str]) -> dict[str, str]:
        shown = {name: name for name in _as_list(names)}
        for some in portions(filter(GENERATED_NAME.fullmatch, list(shown)), protocol.MAX_BATCH):
            body = {"names": some}
            reply = await self._connection.call(protocol.DisplayNames, "POST", "/v1/display-names", body=body)
            shown |= reply.display_names
        return shown

    async def failures(self, *, since: float = 0, step: float = 3600) -> list[FailureCount]:
        query = {"since": since, "step": step}
        return (await self._connection.call(protocol.Failures, "GET", "/v1/failures", query=query)).failures

    async def metrics(self) -> str:
        """Return the sidecar's metrics in Prometheus' text format."""
        return await self._connection.call(str, "GET", "/metrics")

    async def events(self, after: int = 0) -> AsyncGenerator[Event, None]:
        """Yield every event with an id above `after`, once and in order, even across restarts of the sidecar."""
        connection, patience = self._connection, Patience(self._connection.patience)
        while True:
            trouble: object = "the stream has ended"
            try:
                how: Any = {"query": {"after": max(0, after)}, "silence": 3 * protocol.HEARTBEAT_S}
                async with connection.open("GET", "/v1/events", patience, **how) as response:
                    rest = b""
                    async for data in response.content.iter_any():
                        patience.renew()
                        *lines, rest = (rest + data).split(b"\n")
                        for line in lines:
                            if line.startswith(b"data: "):
                                yield (event := msgspec.json.decode(line[6:], type=Event))
                                after = event.id
            except BROKEN as error:
                trouble = error
            if connection.is_open:
                await patience.bear(connection.unavailable(trouble))
            if not connection.is_open:
                return

    async def logs(
        self,
        name: str,
        *,
        stream: Stream = "stderr",
        attempt: int | None = None,
        follow: bool = False,
        raw: bool = False,
        tail: int | None = None,
    ) -> AsyncGenerator[bytes, None]:
        """Yield the bytes of an attempt's log. See `Runner.logs`. Raises Unavailable if the connection breaks."""
        connection = self._connection
        query = {"stream": stream, "attempt": attempt, "follow": follow, "raw": raw, "tail": tail}
        path, patience, silence = f"{_path_of(name)}/logs", Patience(connection.patience), None if follow else ANSWER_S
        try:
            async with connection.open("GET", path, patience, query=query, silence=silence) as response:
                async for chunk in response.content.iter_any():
                    yield chunk
        except BROKEN:
            raise Unavailable(f"the log of job {name!r} was cut off; ask for it again") from None

    async def _status(self, tool: str | None = None) -> protocol.Status:
        return await self._connection.call(protocol.Status, "GET", "/v1/status", query={"tool": tool})

    async def _post(self, path: str, body: Any, **how: Any) -> list[JobRecord]:
        return (await self._connection.call(protocol.Jobs, "POST", path, body=body, **how)).jobs


def _as_list(items: Any) -> list[Any]:
    return [items] if isinstance(items, str | int) else list(items)


def _path_of(name: str) -> str:
    if not 0 < len(name) <= 2000 or name.encode(errors="ignore").decode() != name:
        raise UnknownJob(name)
    return f"/v1/jobs/{quote(name, safe='').replace('.', '%2E')}"


def _current_folder() -> str:
    try:
        return os.getcwd()
    except OSError:
        raise InputError("the current folder is gone; submit from another one") from None
