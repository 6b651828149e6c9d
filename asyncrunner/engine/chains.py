"""The jobs of one submission that have an `after`: whether they can ever start, and in what order to store them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from asyncrunner.model.after import TOOL, keys_in, keys_of
from asyncrunner.model.errors import InputError
from asyncrunner.model.spec import Job
from asyncrunner.model.state import JobState
from asyncrunner.store import chains as queries
from asyncrunner.store.store import Store

Named = tuple[str, Job]


class Chains:
    """Pass every job of the submission to `note`, and then call `check`."""

    def __init__(self, jobs: Iterable[Named]) -> None:
        self._jobs = jobs
        self._chained = {name: (position, spec) for position, (name, spec) in enumerate(jobs) if spec.after}
        self.keys = {key for _, spec in self._chained.values() for key in keys_in(spec.after)}
        self._unmatched = set(self.keys)
        self._with_new_jobs: set[str] = set()  # keys
        self._ran_at: dict[str, float] = {}  # by name, for those with an `after`
        self._order: list[str] = []
        self.known: set[str] = set()  # names of the submitted jobs that the store has already

    def note(self, jobs: Iterable[Named], known: Mapping[str, JobState]) -> None:
        for name, spec in jobs:
            keys = self.keys.intersection(keys_of(name, spec.tool, spec.array))
            self._unmatched -= keys
            if name in known:
                self.known.add(name)
                if spec.after and (attempts := known[name].attempts) and attempts[-1].queued_at:
                    self._ran_at[name] = attempts[-1].queued_at
            else:
                self._with_new_jobs |= keys

    async def outdated(self, store: Store) -> list[str]:
        """Known jobs that must run again because they have gained a predecessor, as a merge does a new sample."""
        came = dict(await store.ask(queries.last_submitted, self.keys)) if self._ran_at else {}
        return [
            name
            for name, (_, spec) in self._chained.items()
            if name in self.known
            and any(
                key in self._with_new_jobs or came.get(key, 0) > self._ran_at.get(name, math.inf)
                for key in keys_in(spec.after)
            )
        ]

    async def check(self, store: Store) -> None:
        """Raises InputError for a key in `after` that matches no job, and for a cycle."""
        unknown = self._unmatched.difference(await store.ask(queries.members, self._unmatched))
        for position, spec in self._chained.values() if unknown else ():
            for key in unknown.intersection(keys_in(spec.after)):
                what = f"job of tool {key.removeprefix(TOOL)!r}" if key.startswith(TOOL) else f"job or array {key!r}"
                raise InputError(f"there is no {what}; submit that first, or with this one", position, "after")
        try:
            order = TopologicalSorter(await self._graph(store)).static_order()
            self._order = [node for node in order if node in self._chained]
        except CycleError as error:
            cycle = error.args[1][::-1]
            ours = (
                position
                for name, (position, spec) in self._chained.items()
                if any(key in cycle for key in keys_of(name, spec.tool, spec.array))
            )
            problem = f"jobs would wait for each other ({' after '.join(cycle)}); take one out of `after`"
            raise InputError(problem, next(ours, 0), "after") from None

    async def _graph(self, store: Store) -> dict[str, set[str]]:
        """For each key, the keys that any of its jobs comes after."""
        graph: dict[str, set[str]] = defaultdict(set)
        for name, (_, spec) in self._chained.items():
            for key in keys_of(name, spec.tool, spec.array):
                graph[key].update(keys_in(spec.after) if key == name else [name])
        seen: set[str] = set()
        # A cycle can lead through stored jobs only if a stored job comes after a submitted one.
        keys = self.keys if await store.ask(queries.is_any_awaited, graph.keys()) else set()
        while keys:
            seen |= keys
            edges = [edge for edge in await store.ask(queries.predecessors, keys) if edge[1] not in self.known]
            for key, _, earlier in edges:
                graph[key].add(earlier)
            keys = {earlier for *_, earlier in edges} - seen
        return graph

    def __iter__(self) -> Iterator[Named]:
        """Predecessors first, so that an interrupted submission stores no job without all its predecessors."""
        yield from (each for each in self._jobs if not each[1].after)
        yield from ((name, self._chained[name][1]) for name in self._order)
