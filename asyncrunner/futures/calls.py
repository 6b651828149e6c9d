"""An Executor's calls, from their pickles to their results. All of it runs on the shared event loop."""

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import InvalidStateError
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from asyncrunner import AsyncrunnerError, Config, Job, JobRecord, Runner, UnknownJob, Workdir
from asyncrunner.futures import node
from asyncrunner.futures.future import JobFuture, settle
from asyncrunner.futures.own_runner import own_runner
from asyncrunner.futures.pickling import Function
from asyncrunner.handover.place import Place
from asyncrunner.model.errors import of_one_job
from asyncrunner.model.portions import portions
from asyncrunner.sbatch.jobs import passed_on
from asyncrunner.synchronous import loop
from asyncrunner.synchronous.follower import Follower

IDLE_S = 3  # without calls, after which the state folder is released
RESULT_S = 60  # how long a network file system may hide a result
RESULTS_AT_ONCE = 200
_LOOK_S = 0.5
_SCRIPT = "call.py"

is_in_callback = ContextVar("is_in_callback", default=False)


class Origin(Struct, frozen=True):
    """The program's folder and environment at the time of a call."""

    folder: str
    environment: tuple[tuple[str, str], ...]


class Call:
    def __init__(self, name: str, function: Function, arguments: bytes, origin: Origin, calls: "Calls") -> None:
        self.name = name
        self.function = function
        self.arguments = arguments  # until they are written
        self.origin = origin
        self.arguments_file = ""
        self.offset = 0
        self.record: JobRecord | None = None  # once it has ended
        self.ended_at = 0.0
        self._calls = calls
        self.future: JobFuture[Any] = JobFuture(self)

    def look_up(self) -> JobRecord:
        return self.record or loop.run(self._calls.look_up(self))

    def is_running(self) -> bool:
        return self._calls.is_running(self.name)


class Setup(Struct, frozen=True):
    """What all the calls of an Executor have in common."""

    config: Config | str | None
    state: str
    job: Job  # whose command is the interpreter, and which has a backend


class Calls:
    """Runs an Executor's calls. It has a runner only while there are calls, so an idle notebook locks no folder."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._new: list[Call] = []
        self._submitted: dict[str, Call] = {}
        self._ended: list[Call] = []
        self._to_cancel: list[str] = []
        self._users = Counter[str]()  # how many calls need each file of functions or arguments
        self._has_news = asyncio.Event()
        self._is_closing = False
        self._task: asyncio.Task[None] | None = None
        self._runner: Runner | None = None
        self._follower: Follower | None = None
        self._folder = ""  # within the workdir

    def add(self, calls: list[Call]) -> None:
        self._new += calls
        self._has_news.set()
        self._task = self._task or asyncio.create_task(self._run())

    def cancel(self, name: str) -> None:
        self._to_cancel.append(name)
        self._has_news.set()

    def is_running(self, name: str) -> bool:
        return self._follower is not None and self._follower.states.get(name) == "running"

    async def look_up(self, call: Call) -> JobRecord:
        while not call.record and call.name not in self._submitted and not call.future.done():
            await asyncio.sleep(0.02)
        if not call.record and self._runner and call.name in self._submitted:
            return await self._runner.get(call.name)
        if not call.record:
            raise UnknownJob(call.name, f"the call {call.name} was never submitted, so it has no record")
        return call.record

    def close_when_idle(self) -> None:
        self._is_closing = True
        self._has_news.set()

    async def until_closed(self) -> None:
        """Waits for the runner to stop. The caller has made sure that every future is done."""
        self.close_when_idle()
        if self._task and not self._follower:  # it is still trying to reach the backend
            self._new.clear()
            self._task.cancel()
        if self._task:
            await asyncio.wait([self._task])

    async def _run(self) -> None:
        try:
            while self._new:
                await self._run_until_idle()
        except Exception as error:
            await asyncio.to_thread(_fail, self._take_all(), error)
        finally:
            self._task = self._runner = self._follower = None
        if self._new:
            self.add([])

    def _take_all(self) -> list[Call]:
        calls, self._new, self._submitted, self._ended = [*self._new, *self._submitted.values()], [], {}, []
        return calls

    async def _run_until_idle(self) -> None:
        setup = self._setup
        async with (
            own_runner(setup.config, setup.state) as (runner, place),
            Workdir(setup.config, setup.job.backend, place.state, patience=None) as workdir,
        ):
            self._folder, self._users = f"calls-{secrets.token_hex(6)}", Counter()
            self._runner, self._follower = runner, (follower := Follower(runner, place, self._note_end))
            following = asyncio.create_task(follower.run(await runner.last_event_id()))
            try:
                await workdir.write({self._path(_SCRIPT): Path(node.__file__).read_bytes()})
                while await self._has_work():
                    if following.done():
                        following.result()
                    await self._submit(runner, follower, workdir)
                    await self._cancel(runner)
                    await self._collect(workdir, place)
            finally:
                following.cancel()
                await asyncio.gather(following, return_exceptions=True)
                if not self._submitted:
                    await workdir.remove(self._folder)

    async def _has_work(self) -> bool:
        """Waits a while for news, and returns whether any call is unfinished."""
        is_busy = bool(self._new or self._submitted)
        if is_busy or not self._is_closing:
            with suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_S if is_busy else IDLE_S):
                    await self._has_news.wait()
        self._has_news.clear()
        return bool(self._new or self._submitted)

    async def _submit(self, runner: Runner, follower: Follower, workdir: Workdir) -> None:
        """Submits the new calls, with their arguments in one file. They stay in `_new` until that is done."""
        count, wanted = len(self._new), [call for call in self._new if not call.future.cancelled()]
        for origin, alike in groupby(wanted, key=attrgetter("origin")):
            calls = list(alike)
            try:
                await workdir.write(self._files_for(calls))
                async with follower.adding:
                    records = await self._submit_jobs(runner, workdir, calls, origin)
                    self._submitted |= {call.name: call for call in calls}
                    follower.add(records)
            except AsyncrunnerError as error:  # the calls that are in flight go on
                await workdir.remove(self._release_files(calls))
                await asyncio.to_thread(_fail, calls, error)
        del self._new[:count]

    def _files_for(self, calls: list[Call]) -> dict[str, bytes]:
        arguments_file, offset = f"arguments-{secrets.token_hex(4)}", 0
        files = {call.function.file: call.function.content for call in calls if not self._users[call.function.file]}
        files[arguments_file] = b"".join([call.arguments for call in calls])
        self._users.update([call.function.file for call in calls] + [arguments_file] * len(calls))
        for call in calls:
            call.arguments_file, call.offset, offset = arguments_file, offset, offset + len(call.arguments)
            call.function.content = call.arguments = b""  # a future may be kept for long
        return {self._path(name): content for name, content in files.items()}

    def _release_files(self, calls: Iterable[Call]) -> list[str]:
        """Counts these calls out of their files, and returns the paths of the files that no call needs any more."""
        used = Counter(name for call in calls for name in (call.function.file, call.arguments_file))
        self._users -= used
        return [self._path(name) for name in used if not self._users[name]]

    async def _submit_jobs(
        self, runner: Runner, workdir: Workdir, calls: list[Call], origin: Origin
    ) -> list[JobRecord]:
        job, start = self._setup.job, [*self._setup.job.command, f"{workdir.path}/{self._path(_SCRIPT)}"]
        if workdir.is_here:  # only a stored script has an environment of its own
            key = await runner.add_script('#!/bin/bash\nexec "$@"\n', environment=passed_on(dict(origin.environment)))
            job, start = replace(job, script=key), ["call", *start]
        jobs = [
            replace(
                job,
                name=call.name,
                tool=job.tool or call.function.tool,
                command=[*start, call.function.file, call.arguments_file, str(call.offset)],
            )
            for call in calls
        ]
        with of_one_job():
            return await runner.submit_many(jobs, origin=origin.folder)

    async def _cancel(self, runner: Runner) -> None:
        unsent = {call.name for call in self._new}
        names = [name for name in self._to_cancel if name in self._submitted]
        self._to_cancel = [name for name in self._to_cancel if name in unsent]
        if names:
            await runner.cancel(names, timeout=0)

    def _note_end(self, record: JobRecord) -> None:
        call = self._submitted[record.name]
        call.record, call.ended_at = record, asyncio.get_running_loop().time()
        self._ended.append(call)
        self._has_news.set()

    async def _collect(self, workdir: Workdir, place: Place) -> None:
        ended, self._ended = self._ended, []
        for some in portions(ended, RESULTS_AT_ONCE):
            paths = {call: self._results_of(call) for call in some}
            found = await workdir.read([paths[call][-1] for call in some if not call.future.cancelled()])
            results = {call: found.get(paths[call][-1]) for call in some}
            awaited = [call for call in some if results[call] is None and _may_yet_show_result(call)]
            self._ended += awaited
            if over := [call for call in some if call not in awaited]:
                await asyncio.to_thread(_settle, over, results, place)
                for call in over:
                    del self._submitted[call.name]
                await workdir.remove([path for call in over for path in paths[call]] + self._release_files(over))

    def _results_of(self, call: Call) -> list[str]:
        assert call.record
        numbers = [attempt.number for attempt in call.record.attempts] or [1]
        return [self._path(node.result_file(call.arguments_file, call.offset, number)) for number in numbers]

    def _path(self, name: str) -> str:
        return f"{self._folder}/{name}"


def _may_yet_show_result(call: Call) -> bool:
    assert call.record
    is_due = call.record.state == "succeeded" and not call.future.cancelled()
    return is_due and asyncio.get_running_loop().time() < call.ended_at + RESULT_S


def _settle(calls: list[Call], results: dict[Call, bytes | None], place: Place) -> None:
    for call in calls:
        assert call.record
        with _running_users_code(call):
            if not call.future.cancelled():
                settle(call.future, call.record, results[call], place)


def _fail(calls: Iterable[Call], error: Exception) -> None:
    for call in calls:
        with _running_users_code(call), suppress(InvalidStateError):
            call.future.set_exception(error)


@contextmanager
def _running_users_code(call: Call) -> Iterator[None]:
    """For unpickling and callbacks, which run the user's code. Whatever they raise affects only this call."""
    token = is_in_callback.set(True)
    try:
        yield
    except BaseException as error:
        if call.future.done():
            logging.getLogger("asyncrunner").warning("a callback of %s raised %r", call.name, error)
        else:
            _fail([call], RuntimeError(f"unpickling the result of {call.name} raised {error!r}"))
    finally:
        is_in_callback.reset(token)
