"""A runner, reached directly or through a sidecar in this process."""

import logging
from contextlib import asynccontextmanager
from unittest.mock import patch

import aiohttp
import pytest

from asyncrunner import Client, Runner
from asyncrunner.cli import commands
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


async def in_this_process(*words):
    """Runs the command on the test's own loop, where it meets the simulated Slurm. Returns its exit status."""
    with patch.object(logging.getLogger("asyncrunner"), "handlers", []):
        with patch("uvloop.run", lambda coroutine: coroutine), pytest.raises(SystemExit) as leaving:
            commands(words)
        return await leaving.value.code
