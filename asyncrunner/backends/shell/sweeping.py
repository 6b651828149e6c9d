"""Removing pruned jobs' scripts and logs. No link is followed: one may lead to a working folder."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from shlex import quote

from msgspec.structs import replace

from asyncrunner.backends.shell.transport import Transport
from asyncrunner.backends.shell.transport.direct import DirectTransport
from asyncrunner.model.clock import Clock
from asyncrunner.model.state import Cleanup

log = logging.getLogger("asyncrunner")

_TIMEOUT_HERE = 300


async def sweep(transport: Transport, cleanups: Sequence[Cleanup]) -> None:
    result = await transport.run("\n".join(_commands(cleanups)))
    if result.stderr:
        log.warning("some files of pruned jobs are left on %s: %s", transport.where, result.complaint)


async def sweep_here(workdir: Path, cleanups: Sequence[Cleanup], clock: Clock) -> None:
    """The workdir may be in a state folder that was renamed or copied since."""

    def found(each: Cleanup) -> Cleanup:
        if each.shared_file and (queue := workdir.joinpath(*Path(each.shared_file).parts[-2:])).is_dir():
            return replace(each, shared_file=str(queue))
        here = each.folder and workdir / Path(each.folder).name
        return replace(each, folder=str(here)) if here and here.is_dir() else each

    await sweep(DirectTransport((), _TIMEOUT_HERE, clock), await asyncio.to_thread(lambda: list(map(found, cleanups))))


def _commands(cleanups: Sequence[Cleanup]) -> Iterator[str]:
    for each in cleanups:
        if each.shared_file:
            yield f"rm -rf -- {quote(each.shared_file)}"
        elif each.folder and each.members is None:
            yield f"rm -rf -- {quote(each.folder)}"
        elif each.folder and each.members:
            names = " ".join(f"{index}.*" for index in each.members)
            yield f"(cd -- {quote(each.folder)} 2>/dev/null && rm -rf -- {names})"
