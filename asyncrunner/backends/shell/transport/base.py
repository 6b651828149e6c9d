"""What all transports share: how a script travels, its time limit, and telling its output from a login's chatter."""

import asyncio
import re
import secrets
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from msgspec import Struct

from asyncrunner.backends.base import Misconfigured, Unreachable
from asyncrunner.backends.meter import timed_call
from asyncrunner.backends.shell import snippets
from asyncrunner.model.clock import Clock
from asyncrunner.model.units import format_duration

# The script arrives on standard input, so that neither the user's login shell nor a limit on arguments matters.
BASH, RUN_STDIN = ("bash", "--norc", "-c"), 'eval "$(cat)"'

# sshd allows 10 sessions on a connection but frees them late: from 8 at once, some are refused.
MAX_AT_ONCE = 5

_BEGIN = "asyncrunner-output-begins"
_STATUS = "asyncrunner-setup-status"
_TRACE = re.compile(r"^\++ .*", re.M)  # of `set -x`
_USUAL_OPTIONS = "set +Cefu +o pipefail; unset IFS"  # which our scripts count on, and `setup` may have changed

# Each command is tried first, all at once and apart from our own output: a process on a dead mount may not even die.
# Only those that ended in time are then run for their output, which by then comes from the cache.
_TRY_ALL = 'n=0; for each; do { eval "$each" >/dev/null; echo "<$n>"; } & n=$((n + 1)); done; wait'
_READ_EACH = f"""_ar_read_each() {{
    _ar_limit=$1 _ar_boundary=$2 _ar_n=0; shift 2
    _ar_ended=$(timeout $_ar_limit cat < <(
        exec </dev/null 2>/dev/null; timeout -s KILL $_ar_limit bash --norc -c {shlex.quote(_TRY_ALL)} bash "$@"
    ))
    for _ar_each; do
        case $_ar_ended in *"<$_ar_n>"*) printf +; (eval "$_ar_each") ;; esac
        printf $_ar_boundary; _ar_n=$((_ar_n + 1))
    done
}}"""
READS_AT_ONCE = 64


class NoAnswer(Unreachable):
    """The time limit was reached. The command may be slow, or the connection dead."""


class Result(Struct, frozen=True):
    """How a script ended, and what it printed."""

    status: int
    stdout: bytes
    stderr: str

    @property
    def text(self) -> str:
        return self.stdout.decode(errors="replace")

    @property
    def complaint(self) -> str:
        """Standard error on one line, without repeats."""
        return one_line(self.stderr) or f"exit status {self.status}, and no message"

    @property
    def all_words(self) -> str:
        """For a site's wrapper, which may complain on either stream."""
        return one_line(f"{self.stderr}\n{self.text}") or self.complaint


def one_line(text: str) -> str:
    return "; ".join(dict.fromkeys(filter(None, map(str.strip, text.splitlines()))))[:1000]


class Transport(ABC):
    """Runs scripts in bash after the backend's `setup`, a few at once."""

    is_here: bool
    where: str

    def __init__(self, setup: Sequence[str], timeout: float, clock: Clock, before_setup: str = "") -> None:
        self._clock = clock
        self.timeout = timeout
        needs = [need for line in setup for need in snippets.need_module(line)][:1]
        self._before_setup = "\n".join([before_setup, *([snippets.NEED, *needs] if needs else ())])
        self._setup = "\n".join([self._before_setup, *setup, _USUAL_OPTIONS])
        self._unproved = tuple(setup)
        self._slots = asyncio.Semaphore(MAX_AT_ONCE)
        # Its backend sets this. Any host that is to follow the jobs must see that folder.
        self.folder_in_use: Callable[[], str | None] = lambda: None

    async def log_in(self) -> None:  # noqa: B027
        """Connect now, if there is anything to connect to. Otherwise the first command does."""

    async def run(
        self, command: str, *before: str, stdin: str | None = None, shown: str | None = None, is_bulk: bool = False
    ) -> Result:
        """Raises Unreachable unless the script ran to its end.

        Only `command` is logged, or else `shown`. So boilerplate, and whatever has a job's variables, goes in `before`.
        `is_bulk` is for one that carries or searches files. Polls go between those.
        """
        if self._unproved:
            await self._prove_setup()
        end = "" if stdin is None else secrets.token_hex(16)
        last = command if stdin is None else f"{command} <<'{end}'\n{stdin}{end}"
        return await self._run(self._setup, [*before, last], shown or command, is_bulk)

    async def _prove_setup(self) -> None:
        """A line that fails without a word is let pass: a file that is sourced often ends in a test."""
        lines = self._unproved
        script = "\n".join(f"{line}\nprintf '\\n%s\\n' \"{_STATUS} $? {n}\" >&2" for n, line in enumerate(lines))
        # By eval, since where one command goes over several lines, ours between them can be a syntax error.
        result = await self._run(self._before_setup, [f"eval {shlex.quote(script)}"], "the backend's `setup`")
        for said, status, n in re.findall(rf"(.*?)\n{_STATUS} (\d+) (\d+)\n", result.stderr, re.S):
            if int(status) and (words := one_line(_TRACE.sub("", said))):
                raise Misconfigured(
                    f"the backend's `setup` line `{lines[int(n)]}` failed on {self.where} ({words}); "
                    "mend it, or end it with `|| true`"
                )
        self._unproved = ()

    async def _run(self, setup: str, lines: Sequence[str], shown: str, is_bulk: bool = False) -> Result:
        # Within braces, a script that is cut short on the way is a syntax error, and no part of it runs.
        parts = ("{", setup, f"echo {_BEGIN}; echo {_BEGIN} >&2", *lines, "}\n")
        async with self._slots:
            try:
                with timed_call(self._clock, f"on {self.where}: {shown}") as call:
                    async with asyncio.timeout(self.timeout):
                        script = "\n".join(parts).encode(errors="surrogateescape")
                        status, stdout, stderr = await self._execute(script)
                    call.status = f"exit status {status}"
            except TimeoutError:
                raise self._no_answer() from None
        _, begun, output = stdout.partition(f"{_BEGIN}\n".encode())
        result = Result(status, output, stderr.decode(errors="replace").split(f"{_BEGIN}\n", 1)[-1])
        if not begun:
            raise Misconfigured(
                f"cannot run commands on {self.where} ({result.complaint}); "
                "your account needs a shell there, with bash and `timeout`, and the backend's `setup` must not exit"
            )
        return result

    def _no_answer(self) -> NoAnswer:
        return NoAnswer(f"no answer from {self.where} within {format_duration(self.timeout)}")

    async def run_each(self, commands: Sequence[str], *before: str) -> list[bytes]:
        """The output of each command, in one round trip."""
        if not commands:
            return []
        boundary = secrets.token_hex(16)
        script = "\n".join(f"{command}; printf {boundary}" for command in commands)
        result = await self.run(script, *before, shown="; ".join(commands))
        return self._split(result, boundary, len(commands))

    async def read_each(
        self, commands: Sequence[str], seconds: float, *before: str, is_bulk: bool = False
    ) -> list[bytes | None]:
        """Like `run_each`, for commands that only read files, and that may hang. None for those that take too long."""
        outputs: list[bytes] = []
        for start in range(0, len(commands), READS_AT_ONCE):
            some, boundary = commands[start : start + READS_AT_ONCE], secrets.token_hex(16)
            script = f"_ar_read_each {min(seconds, self.timeout / 2):.1f} {boundary} {shlex.join(some)}"
            result = await self.run(script, _READ_EACH, *before, shown="; ".join(some), is_bulk=is_bulk)
            outputs += self._split(result, boundary, len(some))
        return [output[1:] if output else None for output in outputs]

    def _split(self, result: Result, boundary: str, count: int) -> list[bytes]:
        outputs = result.stdout.split(boundary.encode())[:-1]
        if len(outputs) != count:
            raise Unreachable(f"the answer from {self.where} was cut short: {result.complaint}")
        return outputs

    @abstractmethod
    async def _execute(self, script: bytes) -> tuple[int, bytes, bytes]:
        """Feed the script to a bash that runs RUN_STDIN. When cancelled, leave nothing running for long."""

    async def close(self) -> None:  # noqa: B027
        """Let go of the connection, if there is one."""
