"""Streamed responses. Each goes at its own client's pace, and buffers nothing."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from aiohttp import web

from asyncrunner.model.errors import AsyncrunnerError
from asyncrunner.sidecar.protocol import HEARTBEAT_S

OPEN_STREAMS = web.AppKey("open streams", set[asyncio.Task[None]])
_LOOK_S = 0.5


async def stream(
    request: web.Request,
    chunks: AsyncGenerator[bytes, None],
    content_type: str,
    *,
    may_be_quiet: bool,
    heartbeat: bytes | None = None,
) -> web.StreamResponse:
    """An error before the first chunk is answered as any other. A later one cuts the connection."""
    response = web.StreamResponse(headers={"Content-Type": content_type, "X-Accel-Buffering": "no"})

    async def copy() -> None:
        async with aclosing(chunks):
            async for chunk in chunks:
                await response.prepare(request)
                await response.write(chunk)

    now = asyncio.get_running_loop().time
    copying, last_beat = asyncio.create_task(copy()), now()
    request.app[OPEN_STREAMS].add(copying)
    try:
        with suppress(ConnectionError):
            while not (await asyncio.wait([copying], timeout=_LOOK_S))[0] and request.transport:
                if may_be_quiet:
                    await response.prepare(request)
                is_taken_in = request.transport and not request.transport.get_write_buffer_size()
                if heartbeat and response.prepared and is_taken_in and now() - last_beat > HEARTBEAT_S:
                    last_beat = now()
                    await response.write(heartbeat)
    finally:
        request.app[OPEN_STREAMS].discard(copying)
        copying.cancel()
        await asyncio.wait([copying])
    error = None if copying.cancelled() else copying.exception()
    if (
        error
        and not isinstance(error, ConnectionError)
        and not (response.prepared and isinstance(error, AsyncrunnerError))
    ):
        if response.prepared and request.transport:
            request.transport.abort()
        raise error
    if (error or copying.cancelled()) and request.transport:
        request.transport.abort()
    return response
