"""A runner, reached directly or through a sidecar in this process."""

from contextlib import asynccontextmanager

import aiohttp

from asyncrunner import Client, Runner
from asyncrunner.sidecar.server import serving


@asynccontextmanager
async def served(config, state=".asyncrunner", port=None):
    async with Runner(config, state) as runner, serving(runner, state, port) as addresses:
        runner.url = addresses[-1]
        yield runner


@asynccontextmanager
async def through_a_client(config):
    async with served(config), Client() as client:
        yield client


@asynccontextmanager
async def over_http(config):
    connector = aiohttp.UnixConnector(".asyncrunner/sidecar.sock")
    async with served(config) as runner, aiohttp.ClientSession("http://localhost", connector=connector) as http:
        yield runner, http
