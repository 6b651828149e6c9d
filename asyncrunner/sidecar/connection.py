"""A client's connection to its sidecar, with retries while the sidecar does not answer."""

import asyncio
import json
import math
import os
import re
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar
from urllib.parse import quote_plus, urlencode

import aiohttp
import msgspec
from yarl import URL

from asyncrunner.model.errors import AsyncrunnerError, InputError, StateError, Unavailable
from asyncrunner.model.spec import EMPTY
from asyncrunner.sidecar import socket_file
from asyncrunner.sidecar.protocol import Error, check_size

T = TypeVar("T")

CONNECT_S = 10
ANSWER_S = 180  # adopting waits for a scheduler, which has its own time limit
LONGEST_PAUSE_S = 2
BROKEN = (aiohttp.ClientError, OSError)
_quoted = lru_cache(maxsize=64)(quote_plus)  # each submission names the same folder


class Patience:
    """The back-off and the deadline for one series of failed requests."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds = math.inf if seconds is None else seconds
        self.renew()

    def renew(self) -> None:
        self._since: float | None = None
        self._pause = 0.05

    async def bear(self, error: AsyncrunnerError) -> None:
        """Returns when it is time to try again, or raises the error."""
        now = asyncio.get_running_loop().time()
        self._since = now if self._since is None else self._since
        if (left := self._since + self._seconds - now) <= 0:
            raise error from None
        await asyncio.sleep(min(self._pause, left))
        self._pause = min(2 * self._pause, LONGEST_PAUSE_S)


class Connection:
    """Makes a client's requests, through the socket or to a URL, and turns the answers into records or errors."""

    def __init__(
        self,
        url: str | None,
        state: str | os.PathLike[str],
        token: str | None,
        ca_file: str | None,
        patience: float | None,
    ) -> None:
        self.patience = patience
        self.is_local = url is None
        self._where = socket_file.path_in(state) if url is None else _checked_url(url)
        self._base = "http://localhost" if url is None else self._where
        self._headers = {"Authorization": f"Bearer {checked_token(token)}"} if token and url else {}
        self._tls = _trusting(ca_file) if ca_file else True
        self._sessions: list[aiohttp.ClientSession] = []
        self._reading: set[aiohttp.ClientResponse] = set()
        self._held = ExitStack()
        self.is_open = False

    async def close(self) -> None:
        self.is_open = False
        for response in self._reading:
            response.close()  # closing its session would leave its reader waiting
        while self._sessions:
            await self._sessions.pop().close()
        self._held.close()

    async def call(self, kind: type[T], method: str, path: str, **how: Any) -> T:
        """With `once`, the request is not sent again if it may already have arrived."""
        patience = Patience(self.patience)
        while True:
            try:
                async with self.open(method, path, patience, **how) as response:
                    return self._decoded(kind, await response.read())
            except BROKEN as error:
                if how.get("once"):
                    raise self.unavailable(error) from None
                await patience.bear(self.unavailable(error))

    @asynccontextmanager
    async def open(
        self,
        method: str,
        path: str,
        patience: Patience,
        *,
        query: Mapping[str, Any] | None = None,
        body: Any = None,
        once: bool = False,
        silence: float | None = ANSWER_S,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A response that is not an error. Reading it may raise one of BROKEN."""
        url = URL(f"{self._base}{path}?{_query_string(query or {})}".removesuffix("?"), encoded=True)
        data = None if body is None else _encoded(body)
        headers = self._headers | ({"Content-Type": "application/json"} if data else {})
        timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_S, sock_read=silence)
        while True:
            trouble: AsyncrunnerError
            has_left = False
            try:
                session = self._session(is_fresh=once)
                has_left = True
                response = await session.request(
                    method, url, data=data, headers=headers, timeout=timeout, allow_redirects=False
                )
                if response.status == 200:
                    break
                async with response:
                    trouble = self._error_in(response.status, await response.read())
            except aiohttp.ClientSSLError as error:
                raise InputError(
                    f"cannot make a secure connection to {self._where} ({error}); check that it serves https, "
                    "and give its certificate authority in `ca_file` or SSL_CERT_FILE"
                ) from None
            except BROKEN as error:
                if isinstance(getattr(error, "os_error", error), PermissionError):
                    raise InputError(f"only its owner may use {self._where}; be that user, or give a URL") from None
                has_left &= not isinstance(error, aiohttp.ClientConnectorError)
                trouble = self.unavailable(error)
            if not isinstance(trouble, Unavailable | StateError) or (once and has_left):
                raise trouble
            await patience.bear(trouble)
        self._reading.add(response)
        try:
            async with response:
                yield response
        finally:
            self._reading.remove(response)

    def unavailable(self, error: object) -> Unavailable:
        cause = getattr(error, "os_error", error)
        number = getattr(cause, "errno", None) or 0
        why = os.strerror(number) if number > 0 else str(cause) or type(cause).__name__
        cure = (
            "start `asyncrunner serve` with the same `--state`" if self.is_local else "check that it runs, and the URL"
        )
        return Unavailable(f"no sidecar answers at {self._where} ({why}); {cure}")

    def _session(self, is_fresh: bool) -> aiohttp.ClientSession:
        """`is_fresh` avoids a kept-alive connection. If one had died, nobody could tell whether the request arrived."""
        if not self.is_open:
            raise AsyncrunnerError("this Client is not open; use it inside `async with`")
        if not self._sessions:
            address = self._held.enter_context(socket_file.address_of(self._where)) if self.is_local else None
            for closes in (False, True):
                connector = (
                    aiohttp.UnixConnector(address, force_close=closes)
                    if address
                    else aiohttp.TCPConnector(ssl=self._tls, force_close=closes)
                )
                self._sessions.append(aiohttp.ClientSession(connector=connector))
        return self._sessions[is_fresh]

    def _error_in(self, status: int, body: bytes) -> AsyncrunnerError:
        with suppress(ValueError):
            return msgspec.json.decode(body, type=Error).error.as_error()
        if status >= 500:  # from a proxy
            return self.unavailable(f"HTTP status {status}")
        return InputError(f"{self._where} answers with HTTP status {status}, and not as a sidecar does; check the URL")

    def _decoded(self, kind: type[T], body: bytes) -> T:
        try:
            return body.decode() if kind is str else msgspec.json.decode(body, type=kind)  # type: ignore[return-value]
        except ValueError:
            raise InputError(f"{self._where} does not answer as a sidecar does; check the URL") from None


def checked_token(token: str) -> str:
    if not re.fullmatch(r"[!-~]+", token := token.strip()):
        raise InputError("a token is one word of ASCII letters, digits and signs; `openssl rand -hex 32` makes one")
    return token


def _checked_url(url: str) -> str:
    with suppress(ValueError, TypeError):
        parsed = URL(url)
        if parsed.scheme in ("http", "https") and parsed.host and not (parsed.user or parsed.password or parsed.query):
            return str(parsed.with_fragment(None)).rstrip("/")
    raise InputError("a sidecar's URL is as in http://127.0.0.1:8642, with no token in it; give a folder as the state")


def _trusting(ca_file: str) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise InputError(f"cannot use {ca_file} ({error.strerror}); give a certificate as a PEM file") from None


def _query_string(query: Mapping[str, Any]) -> str:
    given = {key: str(value).lower() if isinstance(value, bool) else value for key, value in query.items()}
    try:
        return urlencode(
            {key: value for key, value in given.items() if value is not None}, doseq=True, quote_via=_quoted
        )
    except UnicodeError:
        raise InputError("a filter or a folder's name is not valid Unicode; write it in UTF-8") from None


def _encoded(body: Any) -> bytes:
    """In ASCII, so that even text that is not Unicode reaches the sidecar, which says where it is."""

    def plain(value: Any) -> Any:
        if isinstance(value, timedelta):
            return f"{math.ceil(value.total_seconds())}s"
        if isinstance(value, os.PathLike):
            return os.fsdecode(value)
        if isinstance(value, msgspec.Struct):
            return {
                key: item
                for key, item in msgspec.structs.asdict(value).items()
                if item is not None and not (key in EMPTY and item in ({}, []))
            }
        if isinstance(value, Mapping):
            return dict(value)
        raise InputError(f"expected text, a number, a list or a dict, but found {value!r:.60}")

    data = json.dumps(body, default=plain, separators=(",", ":")).encode()
    check_size(len(data))
    return data
