"""A queue's folder, on this machine or behind a transport. Every call may raise Unreachable."""

import fcntl
import os
import shlex
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from posixpath import dirname
from shlex import quote
from typing import Protocol, TypeVar

from asyncrunner.backends.base import Unreachable
from asyncrunner.backends.hanging import in_a_thread
from asyncrunner.backends.meter import timed_call
from asyncrunner.backends.shell.transport import Transport
from asyncrunner.model.clock import Clock

T = TypeVar("T")

ORDERS = "orders"
MOST_READ = 2**20  # bytes of one file at a time
TIME_LIMIT = 20  # seconds

# By batch, each attempt's supervisor, up to the first attempt that is unclaimed. None if the batch's claims are gone.
Owners = dict[str, list[str] | None]


class CannotWrite(Unreachable):
    """The disk answers, but is full or closed to us."""


class QueueFiles(Protocol):
    async def append(self, folder: str, orders: bytes, then_remove: Sequence[str] = ()) -> None:
        """`then_remove` has the keys of batches whose claims are no longer needed. Raises CannotWrite."""

    async def read(self, folder: str, offsets: Mapping[str, int], is_last: bool) -> dict[str, bytes] | None:
        """What each file has gained. None if the queue is gone. With `is_last`, no cache may hide a new file."""

    async def owners(self, folder: str, wanted: Mapping[str, Sequence[int]]) -> Owners:
        """The owners of these attempts, by batch. No cache may hide a claim."""


class LocalQueueFiles:
    """With `locks`, orders are appended under the lock that a local supervisor takes before it closes."""

    def __init__(self, clock: Clock, locks: bool) -> None:
        self._clock = clock
        self._locks = locks

    async def append(self, folder: str, orders: bytes, then_remove: Sequence[str] = ()) -> None:
        def append() -> None:
            with open(f"{folder}/{ORDERS}", "ab") as file:
                if self._locks:
                    fcntl.flock(file, fcntl.LOCK_EX)
                file.write(orders)
            for key in then_remove:
                shutil.rmtree(f"{folder}/{key}", ignore_errors=True)

        await self.in_a_thread(append, CannotWrite)

    async def read(self, folder: str, offsets: Mapping[str, int], is_last: bool) -> dict[str, bytes] | None:
        def read() -> dict[str, bytes] | None:
            try:
                os.stat(f"{folder}/{ORDERS}")
            except (FileNotFoundError, NotADirectoryError):
                return None
            if is_last:
                _refresh(folder)
            texts = dict.fromkeys(offsets, b"")
            for name, offset in offsets.items():
                with suppress(FileNotFoundError), open(f"{folder}/{name}", "rb") as file:
                    texts[name] = os.pread(file.fileno(), MOST_READ, offset)
            return texts

        return await self.in_a_thread(read)

    async def owners(self, folder: str, wanted: Mapping[str, Sequence[int]]) -> Owners:
        def of_batch(claims: Path, indices: Sequence[int]) -> list[str] | None:
            if not claims.exists():
                return None
            _refresh(str(claims))
            names = []
            with suppress(FileNotFoundError):
                for index in indices:
                    names.append((claims / str(index)).read_text(errors="replace").strip())
            return names

        return await self.in_a_thread(lambda: {key: of_batch(Path(folder, key), some) for key, some in wanted.items()})

    async def in_a_thread(self, work: Callable[[], T], problem: type[Unreachable] = Unreachable) -> T:
        try:
            with timed_call(self._clock):
                return await in_a_thread(work, None)
        except OSError as error:
            raise problem(f"cannot use the jobs' files: {error}") from None


def _refresh(folder: str) -> None:
    """Touches the folder, since NFS caches that a name is missing until it sees the folder change."""
    with suppress(OSError):
        os.utime(folder)


_READ = f"""_ar_queue() {{
    cd -- "$1" 2>&1 && ls {ORDERS} 2>&1 || return
    [ -z "$2" ] || touch . 2>/dev/null
    shift 2
    while [ $# -gt 0 ]; do
        printf '\\n%s\\n' '~'; [ ! -f "$1" ] || tail -c +$(($2 + 1)) "$1" | head -c {MOST_READ} || return
        shift 2
    done
    printf '\\n%s\\n' '~'
}}
export -f _ar_queue"""
_BETWEEN = b"\n~\n"  # no line of ours is so short
_OWNERS = """_ar_owners() {
    cd -- "$1" 2>&1 || return 0
    echo entered; touch . 2>/dev/null; shift
    for index; do [ -e $index ] || break; name=; read -r name <$index; echo "$name"; done
}"""
_GONE = (b"No such file", b"Not a directory")


class RemoteQueueFiles:
    """Each call is one round trip."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def append(self, folder: str, orders: bytes, then_remove: Sequence[str] = ()) -> None:
        tidy = f"(rm -rf -- {shlex.join(then_remove)} >/dev/null 2>&1 </dev/null &)" if then_remove else ":"
        command = f"{{ cd -- {quote(folder)} && cat >>{ORDERS} && {tidy}; }}"
        result = await self._transport.run(command, stdin=orders.decode())
        if result.status:
            raise CannotWrite(f"cannot write in {folder} on {self._transport.where}: {result.complaint}")

    async def read(self, folder: str, offsets: Mapping[str, int], is_last: bool) -> dict[str, bytes] | None:
        words = [folder, "last" * is_last, *(word for name, offset in offsets.items() for word in (name, str(offset)))]
        [answer] = await self._transport.read_each([f"_ar_queue {shlex.join(words)}"], TIME_LIMIT, _READ)
        first, *texts = (answer or b"").split(_BETWEEN)
        if len(texts) == len(offsets) + 1:
            return dict(zip(offsets, texts, strict=False))
        if any(words in first for words in _GONE):
            return None
        why = first.decode(errors="replace").split(": ")[-1].strip() if answer else "it does not answer"
        raise Unreachable(f"cannot read the bundles' results in {dirname(folder)}: {why}")

    async def owners(self, folder: str, wanted: Mapping[str, Sequence[int]]) -> Owners:
        commands = [f"(_ar_owners {quote(f'{folder}/{key}')} {' '.join(map(str, wanted[key]))})" for key in wanted]
        found: Owners = {}
        for key, answer in zip(wanted, await self._transport.run_each(commands, _OWNERS), strict=True):
            first, *names = answer.decode(errors="replace").splitlines() or [""]
            if first != "entered" and not any(words in answer for words in _GONE):
                raise Unreachable(f"cannot read {folder}/{key} on {self._transport.where}: {first}")
            found[key] = names if first == "entered" else None
        return found
