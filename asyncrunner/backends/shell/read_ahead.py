"""Waiting for files on a slow or dead mount without holding a channel, of which the host may allow only one."""

import asyncio
import shlex
from collections.abc import Sequence

from asyncrunner.backends.shell.transport import Transport
from asyncrunner.backends.shell.transport.base import READS_AT_ONCE
from asyncrunner.model.portions import portions

LONGEST_PAUSE_S = 2
_KILLED_LATER_S = 10  # than our last look, so that one that was killed does not pass for one that has ended

_RUN_ALL = 'for each; do eval "$each" >/dev/null & echo $!; done; wait'
# It prints their process ids. They have none of the channel's streams, so they outlive it.
_START = f"""_ar_read_ahead() {{
    _ar_limit=$1; shift
    head -n $# < <(
        exec </dev/null 2>/dev/null; timeout -s KILL $_ar_limit bash --norc -c {shlex.quote(_RUN_ALL)} bash "$@"
    )
}}"""


async def read_ahead(transport: Transport, commands: Sequence[str], seconds: float) -> list[bool]:
    """Runs commands in the background, only so that what they read is in the host's cache. Says which end in time."""
    ended: list[bool] = []
    for some in portions(commands, READS_AT_ONCE):
        start = f"_ar_read_ahead {seconds + _KILLED_LATER_S} {shlex.join(some)}"
        ids = (await transport.run(start, _START, shown="; ".join(some))).text.split()
        running = await _wait_for(transport, ids, seconds)
        ended += [each not in running for each in ids] if len(ids) == len(some) else [False] * len(some)
    return ended


async def _wait_for(transport: Transport, ids: list[str], seconds: float) -> list[str]:
    """Returns those that still run."""
    now = asyncio.get_running_loop().time
    began = now()
    while ids and now() < began + seconds:
        await asyncio.sleep(min(now() - began + 0.1, LONGEST_PAUSE_S))
        look = f"for id in {shlex.join(ids)}; do kill -0 $id 2>/dev/null && echo $id; done"
        ids = (await transport.run(look)).text.split()
    return ids
