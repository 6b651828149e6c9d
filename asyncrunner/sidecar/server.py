"""Listening for a runner: on the socket in its state folder, and perhaps on a port."""

import logging
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web
from aiohttp.http import HttpProcessingError
from msgspec.structs import replace

from asyncrunner import InputError, Runner, StateError
from asyncrunner.sidecar import socket_file
from asyncrunner.sidecar.access import Port
from asyncrunner.sidecar.app import make_app

LONGEST_LINE = 32_000  # of a request: a name of 1,000 characters may take 12,000 in a path
LAST_ANSWERS_S = 1
BACKLOG = 1024

_log = logging.getLogger("asyncrunner.http")
# aiohttp would log a garbled request as it came, token and all.
_log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))


@asynccontextmanager
async def serving(runner: Runner, state: str | os.PathLike[str], port: Port | None = None) -> AsyncIterator[list[str]]:
    """Listens, and yields the addresses.

    Raises StateError if the socket cannot be made, and InputError for the port.
    """
    server = web.AppRunner(
        make_app(runner, port.token if port else None),
        access_log=None,
        logger=_log,
        max_line_size=LONGEST_LINE,
        shutdown_timeout=LAST_ANSWERS_S,
    )
    async with AsyncExitStack() as stack:
        await server.setup()
        stack.push_async_callback(server.cleanup)
        addresses = [path := socket_file.path_in(state)]
        if port:
            try:
                await web.TCPSite(server, port.host, port.number, ssl_context=port.tls, backlog=BACKLOG).start()
            except (OSError, UnicodeError) as error:
                why = os.strerror(number) if (number := getattr(error, "errno", 0) or 0) > 0 else error
                raise InputError(f"cannot listen on {port} ({why}); give another --listen") from None
            addresses.append(repr(replace(port, number=server.addresses[0][1])))
        try:
            listener = socket_file.bind(path)
        except OSError as error:
            raise StateError(f"cannot make the socket {path} ({error}); give a `--state` on a local disk") from None
        stack.callback(socket_file.remove, path)
        await web.SockSite(server, listener, backlog=BACKLOG).start()
        yield addresses
