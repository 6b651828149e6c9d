"""The API for a process that is not the runner."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Self

from asyncrunner import backends
from asyncrunner.api import logins
from asyncrunner.api.queries import Queries, as_list
from asyncrunner.backends import registry
from asyncrunner.backends.base import Backend
from asyncrunner.config.jobs import read_resources
from asyncrunner.model.records import JobRecord
from asyncrunner.store.folder import Folder, Taken
from asyncrunner.store.store import Request, Store

_POLL_S = 0.1
_RUNNER_ANSWERS_S = 3


class StateFolder(Queries):
    """The jobs in a state folder, whether or not a runner is alive. It needs no config, and resubmits nothing."""

    async def __aenter__(self) -> Self:
        store = Store(self._state, Folder(self._state).database_url(), self._clock)
        await store.open(as_runner=False)
        self._opened = store
        return self

    async def __aexit__(self, *_: object) -> None:
        store, self._opened = self._store, None
        await store.close()

    async def has_runner(self) -> bool:
        """Without one, jobs run on, but their states here are as the last runner left them."""
        return await self._store.has_runner()

    async def cancel(self, names: str | Iterable[str], *, timeout: float = 60) -> list[JobRecord]:
        """As `Runner.cancel`."""
        return await self._records(await self._order(Request("cancel", as_list(names)), timeout))

    async def retry(self, names: str | Iterable[str], **resources: str | int | None) -> list[JobRecord]:
        """As `Runner.retry`. The attempts start when a runner is there to start them."""
        return await self._records(await self._order(Request("retry", as_list(names), read_resources(resources)), 60))

    async def forget(self, names: str | Iterable[str]) -> list[str]:
        """As `Runner.forget`."""
        await self._order(Request("forget", listed := as_list(names)), 60 + len(listed) / 100)
        return await self._gone(listed)

    async def _is_watched(self) -> bool:
        return await self.has_runner()

    async def _order(self, order: Request, timeout: float) -> list[str]:
        """Leave the request for the runner, and stand in for it while there is none."""
        await self._check_known(names := order.names)
        request = await self._store.post(order)
        if order.action == "cancel":
            await logins.offer_for_unfinished_jobs(self._state, {})
        if self._store.folder.database_url() and not await self.has_runner():
            timeout = 0  # only a handler can serve it
        pending, is_standing_in = names if order.action == "cancel" else [], False
        async with AsyncExitStack() as stack:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    # A runner whose lock was deleted may be alive, and standing in would depose it.
                    has_hidden_runner = self._store.folder.lacks_its_lock() and await self._is_served(request)
                    while True:
                        is_standing_in = is_standing_in or has_hidden_runner or await self._stand_in(stack)
                        if not await self._store.has_request(request):
                            pending = await self._store.still_live(pending)
                            if not pending:
                                break
                        await asyncio.sleep(_POLL_S)
        return names

    async def _is_served(self, request: int) -> bool:
        for _ in range(round(_RUNNER_ANSWERS_S / _POLL_S)):
            await asyncio.sleep(_POLL_S)
            if not await self._store.has_request(request):
                return True
        return False

    async def _stand_in(self, stack: AsyncExitStack) -> bool:
        if self._store.folder.database_url() or await self.has_runner():
            return False
        from asyncrunner.engine.engine import Engine
        from asyncrunner.engine.ownership import Ownership

        try:
            engine = await Engine.start(
                Ownership(Store(self._state, None, self._clock)), None, self._clock, resume=False
            )
        except Taken:
            return False
        stack.push_async_callback(engine.stop, drain=False)
        return True

    @asynccontextmanager
    async def _backend(self, name: str) -> AsyncIterator[Backend]:
        settings = (await self._store.backends(registry.decode_settings))[name]
        await logins.offer({name: settings})
        backend = backends.create(settings, self._store.folder.path, self._clock)
        try:
            yield backend
        finally:
            await backend.close()
