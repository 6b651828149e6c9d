"""Submitting a command's jobs, and then following them or leaving them to a background runner."""

import asyncio
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

import click

from asyncrunner import BackendHealth
from asyncrunner.cli.common import BAD_INPUT, SOME_FAILED
from asyncrunner.cli.notices import Notices
from asyncrunner.cli.reruns import rerun_dependants, reruns_since, say_what_has_changed
from asyncrunner.cli.running import Running, Submit
from asyncrunner.cli.summary import Summary
from asyncrunner.cli.text import plural
from asyncrunner.cli.watching import complain_of, watch
from asyncrunner.handover.background import handing_over
from asyncrunner.handover.earlier_runs import EarlierRuns
from asyncrunner.handover.foreground import being_the_runner
from asyncrunner.handover.place import Place
from asyncrunner.handover.remaining import Remaining
from asyncrunner.handover.state_files import StateFiles
from asyncrunner.model.folder_files import ConfigUse
from asyncrunner.model.state import LIVE_STATES, State

if TYPE_CHECKING:
    from asyncrunner import Client, Runner

_LOOKS, _LOOK_S = 60, 0.05


class Submission:
    def __init__(self, running: Running, submit: Submit) -> None:
        self._running = running
        self._submit = submit
        self._config = ConfigUse.of(running.config).path
        self._files = StateFiles(running.place.state)
        self._notices = Notices(self._files)
        self._notice: Path | None = None

    async def follow(self, again: bool) -> int:
        """Submits the jobs, and is their runner until they have ended or paused. Returns the exit status."""
        running = self._running

        async def begin(runner: "Runner") -> dict[str, State]:
            states = await self._submitted(runner)
            async with self._files.turn.held():
                await self._note(runner, states)
            return states

        runner = being_the_runner(running.config, running.place.state, running.as_json)
        status = await watch(runner, begin, running.place, running.as_json, again)
        if status == BAD_INPUT and self._notice:
            await self._notices.send_trouble([self._notice], "a backend needs repair; `asyncrunner status` says how")
        await self._notices.send_what_is_left()  # also those of earlier commands, whose jobs may have ended meanwhile
        return status

    async def detach(self) -> int:
        """Submits the jobs, and leaves them to a background runner. Returns the exit status."""
        running = self._running
        with redirect_stdout(sys.stderr) if running.as_json else nullcontext():  # a resolver may print
            async with handing_over(running.config, running.place.state, as_run=True) as runner:
                states = await self._submitted(runner)
                await self._note(runner, states)
                live = sum(state in LIVE_STATES for state in states.values())
                has_failed = any(state not in ("succeeded", *LIVE_STATES) for state in states.values())
                broken = await _first_answers(runner, states)
                summary = await Summary.of(runner, dict(states), running.place) if running.as_json or not live else None
        complain_of(broken)
        if summary:
            summary.show(running.as_json)
        elif not broken:
            click.echo(how_to_follow(live, running.place))
        await self._notices.send_what_is_left()
        return BAD_INPUT if broken else SOME_FAILED if has_failed and not live else 0

    async def _submitted(self, runner: "Runner | Client") -> dict[str, State]:
        after = await runner.last_event_id()
        states = await self._submit(runner)
        reruns = await reruns_since(runner, after)
        await say_what_has_changed(runner, reruns, self._running.as_json)
        if dependants := await rerun_dependants(runner, states, [event.name for event in reruns]):
            click.echo(f"Also rerunning {plural(len(dependants), 'job')} that must come after these.", err=True)
            states |= dependants
        return states

    async def _note(self, runner: "Runner | Client", states: dict[str, State]) -> None:
        """Stores the jobs' config and the --notify request for a later runner. The caller holds the turn lock."""
        await EarlierRuns(self._files).move(runner, self._config, states)
        if self._running.notify:
            self._notice = self._notices.add(self._running.notify, list(states), self._running.as_json)


def how_to_follow(count: int, place: Place) -> str:
    return (
        f"Left {plural(count, 'job')} to a runner in the background. You can log out.\n"
        f"  To look:    {place.command_line('status')}\n"
        f"  To follow:  {place.command_line('wait')}\n"
        f"  To cancel:  {place.command_line('cancel', '--all')}"
    )


async def _first_answers(runner: "Runner | Client", states: dict[str, State]) -> list[BackendHealth]:
    """Waits a moment for a job to reach its scheduler, so that a backend that cannot work is reported at once."""
    remaining, first = Remaining(states), next((name for name in states if states[name] in LIVE_STATES), None)
    if first is None:
        return []
    for _ in range(_LOOKS):
        if broken := await remaining.blocking_backends(runner):
            return broken
        job = await runner.get(first)
        if job.state != "waiting" or job.job.after:
            break
        await asyncio.sleep(_LOOK_S)
    return []
