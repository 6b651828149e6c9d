"""A pool's schedds, by name. None is the default one, which may be another tomorrow.

A site's condor_submit may send each batch to a schedd of its choice, and need not say which. So a batch is searched for
by its key, and from then on its schedd is named in every call.
"""

import asyncio
from shlex import quote

from msgspec import Struct

from asyncrunner.backends.base import Misconfigured, Unreachable, cancel_all
from asyncrunner.backends.htcondor.ads import Ad, Status
from asyncrunner.backends.htcondor.commands import Commands
from asyncrunner.backends.htcondor.submission import KEY_ATTRIBUTE


class Search(Struct):
    """What the schedds answered when asked for one batch."""

    ad: Ad | None = None
    silent: dict[str | None, Unreachable] = {}
    has_answer: bool = False  # from any schedd
    silent_collector: Unreachable | None = None  # so there may be schedds that were not asked

    @property
    def doubt(self) -> Unreachable | None:
        """Why a batch that was not found may be there all the same."""
        return next(iter(self.silent.values()), self.silent_collector)


class Schedds:
    """Finds the schedd that has a batch, asking first the one that had the last."""

    def __init__(self, commands: Commands) -> None:
        self._commands = commands
        self.last_used: str | None = None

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
                await cancel_all(queries)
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
