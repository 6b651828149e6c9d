"""The Executor that users call: it checks its settings, pickles calls, and hands them to the event loop."""

import concurrent.futures
import itertools
import logging
import os
import secrets
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

from msgspec.structs import replace

from asyncrunner import Config, InputError, Job
from asyncrunner.futures import pickling
from asyncrunner.futures.calls import Call, Calls, Origin, Setup, is_in_callback
from asyncrunner.futures.future import CTRL_C_S, JobFuture
from asyncrunner.model.errors import of_one_job
from asyncrunner.model.folder_files import DEFAULT_STATE
from asyncrunner.synchronous import loop
from asyncrunner.synchronous.functions import absolute, absolute_config, workdir_for

P = ParamSpec("P")
T = TypeVar("T")

log = logging.getLogger("asyncrunner")

_CLOSING_S = 60  # for cancelled jobs to go, and pickles to be removed
_NOT_TAKEN = {
    **dict.fromkeys(("command", "script", "rescues"), "a call's job runs its function; leave it out"),
    **dict.fromkeys(("stdout", "stderr", "outputs"), "all the calls would share that file; leave it out"),
    "max_workers": "give `at_once`, or the backend's `max_active` in the config",
}


class Executor(concurrent.futures.Executor):
    """A `concurrent.futures.Executor` that runs each call as a batch job, and retries it under the rules.

    `config` is a path or a Config. Default: asyncrunner.yaml, if there is one. `on` is a backend's type or name, such
    as "slurm". `state` is the folder where jobs are recorded. `python` is the interpreter on the nodes, or a command
    such as ["apptainer", "exec", "torch.sif", "python"].

    Other keywords are fields of a Job, such as `memory="4G"`, and apply to every call. `name` is the prefix of the
    jobs' names, and `at_once` limits how many calls are at the scheduler at a time.
    """

    def __init__(
        self,
        config: Config | str | os.PathLike[str] | None = None,
        *,
        on: str | None = None,
        state: str | os.PathLike[str] = DEFAULT_STATE,
        python: str | os.PathLike[str] | Sequence[str] | None = None,
        **fields: Any,
    ) -> None:
        pickling.check_installed()
        if not isinstance(config, Config | str | os.PathLike | None):
            raise InputError("give a path or a Config; the number of calls at a time is `at_once`", "config")
        if not isinstance(python, str | os.PathLike | list | tuple | None) or python in ("", [], ()):
            raise InputError("give the interpreter's path, or a list of the words that start it", "python")
        if not isinstance(config, Config):
            config = absolute_config(config)
        words = [os.fspath(python)] if isinstance(python, str | os.PathLike) else list(python or [sys.executable])
        self._prefix: str | None = fields.get("name")
        self._token = secrets.token_hex(4)  # names must differ from those of earlier programs
        job = _job_for(config, words, {"array": self._token if fields.get("at_once") else None, "backend": on} | fields)
        self._calls = Calls(Setup(config, absolute(state), job))
        self._numbers = itertools.count()
        self._unfinished: set[JobFuture[Any]] = set()
        self._is_shut_down = _is_exiting.is_set()
        _executors.add(self)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> JobFuture[T]:
        """Submit `fn(*args, **kwargs)` as a job, and return its future at once. A pickling error is raised here."""
        return self._submit(fn, [(args, kwargs)])[0]

    def map(
        self, fn: Callable[..., T], *iterables: Iterable[Any], timeout: float | None = None, chunksize: int = 1
    ) -> Iterator[T]:
        """Submit all the calls together, and yield their results in order. Each is one job: `chunksize` is ignored."""
        deadline = None if timeout is None else time.monotonic() + timeout
        return _results(self._submit(fn, [(args, {}) for args in zip(*iterables, strict=False)]), deadline)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Accept no more calls and, with `wait`, wait for the unfinished ones.

        `cancel_futures` cancels the calls that are not running. Ctrl-C during the wait cancels all of them.
        """
        self._is_shut_down = True
        loop.shared_loop().call_soon_threadsafe(self._calls.close_when_idle)
        for future in list(self._unfinished) if cancel_futures else ():
            if not future.running():
                future.cancel()
        if wait and not is_in_callback.get():  # a callback would wait for itself
            try:
                for future in list(self._unfinished):
                    while concurrent.futures.wait([future], CTRL_C_S).not_done:
                        pass
            finally:
                self._abort()

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is KeyboardInterrupt:
            self._abort()
        else:
            self.shutdown()

    def _abort(self) -> None:
        self._is_shut_down = True
        for future in list(self._unfinished):
            future.cancel()
        try:
            loop.run(self._calls.until_closed(), _CLOSING_S)
        except TimeoutError:
            log.warning("the backend does not answer, so cancelled jobs or their pickles may be left there")
        _executors.discard(self)

    def _submit(self, fn: Callable[..., T], arguments: list[tuple[Any, dict[str, Any]]]) -> list[JobFuture[T]]:
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        if self not in _executors:
            raise RuntimeError("this Executor is a copy from before a fork; make another in this process")
        function, pickles = pickling.function_of(fn), list(map(pickling.dumps, arguments))
        origin = Origin(os.getcwd(), tuple(os.environ.items()))
        stem = f"{self._prefix or function.tool}-{self._token}"
        calls = [Call(f"{stem}-{next(self._numbers)}", function, each, origin, self._calls) for each in pickles]
        for call in calls:
            self._unfinished.add(call.future)
            call.future.add_done_callback(self._finished)
        if calls:
            loop.shared_loop().call_soon_threadsafe(self._calls.add, calls)
        return [call.future for call in calls]

    def _finished(self, future: Any) -> None:
        if future.cancelled():
            future.set_running_or_notify_cancel()  # this wakes `wait` and `as_completed`
            loop.shared_loop().call_soon_threadsafe(self._calls.cancel, future.name)
        self._unfinished.discard(future)


def _job_for(config: Config | str | None, python: list[str], fields: dict[str, Any]) -> Job:
    """The template for every call's job. It is confined to the backend that gets the pickles."""
    for key in sorted(_NOT_TAKEN.keys() & fields.keys()):
        raise InputError(_NOT_TAKEN[key], key)
    checked = config if isinstance(config, Config) else Config.load(config) if config else Config()
    given = {key: value for key, value in fields.items() if value is not None}
    with of_one_job():
        [(job, _)] = checked.preview([{"command": python, "tool": "function"} | given])
    if config is None and not job.backend and shutil.which("sbatch"):
        log.warning(
            'calls run on this machine, although sbatch is on PATH; add on="slurm", or on="local" if you mean it'
        )
    return replace(job, tool=given.get("tool"), backend=workdir_for(checked, job).backend)


def _results(futures: list[JobFuture[T]], deadline: float | None) -> Iterator[T]:
    """As with other executors, the rest are cancelled once a call has raised, or the caller has stopped reading."""
    futures.reverse()
    try:
        while futures:
            futures[-1].result(deadline and deadline - time.monotonic())
            yield futures.pop().result()
    finally:
        for future in futures:
            future.cancel()


def _at_exit() -> None:
    """A program waits for its calls, as with other executors, unless Ctrl-C has ended it."""
    _is_exiting.set()
    for executor in list(_executors):
        executor.__exit__(getattr(sys, "last_type", None) if not hasattr(sys, "ps1") else None)


_executors: set[Executor] = set()
_is_exiting = threading.Event()
os.register_at_fork(after_in_child=_executors.clear)
loop.at_exit(_at_exit)
