"""A slow link on loopback, which counts round trips."""

import asyncio
import time
from contextlib import asynccontextmanager, suppress


class Link:
    def __init__(self, port, round_trip_s):
        self._port = port
        self._delay = round_trip_s / 2
        # For each end, the longest chain of crossings that has reached it, each sent after the one before arrived.
        self._crossings = {"client": 0, "server": 0}

    @property
    def round_trips(self):
        return self._crossings["client"] // 2

    @asynccontextmanager
    async def listening(self):
        """Gives its port."""
        async with await asyncio.start_server(self._serve, "127.0.0.1", 0) as server:
            yield server.sockets[0].getsockname()[1]

    async def _serve(self, from_client, to_client):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._port)
        with suppress(ConnectionError, asyncio.CancelledError):
            await asyncio.gather(
                self._carry(from_client, to_server, "client", "server"),
                self._carry(from_server, to_client, "server", "client"),
            )

    async def _carry(self, reader, writer, sender, receiver):
        """Chunks are on their way side by side, so the delay does not limit the bandwidth."""
        on_the_way = asyncio.Queue()

        async def take():
            data = True
            while data:
                data = await reader.read(2**20)
                on_the_way.put_nowait((time.monotonic() + self._delay, self._crossings[sender] + 1, data))

        async def deliver():
            data = True
            while data:
                due, crossings, data = await on_the_way.get()
                await asyncio.sleep(max(0, due - time.monotonic()))
                self._crossings[receiver] = crossings
                writer.write(data)

        try:
            await asyncio.gather(take(), deliver())
        finally:
            writer.close()
