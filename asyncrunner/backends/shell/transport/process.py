"""Running a program to its end, without holding up the event loop."""

import asyncio
import fcntl
import os
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from subprocess import PIPE, Popen
from typing import IO

from asyncrunner.backends.hanging import in_a_thread

_PIPEFUL = 2**20  # bytes


async def run(line: Sequence[str], stdin: bytes = b"") -> tuple[int, bytes, bytes]:
    """Its status, stdout and stderr. When cancelled, it is killed with its children. Raises OSError."""
    # Not by the event loop: uvloop forks, which blocks it for longer the more jobs there are in memory.
    process = Popen(line, bufsize=0, stdin=PIPE, stdout=PIPE, stderr=PIPE, cwd=_living_folder(), start_new_session=True)
    try:
        return await _communicate(process, stdin)
    except BaseException:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with suppress(TimeoutError):  # a process stuck on a dead file server does not even die
            await in_a_thread(process.wait, 2)
        raise


async def _communicate(process: Popen[bytes], script: bytes) -> tuple[int, bytes, bytes]:
    assert process.stdin and process.stdout and process.stderr
    with process.stdin, process.stdout, process.stderr:
        async with asyncio.TaskGroup() as group:
            group.create_task(_write(process.stdin, memoryview(script)))
            stdout, stderr = group.create_task(_read(process.stdout)), group.create_task(_read(process.stderr))
    return await in_a_thread(process.wait, None), stdout.result(), stderr.result()


async def _write(pipe: IO[bytes], data: memoryview) -> None:
    loop = asyncio.get_running_loop()
    os.set_blocking(pipe.fileno(), False)
    with pipe, suppress(BrokenPipeError):
        while data := data[pipe.write(data) or 0 :]:
            await _until_ready(pipe, loop.add_writer, loop.remove_writer)


async def _read(pipe: IO[bytes]) -> bytes:
    loop, chunks = asyncio.get_running_loop(), list[bytes]()
    # A pipeful is read in each turn of the loop, and the queue may have many megabytes.
    with suppress(OSError, AttributeError):
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPEFUL)
    while chunks[-1:] != [b""]:
        await _until_ready(pipe, loop.add_reader, loop.remove_reader)
        chunks.append(os.read(pipe.fileno(), _PIPEFUL))
    return b"".join(chunks)


async def _until_ready(pipe: IO[bytes], watch: Callable[..., None], unwatch: Callable[[int], object]) -> None:
    watch(pipe.fileno(), (is_ready := asyncio.Event()).set)
    try:
        await is_ready.wait()
    finally:
        unwatch(pipe.fileno())


def _living_folder() -> str | None:
    """None for our own, unless that has been removed: sbatch and condor_submit fail in such a one."""
    try:
        os.getcwd()
    except OSError:
        return "/"
    return None
