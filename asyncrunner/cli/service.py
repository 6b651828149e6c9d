"""The life of a sidecar's process: starting, reloading and stopping."""

import asyncio
import logging
import os
import signal

from asyncrunner import AsyncrunnerError, Runner
from asyncrunner.cli.login import offer_login
from asyncrunner.model.errors import Deposed
from asyncrunner.model.folder_files import find_config
from asyncrunner.model.handler import DATABASE_VARIABLE
from asyncrunner.sidecar.access import Port
from asyncrunner.sidecar.server import serving

log = logging.getLogger("asyncrunner")


async def run(config: str | None, state: str, port: Port | None, handler: str | None) -> int:
    loop, stop, hang_up = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
    loop.add_signal_handler(signal.SIGHUP, hang_up.set)
    runner = Runner(config, state, handler=handler)
    os.environ.pop(DATABASE_VARIABLE, None)  # jobs inherit the environment
    await offer_login(config=config)
    async with runner, serving(runner, state, port) as addresses:
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stop.set)
        troubles = asyncio.create_task(log_troubles(runner))
        troubles.add_done_callback(lambda _: stop.set())
        tasks = [asyncio.create_task(_reload_on(hang_up, runner, config)), troubles]
        log.info("listening on %s, with %s", " and ".join(addresses), config or "no config: jobs run on this machine")
        try:
            await stop.wait()
            if troubles.done():
                await troubles
            log.info("stopping; jobs keep running")
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
    return 0


async def _reload_on(hang_up: asyncio.Event, runner: Runner, config: str | None) -> None:
    while await hang_up.wait():
        hang_up.clear()
        try:
            await runner.reload(config := find_config(config))
        except AsyncrunnerError as error:
            log.error("the config was not reloaded, and the old one stands: %s", error)
        except Exception:
            log.exception("the config was not reloaded")
        else:
            log.info("reloaded %s", config or "the default config")


async def log_troubles(runner: Runner) -> None:
    """Logs failures and pauses, but not successes, of which there may be thousands a second. Raises Deposed."""
    while True:
        try:
            async for event in runner.events(await runner.last_event_id()):
                if event.cause or event.state in ("failed", "paused"):
                    fields = {"job": event.name, "state": event.state, "attempt": event.attempt, "cause": event.cause}
                    why = f": {event.reason}" if event.reason else ""
                    log.info("job %s %s%s", event.name, event.state, why, extra={"fields": fields})
        except Deposed:
            raise
        except AsyncrunnerError:  # which the store has reported
            await asyncio.sleep(1)
