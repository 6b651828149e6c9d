"""The future of one call, and how its job's end becomes a result or an exception."""

import json
import pickle
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from asyncrunner import AsyncrunnerError, JobRecord
from asyncrunner.futures import node
from asyncrunner.handover.place import Place
from asyncrunner.synchronous.follower import failure_in_words, has_own_error

T = TypeVar("T")

_NOT_FOUND = 127  # the shell's exit code
# A signal that goes to another thread does not end a wait, and Python acts on it only afterwards. So waits are short.
CTRL_C_S = 1


class JobFailed(AsyncrunnerError):
    """A call's job ended without the function returning or raising, as when it was killed.

    The message is the diagnosis, and `record` is the job's JobRecord.
    """

    def __init__(self, message: str, record: JobRecord) -> None:
        super().__init__(message, record)
        self.record = record

    def __str__(self) -> str:
        return str(self.args[0])


class RemoteTraceback(Exception):
    """As the `__cause__` of a function's exception, it shows where that was raised."""


class _Call(Protocol):
    name: str

    def look_up(self) -> JobRecord: ...

    def is_running(self) -> bool: ...


class JobFuture(Future[T]):
    """Unlike other futures, it can be cancelled while it runs, which ends its job."""

    def __init__(self, call: _Call) -> None:
        super().__init__()
        self._call = call

    @property
    def name(self) -> str:
        """The job's name, as `asyncrunner logs` takes it."""
        return self._call.name

    def record(self) -> JobRecord:
        """Return the job's current record. It waits for the submission, and raises UnknownJob if there was none."""
        return self._call.look_up()

    def result(self, timeout: float | None = None) -> T:
        if timeout is None:
            self.exception()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        while timeout is None:
            with suppress(TimeoutError):
                return super().exception(CTRL_C_S)
        return super().exception(timeout)

    def running(self) -> bool:
        return not self.done() and self._call.is_running()


def settle(future: JobFuture[Any], record: JobRecord, result: bytes | None, place: Place) -> None:
    """`result` is the file that the last attempt left."""
    with suppress(InvalidStateError):  # it has just been cancelled
        if record.state == "succeeded" and result and result.startswith(node.RETURNED):
            try:
                value = pickle.loads(memoryview(result)[len(node.RETURNED) :])
            except Exception as error:
                error.add_note(f"The job {record.name} succeeded, but its result could not be unpickled.")
                future.set_exception(error)
            else:
                future.set_result(value)
        else:
            future.set_exception(_failure(record, result, place))


def _failure(record: JobRecord, result: bytes | None, place: Place) -> BaseException:
    if record.state == "succeeded":
        why = "did the function call os._exit, or does the node see another folder as the workdir?"
        return JobFailed(f"job {record.name} exited with 0, but left no result; {why}", record)
    diagnosis, last = failure_in_words(record, place), record.attempts[-1] if record.attempts else None
    if last and last.exit_code == _NOT_FOUND and not result:
        python = record.job.command[bool(record.job.script)]
        diagnosis += f"\nIf the node has no {python!r}, give Executor the `python` that it has, or a list of words."
    if not (has_own_error(record) and result and result.startswith(node.RAISED)):
        return JobFailed(diagnosis, record)
    _, trace, pickled = result.split(b"\n", 2)
    try:
        error: object = pickle.loads(pickled)
    except Exception:  # as when its class takes other arguments than it keeps
        error = None
    if not (isinstance(error, BaseException) and error):  # a future takes a false exception for none
        error = JobFailed(diagnosis, record)
    # Not by assignment, which a frozen dataclass refuses.
    BaseException.__setattr__(error, "__cause__", RemoteTraceback(f"\n{json.loads(trace)}\n{diagnosis}"))
    return error
