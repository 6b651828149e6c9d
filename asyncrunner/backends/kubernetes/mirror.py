"""One list-and-watch: keeps a copy of our Jobs, or of our Pods, and tells of each change."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Callable
from typing import Generic, TypeVar

import aiohttp
import msgspec

from asyncrunner.backends.base import Misconfigured, Unreachable, note_unknown
from asyncrunner.backends.kubernetes.api import Api, Denied, decode
from asyncrunner.backends.kubernetes.manifest import OURS
from asyncrunner.backends.kubernetes.objects import Job, Pod

log = logging.getLogger("asyncrunner")

T = TypeVar("T", Job, Pod)

MAX_BACKOFF, MAX_BACKOFF_MISCONFIGURED = 8, 60
GATHERING = 0.05  # seconds between reads, unless we are behind: waking up costs more than an event does


class _Change(msgspec.Struct):
    """One line of a watch."""

    type: str
    object: msgspec.Raw


class Mirror(Generic[T]):
    """Lists once, then watches, and lists again whenever the watch cannot go on."""

    def __init__(self, api: Api, kind: type[T], path: str, changed: Callable[[T, bool], None]) -> None:
        """`changed` gets an object and whether it is gone. A deleted object comes with its last status."""
        self._api = api
        self._kind: type[T] = kind
        self._path = path
        self._changed: Callable[[T, bool], None] = changed
        self._known: dict[str, T] = {}  # by uid
        self.is_current = False
        self.problem: Unreachable | None = None

    async def run(self) -> None:
        failures = 0
        while True:
            try:
                version = await self._list()
                self.is_current, self.problem = True, None
                while version := await self._watch(version):
                    failures = 0
            except Unreachable as error:
                # A watch may break for no reason of note. Only a list that fails is an outage.
                self.problem = error if not self.is_current or isinstance(error, Misconfigured) else None
            except Exception:
                log.exception("internal error; jobs are safe, and this will be tried again")
            self.is_current, failures = False, failures + 1
            longest = MAX_BACKOFF_MISCONFIGURED if isinstance(self.problem, Misconfigured) else MAX_BACKOFF
            await asyncio.sleep(min(0.1 * 2 ** min(failures, 10), longest))

    async def _list(self) -> str:
        items, version = await self._api.list(self._kind, self._path, labelSelector=OURS)
        listed = {item.metadata.uid for item in items}
        for item in [item for uid, item in self._known.items() if uid not in listed]:
            self._note(item, is_gone=True)
        for item in items:
            self._note(item, is_gone=False)
        return version

    async def _watch(self, version: str) -> str:
        """The version from which to go on, or an empty string if a new list is needed.

        The server is asked to end the stream before our time limit, and sends a bookmark when it does. So a stream that
        is silent to the end has died, or is from a version that the server has not reached.
        """
        query = {"labelSelector": OURS, "resourceVersion": version, "allowWatchBookmarks": "true", "watch": "true"}
        latest = ""
        try:
            async with self._api.stream(
                "GET", self._path, timeoutSeconds=math.ceil(0.7 * self._api.timeout), **query
            ) as response:
                async for line in _lines(response):
                    change = decode(_Change, line)
                    if change.type == "ERROR":  # nearly always 410: the version has expired
                        return ""
                    item = decode(self._kind, change.object)
                    latest = item.metadata.resource_version
                    if change.type in ("ADDED", "MODIFIED", "DELETED"):
                        self._note(item, is_gone=change.type == "DELETED")
                    elif change.type != "BOOKMARK":
                        note_unknown(f"Kubernetes has sent the unknown event {change.type!r}")
        except Denied as denied:
            raise denied.as_outage() from None
        return latest

    def _note(self, item: T, is_gone: bool) -> None:
        item.metadata.resource_version = ""  # so that a change to fields that we do not read is no change
        if is_gone:
            self._known.pop(item.metadata.uid, None)
        elif self._known.get(item.metadata.uid) == item:
            return
        else:
            self._known[item.metadata.uid] = item
        self._changed(item, is_gone)


async def _lines(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """aiohttp's own lines have a limit that an event can pass."""
    begun: list[bytes] = []
    async for chunk in response.content.iter_any():
        *whole, rest = chunk.split(b"\n")
        for part in whole:
            if line := b"".join((*begun, part)):
                yield line
            begun = []
        begun.append(rest)
        await asyncio.sleep(GATHERING * (len(chunk) < 2**16))
