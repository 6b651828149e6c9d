"""Telling a release that a crashed controller has forgotten from a person's hold, which looks the same."""

import math
import time
from collections.abc import Collection

from asyncrunner.backends.slurm.commands import Commands
from asyncrunner.model.state import Batch

SAVED_WITHIN = 15  # seconds. The controller saves its state at most every 5
SETTLES_WITHIN = 60  # seconds in which it hears from the nodes, and ends the starts that it does not know


class RecentReleases:
    def __init__(self, commands: Commands, cluster: str | None) -> None:
        self._commands = commands
        self._cluster = cluster
        self._when: dict[tuple[str, str], float] = {}  # by key and job id

    def note(self, batch: Batch) -> None:
        self._when[batch.key, str(batch.external_id)] = time.time()

    async def forgotten(self, held: Collection[tuple[str, str]], asked_at: float) -> list[str]:
        """The keys of those among `held`, each of which is given again for as long as it is held."""
        suspects = [each for each in held if self._when.get(each, asked_at) < asked_at]
        uptime = await self._commands.uptime(self._cluster) if suspects else math.inf
        found = [each for each in suspects if uptime <= time.time() - self._when[each] + 1]  # it counts whole seconds
        self._when = {each: t for each, t in self._when.items() if each in found or asked_at - t < SAVED_WITHIN}
        return [key for key, _ in found] if uptime >= SETTLES_WITHIN else []
