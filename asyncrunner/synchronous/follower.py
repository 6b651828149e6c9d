"""Following some jobs to their end, through one stream of events however many they are."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import aclosing

from asyncrunner import JobRecord, Runner, StateFolder
from asyncrunner.handover.place import Place
from asyncrunner.model.outcome import IN_WORDS, OWN_FAILURES
from asyncrunner.model.printable import printable
from asyncrunner.model.state import ENDED_STATES, LIVE_STATES, State

log = logging.getLogger("asyncrunner")

_HEALTH_S = 2


class Follower:
    """Calls `on_end` as each job ends. It warns when jobs wait for a person: for a pause, or a backend's problem."""

    def __init__(self, source: Runner | StateFolder, place: Place, on_end: Callable[[JobRecord], None]) -> None:
        self._source = source
        self._place = place
        self._on_end = on_end
        self._pauses_told: set[str | None] = set()
        self.states: dict[str, State] = {}  # of the jobs that have not ended
        # Held from before jobs are submitted or looked up until `add`, so that no event of theirs goes by unseen.
        self.adding = asyncio.Lock()

    def add(self, records: Iterable[JobRecord]) -> None:
        for record in records:
            self._note(record)

    async def run(self, after: int) -> None:
        """Follows events until it is cancelled. `after` is an event id from before the first job is added."""
        telling = asyncio.create_task(self._tell_of_problems())
        try:
            await self._read_events(after)
        finally:
            telling.cancel()
            await asyncio.gather(telling, return_exceptions=True)

    async def _read_events(self, after: int) -> None:
        async with aclosing(self._source.events(after)) as events:
            async for event in events:
                async with self.adding:
                    if event.name in self.states and event.state in LIVE_STATES:
                        self.states[event.name] = event.state
                    elif event.name in self.states:  # the event may be of an earlier run of the job
                        self._note(await self._source.get(event.name))

    def _note(self, record: JobRecord) -> None:
        self.states[record.name] = record.state
        if record.state in ENDED_STATES:
            del self.states[record.name]
            self._on_end(record)
        elif record.state == "paused" and record.reason not in self._pauses_told:
            self._pauses_told.add(record.reason)
            why, retry = (
                printable(f"{record.name} is paused: {record.reason}"),
                self._place.command_line("retry", "--all"),
            )
            log.warning("job %s. It waits for `%s`, or to be cancelled", why, retry)

    async def _tell_of_problems(self) -> None:
        told: set[tuple[str, str]] = set()
        while True:
            await asyncio.sleep(_HEALTH_S)
            backends = await self._source.backends() if self.states else []
            problems = {(each.name, printable(each.problem)) for each in backends if each.problem}
            for name, problem in problems - told:
                log.warning("backend %s: %s. Its jobs wait", name, problem)
            told = problems


def has_own_error(record: JobRecord) -> bool:
    """Whether the job failed because its last attempt raised an exception, and not because it was stopped."""
    causes = [attempt.cause for attempt in record.attempts[-1:]]
    return record.state == "failed" and any(each in (*OWN_FAILURES, "memory", "gpu_memory", "disk") for each in causes)


def failure_in_words(record: JobRecord, place: Place) -> str:
    """The diagnosis of a job that failed or was cancelled."""
    lines = [printable(line) for line in _lines(record)]
    return "\n".join([*lines, f"  to see more: {place.command_line('explain', record.name)}"])


def _lines(record: JobRecord) -> Iterator[str]:
    yield f"job {record.name} {'was cancelled' if record.state == 'cancelled' else f'failed: {record.reason}'}"
    for attempt in record.attempts[:-1]:  # the reason tells of the last
        if attempt.cause and attempt.decision and attempt.decision.action == "retry":
            doubt = "probably " if attempt.certainty == "probable" else ""
            yield f"  attempt {attempt.number} {doubt}{IN_WORDS[attempt.cause]}"
    for attempt in record.attempts[-1:]:
        yield from (f"  evidence: {each.source}: {each.text}" for each in attempt.evidence)
