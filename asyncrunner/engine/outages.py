"""Whether a backend answers, and which of its nodes are bad."""

import logging
import shlex
from collections.abc import Callable

from msgspec.structs import replace

from asyncrunner.backends.base import Forbidden, LoginNeeded, Misconfigured, Unreachable
from asyncrunner.model.clock import Clock
from asyncrunner.model.records import BackendHealth, BadNode
from asyncrunner.store.store import Store

log = logging.getLogger("asyncrunner")


class Outages:
    """One backend's troubles, as its stages report them. They are stored, so that `status` can show them."""

    def __init__(
        self, name: str, store: Store, clock: Clock, count_outage: Callable[[], None], bad_nodes: list[BadNode]
    ) -> None:
        self._count_outage = count_outage
        self._store = store
        self._clock = clock
        self._problems: dict[object, Unreachable] = {}
        self._shown = BackendHealth(name=name, bad_nodes=bad_nodes)
        self.has_answered = False
        store.save_health(self._shown)

    @property
    def is_answering(self) -> bool:
        return not self._problems

    @property
    def bad_nodes(self) -> list[BadNode]:
        return self._shown.bad_nodes

    def show_bad_nodes(self, nodes: list[BadNode]) -> None:
        self._shown = replace(self._shown, bad_nodes=nodes)
        self._store.save_health(self._shown)

    def report(self, reporter: object, problem: Unreachable | None) -> None:
        if problem:
            self._problems[reporter] = problem
        elif self._problems.pop(reporter, None) is None:
            return
        # A lost login is shown first, since it may have caused the other problems.
        name = self._shown.name
        problem = max(self._problems.values(), key=lambda each: isinstance(each, LoginNeeded), default=None)
        health = BackendHealth(name=name, bad_nodes=self.bad_nodes)
        if problem:
            # If the backend has answered before, a failed login is more likely an outage than a wrong setting.
            needs_repair = isinstance(problem, Forbidden if self.has_answered else Misconfigured)
            since = self._shown.since or self._clock.now()
            health = replace(health, problem=str(problem), since=since, needs_repair=needs_repair)
        if isinstance(problem, LoginNeeded):
            command = shlex.join(["asyncrunner", "login", "--state", str(self._store.folder.path), name])
            health = replace(health, problem=problem.with_command(command), needs_login=True)
        if health == self._shown:
            return
        if not problem:
            log.warning("backend %s answers again", name)
        elif health.needs_login and not self._shown.needs_login:
            log.warning("backend %s: %s", name, health.problem)
        elif not self._shown.problem:
            log.warning("backend %s: %s; trying again", name, problem)
        if problem and not self._shown.problem:
            self._count_outage()
        self._shown = health
        self._store.save_health(health)
