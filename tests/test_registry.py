"""The types of backend, and their stored settings."""

import subprocess
import sys

import msgspec
import pytest

from asyncrunner import StateError
from asyncrunner.backends import registry


@pytest.mark.parametrize("name", registry.TYPES)
def test_stored_settings_come_back_as_their_own_type(name):
    settings = registry.TYPES[name](max_active=7)
    body = msgspec.json.encode(settings)
    assert (msgspec.json.decode(body)["type"], registry.decode_settings(body)) == (name, settings)


@pytest.mark.parametrize("body", [b'{"type": "pbs"}', b'{"type": "slurm", "poll": "often"}', b"{}"])
def test_settings_that_cannot_be_read_are_a_fault_of_the_state(body):
    with pytest.raises(StateError, match="stored settings are damaged"):
        registry.decode_settings(body)


def test_no_backend_is_imported_until_it_is_used():
    program = "import sys, asyncrunner; asyncrunner.Config(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout.split()
    assert "asyncrunner.backends.registry" in modules
    assert not [name for name in modules if name.endswith(".backend") or name in ("asyncssh", "kubernetes_asyncio")]
