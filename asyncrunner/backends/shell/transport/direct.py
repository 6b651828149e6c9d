"""Commands on this machine."""

import asyncio
import os
import signal
from contextlib import ExitStack, suppress
from subprocess import PIPE, Popen

from asyncrunner.backends.base import Misconfigured, Unreachable
from asyncrunner.backends.hanging import in_a_thread
from asyncrunner.backends.shell.transport.base import INTERPRETER, Transport


class DirectTransport(Transport):
    """Each script is a child process."""

    is_here = True
    where = "this machine"

    async def _execute(self, script: bytes) -> tuple[int, bytes, bytes]:
        try:
            # Not by the event loop: uvloop forks, which blocks it for longer the more jobs there are in memory.
            process = Popen(
                INTERPRETER, stdin=PIPE, stdout=PIPE, stderr=PIPE, cwd=_living_folder(), start_new_session=True
            )
        except FileNotFoundError:
            raise Misconfigured("bash is not on PATH; install it, or add its folder to PATH") from None
        except OSError as error:
            raise Unreachable(f"cannot start a command: {error.strerror}") from None
        try:
            return await _communicate(process, script)
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(TimeoutError):  # a process stuck on a dead file server does not even die
                await in_a_thread(process.wait, 2)
            raise

    async def close(self) -> None:
        pass


async def _communicate(process: Popen[bytes], script: bytes) -> tuple[int, bytes, bytes]:
    loop, outputs = asyncio.get_running_loop(), (_Output(), _Output())
    with ExitStack() as pipes:
        for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
            pipes.enter_context(pipe)
        for pipe, output in zip((process.stdout, process.stderr), outputs, strict=True):
            pipes.callback((await loop.connect_read_pipe(output, pipe))[0].close)
        stdin, _ = await loop.connect_write_pipe(asyncio.Protocol, process.stdin)
        pipes.callback(lambda: stdin.get_write_buffer_size() and stdin.abort())
        stdin.write(script)
        stdin.close()
        stdout, stderr = [await output.whole() for output in outputs]
    return await in_a_thread(process.wait, None), stdout, stderr


class _Output(asyncio.Protocol):
    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._has_ended = asyncio.Event()

    def __call__(self) -> "_Output":
        return self

    def data_received(self, data: bytes) -> None:
        self._chunks.append(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._has_ended.set()

    async def whole(self) -> bytes:
        await self._has_ended.wait()
        return b"".join(self._chunks)


def _living_folder() -> str | None:
    """None for our own, unless that has been removed: sbatch and condor_submit fail in such a one."""
    try:
        os.getcwd()
    except OSError:
        return "/"
    return None
