"""The routes for whatever supervises the sidecar."""

import asyncio
import time
from collections.abc import AsyncIterator

from aiohttp import web
from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest

from asyncrunner import StateError
from asyncrunner.sidecar.api import RUNNER
from asyncrunner.sidecar.endpoint import Endpoint
from asyncrunner.sidecar.protocol import Health

METRICS = "text/plain; version=0.0.4; charset=utf-8"
LAG_PROBE_S = 0.25
READY_WITHIN_S = 5
_REGISTRY = web.AppKey("registry", CollectorRegistry)


async def health(request: web.Request) -> Health:
    """Answers while the process does. Restarting it would mend neither a scheduler nor a disk."""
    return Health()


async def readiness(request: web.Request) -> Health:
    """Answers 503 while jobs cannot be stored. A scheduler that is away does not count: its jobs wait."""
    try:
        async with asyncio.timeout(READY_WITHIN_S):
            await request.app[RUNNER].last_event_id()  # which waits for what is not stored yet
    except (StateError, TimeoutError):
        raise StateError("the state cannot be used at present; the sidecar's log says why") from None
    return Health()


async def metrics(request: web.Request) -> web.Response:
    """The metrics, in Prometheus' text format."""
    text = (await request.app[RUNNER].metrics()).encode() + generate_latest(request.app[_REGISTRY])
    return web.Response(body=text, headers={"Content-Type": METRICS})


ENDPOINTS = (
    Endpoint("GET", "/healthz", health, Health, is_open=True),
    Endpoint("GET", "/readyz", readiness, Health, is_open=True),
    Endpoint("GET", "/metrics", metrics, METRICS),
)


async def measuring_the_process(app: web.Application) -> AsyncIterator[None]:
    app[_REGISTRY] = registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    buckets = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 5)
    lag = Histogram("asyncrunner_event_loop_lag_seconds", "How late a timer ran.", buckets=buckets, registry=registry)

    async def probe() -> None:
        while True:
            due = time.monotonic() + LAG_PROBE_S
            await asyncio.sleep(LAG_PROBE_S)
            lag.observe(max(0, time.monotonic() - due))

    probing = asyncio.create_task(probe())
    yield
    probing.cancel()
    await asyncio.wait([probing])
