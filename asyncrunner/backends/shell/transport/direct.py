"""Commands on this machine."""

import asyncio
import os
import signal
from asyncio.subprocess import PIPE
from contextlib import suppress

from asyncrunner.backends.base import Misconfigured, Unreachable
from asyncrunner.backends.shell.transport.base import INTERPRETER, Transport


class DirectTransport(Transport):
    """Each script is a child process."""

    is_here = True
    where = "this machine"

    async def _execute(self, script: bytes) -> tuple[int, bytes, bytes]:
        try:
            process = await asyncio.create_subprocess_exec(
                *INTERPRETER, stdin=PIPE, stdout=PIPE, stderr=PIPE, cwd=_living_folder(), start_new_session=True
            )
        except FileNotFoundError:
            raise Misconfigured("bash is not on PATH; install it, or add its folder to PATH") from None
        except OSError as error:
            raise Unreachable(f"cannot start a command: {error.strerror}") from None
        try:
            stdout, stderr = await process.communicate(script)
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(TimeoutError):  # a process stuck on a dead file server does not even die
                await asyncio.wait_for(process.communicate(), 2)
            raise
        return await process.wait(), stdout, stderr


def _living_folder() -> str | None:
    """None for our own, unless that has been removed: sbatch and condor_submit fail in such a one."""
    try:
        os.getcwd()
    except OSError:
        return "/"
    return None
