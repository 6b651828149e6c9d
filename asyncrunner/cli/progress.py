"""Showing jobs until they have ended or paused: a live display on a terminal, and plain lines otherwise."""

import asyncio
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import click

from asyncrunner import BackendHealth, Event, Unavailable
from asyncrunner.cli import accounts, outlook
from asyncrunner.cli.text import coloured, tally
from asyncrunner.handover.place import RESTARTING_S, STARTING_S, has_runner
from asyncrunner.handover.remaining import Remaining, problem_of
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.printable import printable
from asyncrunner.model.state import LIVE_STATES, STATES, State
from asyncrunner.model.units import format_duration

FEW = 10  # with at most this many jobs, each one's progress is shown
REFRESH_S = 0.25
OUTLOOK_S = 2


class Progress:
    """Keeps the `states` of some jobs up to date from the events, and shows them."""

    def __init__(self, runner: JobSource, states: dict[str, State], *, to_stderr: bool) -> None:
        self._runner = runner
        self._stream = sys.stderr if to_stderr else sys.stdout
        self._is_live = self._stream.isatty()
        self.states = states
        self._counts = Counter(dict.fromkeys(STATES, 0))
        self._counts.update(states.values())
        self._remaining = Remaining(states)
        self._to_announce: list[Event] = []
        self._outlook: list[str] = []
        self._outages: list[str] = []
        self._time_left, self._outlook_due = outlook.time_left(None), 0.0
        self._began = time.monotonic()
        self._give_up_at = self._began + STARTING_S  # unless there is a runner by then

    async def follow(self, after: int, known_to: int) -> list[BackendHealth]:
        """Returns the broken backends if all remaining jobs wait for their repair, and otherwise [] at the end.

        `states` was read between the events `after` and `known_to`, so events up to `known_to` may be older than it.
        """
        with self._display():
            reader = asyncio.create_task(self._read_events(after, known_to))
            try:
                while not (await asyncio.wait([reader], timeout=REFRESH_S))[0]:
                    await self._announce()
                    if broken := await self._remaining.blocking_backends(self._runner):
                        return broken
                    await self._check_for_runner()
                    await self._refresh()
                await reader
                await self._announce()
            finally:
                reader.cancel()
        return []

    @property
    def _unfinished(self) -> int:
        return sum(self._counts[state] for state in LIVE_STATES)

    async def _read_events(self, after: int, known_to: int) -> None:
        if not self._unfinished:
            return
        async for event in self._runner.events(after):
            if event.name in self.states:
                self._counts[self.states[event.name]] -= 1
                self._counts[event.state] += 1
                self.states[event.name] = event.state
                if self._is_worth_a_line(event):
                    self._to_announce.append(event)
            if not self._unfinished and event.id >= known_to:
                return

    async def _check_for_runner(self) -> None:
        if await has_runner(self._runner):
            self._give_up_at = time.monotonic() + RESTARTING_S
        elif time.monotonic() > self._give_up_at:
            raise Unavailable("no runner is watching these jobs; start one with `asyncrunner resume` or `serve`")

    def _is_worth_a_line(self, event: Event) -> bool:
        is_routine = event.state in LIVE_STATES or (self._is_live and event.state == "succeeded" and not event.reason)
        is_wanted = len(self.states) <= FEW and event.state != "waiting" and not (self._is_live and is_routine)
        return bool(event.cause) or is_wanted or not is_routine

    async def _announce(self) -> None:
        events, self._to_announce = self._to_announce, []
        display_names = await self._display_names(event.name for event in events)
        for event in events:
            note = printable(event.reason) if event.reason else f"attempt {event.attempt}" if event.attempt else ""
            clock = click.style(time.strftime("%H:%M:%S", time.localtime(event.time)), dim=True)
            self._print(f"{clock} {display_names[event.name]} {coloured(event.state)}{note and ': '}{note}")

    async def _display_names(self, names: Iterable[str]) -> dict[str, str]:
        return {name: printable(shown) for name, shown in (await self._runner.display_names(names)).items()}

    def _print(self, line: str) -> None:
        if self._is_live:
            self._live.console.print(self._rich(line), soft_wrap=True)
        else:
            click.echo(line, file=self._stream)

    @contextmanager
    def _display(self) -> Iterator[None]:
        if not self._is_live:
            yield
            return
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        self._rich = Text.from_ansi
        with Live(
            console=Console(file=self._stream, highlight=False), auto_refresh=False, transient=True
        ) as self._live:
            yield

    async def _refresh(self) -> None:
        if not self._is_live:
            return
        if (now := time.monotonic()) >= self._outlook_due:
            await self._look_ahead()
            troubled = (problem_of(each) for each in await self._runner.backends() if each.problem)
            self._outages = [click.style(f"  {printable(text)}", fg="yellow") for text in troubled]
            # A slow overview is made less often, so that the display takes little time from the runner.
            self._outlook_due = now + max(OUTLOOK_S, 20 * (time.monotonic() - now))
        so_far = format_duration(round(now - self._began))
        lines = [f"{outlook.bar(self._counts)}  {tally(self._counts)}  {so_far}, {self._time_left}", *self._outlook]
        lines += self._outages
        if self._unfinished <= FEW:
            live = [name for name, state in self.states.items() if state in LIVE_STATES]
            for name, display_name in (await self._display_names(live)).items():
                job = await self._runner.get(name)
                seconds = accounts.running_time(job) if job.state == "running" else None
                note = job.reason or (f"attempt {len(job.attempts)}" if job.attempts else "")
                took = f" for {format_duration(round(seconds))}" if seconds else ""
                lines.append(f"  {display_name} {coloured(job.state)}{took}{note and ': '}{printable(note)}")
        self._live.update(self._rich("\n".join(lines)), refresh=True)

    async def _look_ahead(self) -> None:
        """The overview covers the whole state folder, so it is shown only if nearly all live jobs are this run's."""
        overview = await self._runner.overview()
        unfinished = sum(each.counts[state] for each in overview.tools for state in LIVE_STATES)
        is_ours = unfinished <= 1.1 * self._unfinished
        self._time_left = outlook.time_left(overview.seconds_left if is_ours else None)
        is_wanted = is_ours and self._unfinished > FEW
        self._outlook = [f"  {line}" for line in (*outlook.tools(overview), *outlook.reasons(overview)) if is_wanted]
