"""A pool's schedds, by name. None is the default one, which may be another tomorrow.

A site's condor_submit may send each batch to a schedd of its choice, and need not say which. So a batch is searched for
by its key, and from then on its schedd is named in every call.
"""

import asyncio
from collections.abc import Collection
from shlex import quote

from msgspec import Struct

from asyncrunner.backends.base import Misconfigured, PollResult, Unreachable
from asyncrunner.backends.htcondor.ads import Ad, Status
from asyncrunner.backends.htcondor.commands import Commands
from asyncrunner.backends.htcondor.settings import HtcondorSettings
from asyncrunner.backends.htcondor.submission import KEY_ATTRIBUTE
from asyncrunner.backends.htcondor.watcher import Watcher


class Search(Struct):
    ad: Ad | None = None
    silent: dict[str | None, Unreachable] = {}
    has_answer: bool = False  # from any schedd
    silent_collector: Unreachable | None = None  # so there may be schedds that were not asked

    @property
    def doubt(self) -> Unreachable | None:
        """Why a batch that was not found may be there all the same."""
        return next(iter(self.silent.values()), self.silent_collector)


class Schedds:
    def __init__(self, commands: Commands, settings: HtcondorSettings) -> None:
        self._commands = commands
        self._settings = settings
        self._watchers: dict[str | None, Watcher] = {}
        self._polls: dict[Watcher, asyncio.Task[PollResult]] = {}
        self.last_used: str | None = None

    def watcher(self, schedd: str | None) -> Watcher:
        if schedd not in self._watchers:
            self._watchers[schedd] = Watcher(self._commands, self._settings, schedd)
        return self._watchers[schedd]

    async def search(self, key: str) -> Search:
        """A held job leaves the queue only by being removed, so the history need not be asked."""
        search, likeliest = Search(), self.last_used
        await self._ask(likeliest, key, search)
        if not search.ad:
            others: set[str | None] = {None}
            try:
                others.update(await self._commands.schedds())
            except Unreachable as error:
                search.silent_collector = error
            others.discard(likeliest)
            queries = [asyncio.create_task(self._ask(schedd, key, search)) for schedd in others]
            try:
                for query in asyncio.as_completed(queries):
                    await query
                    if search.ad:
                        break
            finally:
                await _cancel(queries)
        if search.ad:
            self.last_used = search.ad.schedd
        return search

    async def _ask(self, schedd: str | None, key: str, search: Search) -> None:
        ours = f'{KEY_ATTRIBUTE} =?= "{key}" && JobStatus != {Status.REMOVED:d}'
        try:
            found = await self._commands.queue(
                schedd, f"-constraint {quote(ours)} -limit 1", ("ClusterId", "GlobalJobId", "UserLog")
            )
        except Misconfigured:  # such as the login, which is the same for all
            raise
        except Unreachable as error:
            search.silent[schedd] = error
        else:
            search.ad, search.has_answer = search.ad or next(iter(found), None), True

    @property
    def is_idle(self) -> bool:
        return not self._polls and all(watcher.is_idle for watcher in self._watchers.values())

    async def poll(self) -> PollResult:
        """A frozen schedd takes 20 s to give no answer, so a slow poll is left running for a later call to collect."""
        due = [watcher for watcher in self._watchers.values() if not watcher.is_idle and watcher not in self._polls]
        begun = {watcher: asyncio.create_task(watcher.poll()) for watcher in due}
        self._polls |= begun
        if begun:
            await asyncio.wait(begun.values(), timeout=self._settings.poll if len(self._watchers) > 1 else None)
        # A schedd that was only searched may be someone else's, and closed to us.
        in_use = [watcher for watcher in self._polls if watcher.has_batches or watcher is self.watcher(self.last_used)]
        finished = [self._polls.pop(watcher) for watcher, poll in list(self._polls.items()) if poll.done()]
        whole = PollResult(problem=next((watcher.problem for watcher in in_use if watcher.problem), None))
        for report in (poll.result() for poll in finished if not poll.exception()):
            whole.changes += report.changes
            whole.strays += report.strays
            whole.unsettled |= report.unsettled
        for poll in finished:
            if (error := poll.exception()) and not whole.changes:  # changes are told only once; an error recurs
                raise error
        return whole

    async def close(self) -> None:
        await _cancel(self._polls.values())


async def _cancel(tasks: Collection[asyncio.Task[object]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
