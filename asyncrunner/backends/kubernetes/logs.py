"""Pods' logs: fetched while the Pod is there, and read from our copy afterwards."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from asyncrunner.backends.base import LogFile, Shrunk, Unreachable
from asyncrunner.backends.hanging import Turns, in_a_thread
from asyncrunner.backends.kubernetes.api import Api, Denied, pods_of
from asyncrunner.backends.kubernetes.objects import CONTAINER, Pod
from asyncrunner.backends.shell.logs import TIME_LIMIT, TOO_SLOW, LocalLogs, Searches, as_they_are_read
from asyncrunner.diagnosis import scanner
from asyncrunner.diagnosis.scanner import Clues

_NO_LOG = b"unable to retrieve container logs for "  # comes with status 200
_TIMED_OUT = "asyncrunner: the Pod's log could not be read in time"  # stored in place of the log
TRIES = 3


class _Tail(NamedTuple):
    """The last bytes of a log, and the size of all of it."""

    text: bytes
    size: int


def address(pod: Pod, container: str) -> str:
    """Stands in for the path of a log of which we keep no copy."""
    return f"pods/{pod.metadata.name}/{container}"


class PodLogs:
    """Our copies, or else the logs of Pods that are still there."""

    def __init__(self, api: Api, workdir: Path) -> None:
        self._api = api
        self._copies = LocalLogs(workdir)
        self._searches = Searches()
        self._fetches = Turns(8, 2)

    def inspect(self, logs: Sequence[LogFile]) -> AsyncGenerator[tuple[int, Clues], None]:
        return as_they_are_read(map(self._inspect, logs))

    async def _inspect(self, file: LogFile) -> Clues:
        if os.path.isabs(file.path):
            clues = await self._copies.inspect_one(file)
            return TOO_SLOW if clues.last_line == _TIMED_OUT else clues
        async with self._fetches.take():
            text = await self._fetch_in_time(*file.path.split("/")[1:])
            return await self._searches.of_text(file, text or b"")

    async def read(self, path: str, offset: int) -> AsyncIterator[bytes]:
        if await self._has_copy(path):
            async for chunk in self._copies.read(path, offset):
                yield chunk
            return
        text, size = await self._from_its_pod(path)
        if size < offset:  # the kubelet has rotated it
            raise Shrunk
        yield text[max(0, offset - (size - len(text))) :]

    async def size(self, path: str) -> int:
        return await self._copies.size(path) if await self._has_copy(path) else (await self._from_its_pod(path)).size

    async def _has_copy(self, path: str) -> bool:
        return os.path.isabs(path) and await self._copies.find(path) is not None

    async def _from_its_pod(self, path: str) -> _Tail:
        if not os.path.isabs(path):
            tail = await self._fetch(*path.split("/")[1:])
        else:
            pods = await pods_of(self._api, Path(path).parent.name)
            tail = await self._fetch(pods[0].metadata.name, CONTAINER) if pods else None
        if tail is None:
            raise FileNotFoundError(path)
        return tail

    async def keep(self, pod: Pod, path: str) -> None:
        def write(text: bytes) -> None:
            Path(path).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            Path(f"{path}.draft").write_bytes(text)
            os.replace(f"{path}.draft", path)

        try:
            text = await self._fetch_in_time(pod.metadata.name, CONTAINER)
        except TimeoutError:
            text = None if await self._copies.find(path) else f"{_TIMED_OUT}\n".encode()
        try:
            if text is not None:
                await in_a_thread(partial(write, text), TIME_LIMIT)
        except OSError as error:
            why = error.strerror or "it does not answer"
            raise Unreachable(f"cannot keep a log in {path} ({why}); check the `workdir`") from None

    async def _fetch_in_time(self, pod: str, container: str) -> bytes | None:
        """Raises TimeoutError only if the server has answered between two tries, so that its outage loses no log."""
        seconds = min(TIME_LIMIT, 0.9 * self._api.timeout)
        try:
            async with asyncio.timeout(seconds):
                tail = await self._fetch(pod, container)
        except TimeoutError:
            await self._api.list(Pod, "pods", fieldSelector=f"metadata.name={pod}")
            async with asyncio.timeout(seconds):
                tail = await self._fetch(pod, container)
        return tail.text if tail else None

    async def _fetch(self, pod: str, container: str) -> _Tail | None:
        """The tail is cut here, because the server's own limit keeps the start."""
        for tries in range(1, TRIES + 1):
            text, size = bytearray(), 0
            try:
                async with self._api.stream("GET", f"pods/{pod}/log", container=container) as response:
                    async for chunk in response.content.iter_any():
                        text += chunk
                        size += len(chunk)
                        del text[: -scanner.TAIL]
                return None if text.startswith(_NO_LOG) or response.status == 204 else _Tail(bytes(text), size)
            except Denied as denied:
                if denied.status in (400, 404):  # it never ran, or is gone
                    break
                if denied.status < 500:
                    raise denied.as_outage() from None
                await asyncio.sleep(tries)  # its node does not answer, and may never again
        return None
