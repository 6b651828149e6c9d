"""Pods' logs: fetched while the Pod is there, and read from our copy afterwards."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from pathlib import Path

from asyncrunner.backends.base import LogFile, Shrunk, Unreachable
from asyncrunner.backends.kubernetes.api import Api, Denied, pods_of
from asyncrunner.backends.kubernetes.objects import CONTAINER, Pod
from asyncrunner.backends.shell.logs import LocalLogs
from asyncrunner.diagnosis import scanner
from asyncrunner.diagnosis.scanner import Clues

_NO_LOG = b"unable to retrieve container logs for "  # comes with status 200
TRIES = 3


def address(pod: Pod, container: str) -> str:
    """Stands for a path where we keep no copy."""
    return f"pods/{pod.metadata.name}/{container}"


class PodLogs:
    def __init__(self, api: Api, workdir: Path) -> None:
        self._api = api
        self._copies = LocalLogs(workdir)

    async def inspect(self, logs: Sequence[LogFile]) -> AsyncGenerator[tuple[int, Clues], None]:
        for each in enumerate(await self._inspect(logs)):
            yield each

    async def _inspect(self, logs: Sequence[LogFile]) -> list[Clues]:
        if all(os.path.isabs(file.path) for file in logs):
            return await self._copies._inspect(logs)
        results = []
        for file in logs:
            if os.path.isabs(file.path):
                results += await self._copies._inspect([file])
            else:
                text = await self._fetch(*file.path.split("/")[1:]) or b""
                results.append(await asyncio.to_thread(scanner.inspect_bytes, text, file.at_least))
        return results

    async def read(self, path: str, offset: int) -> AsyncIterator[bytes]:
        if not os.path.isabs(path):
            text = await self._fetch(*path.split("/")[1:])
        elif await asyncio.to_thread(lambda: os.path.exists(self._copies.find(path))):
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

        if (text := await self._fetch(pod.metadata.name, CONTAINER)) is not None:
            try:
                await asyncio.to_thread(write, text)
            except OSError as error:
                raise Unreachable(f"cannot keep a log in {path} ({error.strerror}); check the `workdir`") from None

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
