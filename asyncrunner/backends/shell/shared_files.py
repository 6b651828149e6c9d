"""Writing, reading and removing files under a workdir, here or behind a transport."""

import asyncio
import base64
import io
import os
import secrets
import shlex
import shutil
import tarfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from shlex import quote

from asyncrunner.backends.hanging import in_a_thread
from asyncrunner.backends.shell.logs import FIRST_LOOK
from asyncrunner.backends.shell.remote_logs import RemoteLogs
from asyncrunner.backends.shell.transport import Transport
from asyncrunner.model.portions import portions

PIECE = 2**20  # bytes sent with one command, which must pass a slow line within the backend's timeout
PATHS_AT_ONCE = 200


class LocalFiles:
    async def write(self, root: str, files: Mapping[str, bytes]) -> None:
        def write() -> None:
            for folder in sorted({folder for path in files for folder in Path(path).parents}):
                Path(root, folder).mkdir(mode=0o700, exist_ok=True)
            for path, content in files.items():
                with open(Path(root, path), "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                    file.write(content)

        await in_a_thread(write, None)

    async def read(self, root: str, paths: Sequence[str]) -> dict[str, bytes]:
        def read() -> dict[str, bytes]:
            found = {}
            for path in paths:
                with suppress(FileNotFoundError):
                    found[path] = Path(root, path).read_bytes()
            return found

        return await in_a_thread(read, None)

    async def remove(self, root: str, paths: Sequence[str]) -> None:
        def remove() -> None:
            for path in paths:
                shutil.rmtree(Path(root, path), ignore_errors=True)
                with suppress(OSError):
                    Path(root, path).unlink()

        await in_a_thread(remove, None)


class RemoteFiles:
    """Many small files go in one round trip."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def write(self, root: str, files: Mapping[str, bytes]) -> None:
        archive, name = await asyncio.to_thread(_archive, files), f"upload-{secrets.token_hex(6)}.tar"
        for start in range(0, len(archive), PIECE):
            command = f"base64 -d >>{name}"
            if start + PIECE >= len(archive):
                command = f"{{ {command} && tar -xmof {name} && rm {name}; }}"
            piece = base64.encodebytes(archive[start : start + PIECE]).decode()
            result = await self._transport.run(
                f"umask 077; cd -- {quote(root)} && {command}", stdin=piece, is_bulk=True
            )
            if result.status:
                await self.remove(root, [name])
                raise OSError(None, result.complaint)

    async def read(self, root: str, paths: Sequence[str]) -> dict[str, bytes]:
        found = {}
        for some in portions(paths, PATHS_AT_ONCE):
            whole = [f"{root}/{path}" for path in some]
            commands = [f"[ -f {each} ] && printf + && head -c {FIRST_LOOK} {each}" for each in map(quote, whole)]
            for path, absolute, head in zip(some, whole, await self._transport.run_each(commands), strict=True):
                if len(head) > FIRST_LOOK:
                    found[path] = b"".join([piece async for piece in RemoteLogs(self._transport).read(absolute, 0)])
                elif head:
                    found[path] = head[1:]
        return found

    async def remove(self, root: str, paths: Sequence[str]) -> None:
        for some in portions(paths, PATHS_AT_ONCE):
            await self._transport.run(f"cd -- {quote(root)} && rm -rf -- {shlex.join(some)}")


def _archive(files: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for path, content in files.items():
            member = tarfile.TarInfo(path)
            member.size, member.mode = len(content), 0o600
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()
