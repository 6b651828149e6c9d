"""Pods' logs: fetched while the Pod is there, and read from our copy afterwards."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from asyncrunner.backends.base import LogFile, Shrunk, Unreachable
from asyncrunner.backends.hanging import Turns, in_a_thread
from asyncrunner.backends.kubernetes.api import Api, Denied, pods_of
from asyncrunner.backends.kubernetes.objects import CONTAINER, Pod
from asyncrunner.backends.shell.logs import TIME_LIMIT, LocalLogs, Searches, as_they_are_read
from asyncrunner.diagnosis import scanner
from asyncrunner.diagnosis.scanner import Clues

_NO_LOG = b"unable to retrieve container logs for "  # comes with status 200
_TIMED_OUT = "asyncrunner: the Pod's log could not be read in time"  # kept in its place
TRIES = 3


def address(pod: Pod, container: str) -> str:
    """Stands for a path where we keep no copy."""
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
            return Clues(timed_out=True) if clues.last_line == _TIMED_OUT else clues
        async with self._fetches.take():
            text = await self._fetch_in_time(*file.path.split("/")[1:])
            return await self._searches.of_text(file, text or b"")

    async def read(self, path: str, offset: int) -> AsyncIterator[bytes]:
        if not os.path.isabs(path):
            text = await self._fetch(*path.split("/")[1:])
        elif await self._copies.find(path):
            async for chunk in self._copies.read(path, offset):
                yield chunk
            return
        else:
            pods = await pods_of(self._api, Path(path).parent.name)
            text = await self._fetch(pods[0].metadata.name, CONTAINER) if pods else None
        if text is None:
            raise FileNotFoundError(path)
        if len(text) < offset:  # the kubelet has rotated it
            raise Shrunk
        yield text[offset:]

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
        with suppress(TimeoutError):
            return await asyncio.wait_for(self._fetch(pod, container), seconds)
        await self._api.list(Pod, "pods", fieldSelector=f"metadata.name={pod}")
        return await asyncio.wait_for(self._fetch(pod, container), seconds)

    async def _fetch(self, pod: str, container: str) -> bytes | None:
        """The tail is cut here, because the server's own limit keeps the start."""
        for tries in range(1, TRIES + 1):
            text = bytearray()
            try:
                async with self._api.stream("GET", f"pods/{pod}/log", container=container) as response:
                    async for chunk in response.content.iter_any():
                        text += chunk
                        del text[: -scanner.TAIL]
                return None if text.startswith(_NO_LOG) or response.status == 204 else bytes(text)
            except Denied as denied:
                if denied.status in (400, 404):  # it never ran, or is gone
                    break
                if denied.status < 500:
                    raise denied.as_outage() from None
                await asyncio.sleep(tries)  # its node does not answer, and may never again
        return None
