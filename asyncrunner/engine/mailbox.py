"""Serves what other processes have asked through the store."""

from collections.abc import Awaitable, Callable

from asyncrunner.engine.worker import Worker
from asyncrunner.store.store import Request, Store

POLL_S = 1


class Mailbox(Worker):
    def __init__(self, store: Store, serve: Callable[[Request], Awaitable[set[str]]]) -> None:
        super().__init__()
        self._store = store
        self._serve = serve

    async def turn(self) -> float:
        if await self._store.requests():
            await self._store.flush()  # so that none is still there only for want of a commit
            for key, request in (await self._store.requests()).items():
                if (served := set(request.names) - await self._serve(request)) or not request.names:
                    self._store.mark_served(key, served)
        return POLL_S
