"""Commands on this machine."""

from asyncrunner.backends.base import Misconfigured, Unreachable
from asyncrunner.backends.shell.transport import process
from asyncrunner.backends.shell.transport.base import BASH, RUN_STDIN, Transport


class DirectTransport(Transport):
    """Each script is a child process."""

    is_here = True
    where = "this machine"

    async def _execute(self, script: bytes) -> tuple[int, bytes, bytes]:
        try:
            return await process.run([*BASH, RUN_STDIN], script)
        except FileNotFoundError:
            raise Misconfigured("bash is not on PATH; install it, or add its folder to PATH") from None
        except OSError as error:
            raise Unreachable(f"cannot start a command: {error.strerror}") from None
