"""Telling a release that a crashed controller has forgotten from a person's hold, which looks the same."""

import math
from collections.abc import Mapping

from asyncrunner.backends.slurm.commands import Commands
from asyncrunner.backends.slurm.queue import Listing
from asyncrunner.model.clock import Clock
from asyncrunner.model.state import Batch

SAVED_WITHIN = 15  # seconds. The controller saves its state at most every 5
SETTLES_WITHIN = 60  # seconds in which it hears from the nodes, and ends the starts that it does not know


class RecentReleases:
    """The releases that the controller may not have saved yet."""

    def __init__(self, commands: Commands, cluster: str | None, clock: Clock) -> None:
        self._clock = clock
        self._commands = commands
        self._cluster = cluster
        self._when: dict[tuple[str, str], float] = {}  # by key and job id

    def note(self, batch: Batch) -> None:
        self._when[batch.key, str(batch.external_id)] = self._clock.monotonic()

    async def forgotten(self, held: Mapping[tuple[str, str], Listing], asked_at: float) -> list[str]:
        """The keys of the held batches whose release was forgotten. Each is returned for as long as it stays held."""
        suspects = {each for each in held if self._when.get(each, asked_at) < asked_at}
        uptime = (await self._commands.configuration(self._cluster)).uptime_s if suspects else math.inf
        booted_by = self._clock.monotonic() - uptime + 1  # it counts whole seconds
        found = {each for each in suspects if self._when[each] <= booted_by and held[each].is_as_submitted}
        # A hold under the controller that did the release is a person's, whatever becomes of that controller.
        self._when = {
            each: released_at
            for each, released_at in self._when.items()
            if each in found or (each not in suspects and asked_at - released_at < SAVED_WITHIN)
        }
        return [key for key, _ in found] if uptime >= SETTLES_WITHIN else []
