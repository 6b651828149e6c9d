"""Removes the jobs that ended longer ago than the retention, with their scripts and logs."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from asyncrunner.backends.base import Backend, Unreachable
from asyncrunner.engine.worker import Worker
from asyncrunner.model.state import Cleanup
from asyncrunner.store.store import Store

SHARED_FOR = 2 * 86400  # seconds after which no new batch can be using a shared file
SWEPT_AT_ONCE = 100


class Pruner(Worker):
    longest_sleep = 3600

    def __init__(
        self, retention: float, store: Store, admission: asyncio.Lock, backend: Callable[[str], Backend | None]
    ) -> None:
        super().__init__()
        self._retention = retention
        self._store = store
        self._admission = admission
        self._backend = backend

    async def turn(self) -> float:
        pruning, cutoff = self._store.pruning, time.time() - self._retention
        while names := await pruning.ended_before(cutoff):
            async with self._admission:  # so that none is just being retried
                await self._store.flush()
                await pruning.forget_jobs(names, cutoff)
        await pruning.forget_the_rest(cutoff)
        due: dict[str, dict[str, Cleanup]] = defaultdict(dict)
        for key, litter in (await pruning.litter()).items():
            if litter.not_before <= time.time():
                due[litter.backend][key] = litter
        for name, heap in due.items():
            with suppress(Unreachable):  # its litter waits for the next turn
                for start in range(0, len(keys := list(heap)), SWEPT_AT_ONCE):
                    if backend := self._backend(name):
                        await self._sweep(backend, {key: heap[key] for key in keys[start : start + SWEPT_AT_ONCE]})
        return max(self._retention / 10, 1)

    async def _sweep(self, backend: Backend, heap: dict[str, Cleanup]) -> None:
        await backend.sweep([litter for litter in heap.values() if not await self._is_in_use(backend, litter)])
        left = {
            f"{litter.backend} {path}": Cleanup(
                backend=litter.backend, shared_file=path, not_before=time.time() + SHARED_FOR
            )
            for litter in heap.values()
            if litter.cursor and (path := backend.shared_file(litter.cursor))
        }
        await self._store.pruning.note_swept(list(heap), left)

    async def _is_in_use(self, backend: Backend, litter: Cleanup) -> bool:
        """If so, the last batch to use it will leave it as litter again."""
        return bool(litter.shared_file) and await self._store.pruning.has_batch(
            lambda batch: backend.shared_file(batch.cursor or "") == litter.shared_file
        )
