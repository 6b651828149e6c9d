"""Workdir, here and through the shell that it uses over SSH."""

import os
import stat
from pathlib import Path

import pytest

from asyncrunner import AsyncrunnerError, Config, InputError, Unavailable, Workdir
from asyncrunner.backends.base import Unreachable
from asyncrunner.backends.shell import shared_files
from asyncrunner.backends.shell.transport.direct import DirectTransport
from asyncrunner.model.clock import Clock
from tests.support.helpers import write


@pytest.fixture(params=["here", "through a shell"])
def workdir(request, monkeypatch):
    if request.param != "here":
        remote = shared_files.RemoteFiles(DirectTransport((), 60, Clock()))
        monkeypatch.setattr("asyncrunner.backends.local.backend.LocalFiles", lambda: remote)
    return Workdir(Config(backends={"b": {"type": "local", "workdir": "it's a folder"}}), patience=0)


async def test_files_come_back_as_they_were_written_and_only_their_owner_can_read_them(workdir):
    files = {"a/b/large": os.urandom(shared_files.PIECE * 5), "-rf": b"+", "empty": b"", "a/'é' $(x)\n*": b"\0\n"}
    async with workdir:
        await workdir.write(files)
        assert await workdir.read([*files, "absent"]) == files
        assert {stat.S_IMODE(path.stat().st_mode) for path in Path(workdir.path).rglob("*")} == {0o600, 0o700}
        await workdir.remove(["a", "-rf", "absent", "*"])
        assert os.listdir(workdir.path) == ["empty"]


@pytest.mark.parametrize("path", ["", ".", "..", "a/../..", "/absolute", "a/"])
async def test_a_path_must_lie_within_it(workdir, path):
    async with workdir:
        with pytest.raises(InputError, match="within the workdir"):
            await workdir.read([path])


async def test_a_write_that_fails_says_why_and_leaves_nothing(workdir):
    async with workdir:
        write(f"{workdir.path}/file", "")
        with pytest.raises(AsyncrunnerError, match=r"cannot use the workdir of backend 'b' .*(exists|directory)"):
            await workdir.write({"file/below": b""})
        assert os.listdir(workdir.path) == ["file"]


async def test_it_keeps_trying_for_as_long_as_its_patience(slurm, monkeypatch):
    tries = []

    async def silent(self, root, paths):
        tries.append(paths)
        raise Unreachable("no answer")

    monkeypatch.setattr(shared_files.RemoteFiles, "read", silent)
    async with Workdir(slurm.config(), patience=10) as workdir:
        with pytest.raises(Unavailable, match="no answer"):
            await workdir.read("x")
    assert len(tries) == 4
