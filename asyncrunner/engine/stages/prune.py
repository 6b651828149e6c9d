"""Removes the jobs that ended longer ago than the retention, with their scripts and logs."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from asyncrunner.backends.base import Backend, Unreachable
from asyncrunner.engine.live_jobs import LiveJobs
from asyncrunner.engine.worker import Worker
from asyncrunner.model.state import Cleanup, shared_path
from asyncrunner.store.store import Store

SHARED_FOR = 2 * 86400  # seconds after which no new batch can be using a shared file
SWEPT_AT_ONCE = 100


class PruneStage(Worker):
    """Deletes the rows and records their files, which are then removed when their backend answers."""

    def __init__(
        self, retention: float, live: LiveJobs, store: Store, backend: Callable[[str], Backend | None]
    ) -> None:
        super().__init__(live)
        self._retention = retention
        self._store = store
        self._backend = backend

    async def turn(self) -> float:
        pruning, cutoff = self._store.pruning, self._clock.now() - self._retention
        while names := await pruning.ended_before(cutoff):
            async with self._live.loading:  # so that no retry is under way
                await self._store.flush()
                await pruning.forget_jobs(names, cutoff)
        await pruning.forget_the_rest(cutoff)
        due: dict[str, dict[str, Cleanup]] = defaultdict(dict)
        for key, cleanup in (await pruning.cleanups()).items():
            if cleanup.not_before <= self._clock.now():
                due[cleanup.backend][key] = cleanup
        for name, cleanups in due.items():
            with suppress(Unreachable):  # its files wait for the next turn
                for start in range(0, len(keys := list(cleanups)), SWEPT_AT_ONCE):
                    if backend := self._backend(name):
                        await self._sweep(backend, {key: cleanups[key] for key in keys[start : start + SWEPT_AT_ONCE]})
        return min(max(self._retention / 10, 1), 3600)

    async def _sweep(self, backend: Backend, cleanups: dict[str, Cleanup]) -> None:
        await backend.sweep([cleanup for cleanup in cleanups.values() if not await self._is_in_use(cleanup)])
        left = {
            f"{cleanup.backend} {path}": Cleanup(
                backend=cleanup.backend, shared_file=path, not_before=self._clock.now() + SHARED_FOR
            )
            for cleanup in cleanups.values()
            if (path := shared_path(cleanup.cursor))
        }
        await self._store.pruning.note_swept(list(cleanups), left)

    async def _is_in_use(self, cleanup: Cleanup) -> bool:
        """A shared file that is in use is cleaned up later, with the last batch that uses it."""
        return bool(cleanup.shared_file) and await self._store.pruning.has_batch(
            lambda batch: shared_path(batch.cursor) == cleanup.shared_file
        )
