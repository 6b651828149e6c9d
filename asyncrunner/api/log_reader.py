"""Showing one stream of a job's output, once or as it grows."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing, suppress

from msgspec import Struct

from asyncrunner.backends.base import Backend, Misconfigured, Shrunk, Unreachable
from asyncrunner.diagnosis.noise import NoiseFilter
from asyncrunner.model.errors import AsyncrunnerError, InputError
from asyncrunner.model.log_files import Stream
from asyncrunner.model.records import AttemptRecord, JobRecord
from asyncrunner.model.state import LIVE_STATES

FOLLOW_S = 1


class LogReader(Struct, frozen=True):
    """Reads one stream of one job. `job` gives its latest record, and `backend` lends a backend by its name."""

    job: Callable[[], Awaitable[JobRecord]]
    backend: Callable[[str], AbstractAsyncContextManager[Backend]]
    stream: Stream
    raw: bool
    tail: int | None  # the most bytes to show of what an attempt had written before the first look

    async def read(self, number: int | None) -> AsyncGenerator[bytes, None]:
        attempt = self._choose(await self.job(), number)
        async with self.backend(attempt.backend) as backend:
            position = self._position(attempt)
            try:
                async with aclosing(position.advance(backend, attempt, is_last=True)) as chunks:
                    async for chunk in chunks:
                        yield chunk
            except OSError as error:
                if isinstance(error, FileNotFoundError) and attempt.bundle:  # there, an empty log has no file
                    return
                why = error.strerror or (
                    "there is no such regular file" if attempt.started_at else "the attempt has not started"
                )
                raise AsyncrunnerError(f"cannot read {getattr(attempt, self.stream)}: {why}") from None

    async def follow(self, only: int | None) -> AsyncGenerator[bytes, None]:
        job = await self.job()
        if job.state in LIVE_STATES:
            number = max(1, len(job.attempts)) if only is None else _checked(job, only)
        else:
            number = self._choose(job, only).number
        while True:
            while (job := await self.job()).state in LIVE_STATES and not _is_submitted(job, number):
                await asyncio.sleep(FOLLOW_S)
            if len(job.attempts) < number:
                return
            async with aclosing(self._follow(job.attempts[number - 1])) as chunks:
                async for chunk in chunks:
                    yield chunk
            if only:
                return
            number += 1

    async def _follow(self, attempt: AttemptRecord) -> AsyncGenerator[bytes, None]:
        position = self._position(attempt)
        async with self.backend(attempt.backend) as backend:
            while True:
                job = await self.job()
                attempt = job.attempts[attempt.number - 1]
                # Only after the diagnosis is it known whether a warning was noise.
                has_ended = attempt.cause is not None or job.state not in LIVE_STATES
                try:
                    with suppress(FileNotFoundError):
                        if getattr(attempt, self.stream) and attempt.started_at:
                            async with aclosing(position.advance(backend, attempt, has_ended)) as chunks:
                                async for chunk in chunks:
                                    yield chunk
                except OSError as error:
                    raise AsyncrunnerError(f"cannot read {getattr(attempt, self.stream)}: {error.strerror}") from None
                except Unreachable as error:
                    if has_ended or isinstance(error, Misconfigured):
                        raise
                if has_ended:
                    return
                await asyncio.sleep(FOLLOW_S)

    def _position(self, attempt: AttemptRecord) -> "_Position":
        has_noise = self.stream == "stderr" or attempt.stdout == attempt.stderr
        return _Position(self.stream, NoiseFilter() if has_noise and not self.raw else None, self.tail)

    def _choose(self, job: JobRecord, number: int | None) -> AttemptRecord:
        candidates = job.attempts if number is None else [job.attempts[_checked(job, number) - 1]]
        submitted = [each for each in candidates if getattr(each, self.stream)]
        if not submitted and job.adopted:
            raise AsyncrunnerError(f"the scheduler does not say where the output of job {job.name!r} went")
        if not submitted:
            raise AsyncrunnerError(f"job {job.name!r} has no output: nothing has run; `asyncrunner explain` says why")
        return next((each for each in reversed(submitted) if each.started_at), submitted[-1])


class _Position(Struct):
    """How far one attempt's log has been read."""

    stream: Stream
    noise: NoiseFilter | None
    tail: int | None
    offset: int | None = None  # None until the first read

    async def advance(self, backend: Backend, attempt: AttemptRecord, is_last: bool) -> AsyncGenerator[bytes, None]:
        has_succeeded = attempt.ended_at is not None and attempt.cause is None and attempt.exit_code == 0
        path = getattr(attempt, self.stream)
        for _ in range(2):
            if self.offset is None:
                self.offset = 0 if self.tail is None else max(0, await backend.logs.size(path) - self.tail)
            try:
                async for data in backend.logs.read(path, self.offset):
                    self.offset += len(data)
                    if shown := self.noise.feed(data, has_succeeded) if self.noise else data:
                        yield shown
                break
            except Shrunk:  # truncated, as by `> /dev/stderr`
                self.offset = None
        if is_last and self.noise and (rest := self.noise.finish()):
            yield rest


def _checked(job: JobRecord, number: int) -> int:
    if not 1 <= number <= len(job.attempts):
        raise InputError(f"job {job.name!r} has no attempt {number}; it has had {len(job.attempts)}")
    return number


def _is_submitted(job: JobRecord, number: int) -> bool:
    """Until it is submitted, an attempt may still be withdrawn."""
    return len(job.attempts) >= number and bool(job.attempts[number - 1].external_id or job.attempts[number - 1].cause)
