"""Who may ask. Whoever can submit can run commands.

No cookie is used, so a browser never adds a credential of its own accord.
"""

import hmac
import ipaddress
import socket
import ssl
from contextlib import suppress
from functools import lru_cache
from urllib.parse import urlsplit

from aiohttp import web
from msgspec import Struct

from asyncrunner.model.errors import InputError
from asyncrunner.sidecar.protocol import Refusal

SHORTEST_TOKEN = 16
_MAKE_ONE = "`openssl rand -hex 32` makes one"


class Port(Struct, frozen=True):
    """Where to listen besides the socket."""

    host: str
    number: int
    token: str
    tls: ssl.SSLContext | None

    def __repr__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.tls else 'http'}://{host}:{self.number}"


def open_port(listen: str, token: str | None, cert: str | None, key: str | None, allow_plain: bool) -> Port:
    """Checks the --listen options, and raises InputError if they are wrong or unsafe. It does not listen yet."""
    host, _, number = listen.rpartition(":")
    if not (host := host.strip("[]")) or not (number.isascii() and number.isdecimal() and 0 <= int(number[:6]) < 2**16):
        raise InputError(f"--listen takes HOST:PORT, as in 127.0.0.1:8642, not {listen!r}")
    if not token:
        raise InputError(f"--listen needs a token, in --token-file or ASYNCRUNNER_TOKEN; {_MAKE_ONE}")
    if len(token) < SHORTEST_TOKEN:
        raise InputError(f"the token has fewer than {SHORTEST_TOKEN} characters, and could be guessed; {_MAKE_ONE}")
    if key and not cert:
        raise InputError("--tls-key needs --tls-cert")
    if not (cert or allow_plain or _is_loopback(host)):
        raise InputError(
            f"on {host}, the token and the jobs would cross the network in the clear; give --tls-cert and --tls-key, "
            "or --allow-plain-http if something else encrypts it"
        )
    return Port(host, int(number), token, _tls(cert, key) if cert else None)


def check_token(request: web.Request, token: str | None) -> None:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    is_right = token and hmac.compare_digest(given.strip().encode(errors="replace"), token.encode())
    if scheme.lower() != "bearer" or not is_right:
        raise Refusal(
            "unauthorized",
            "the sidecar's token is missing or wrong; give it with --token-file or ASYNCRUNNER_TOKEN, "
            "or in the header `Authorization: Bearer TOKEN`",
        )


def check_origin(request: web.Request) -> None:
    """Refuses a browser's cross-origin request. Sec-Fetch-Site comes first, since a proxy may change the Host."""
    site, origin = request.headers.get("Sec-Fetch-Site"), request.headers.get("Origin")
    if site not in ("same-origin", "none") and (site or (origin and origin.partition("://")[2] != request.host)):
        raise Refusal("forbidden", "a page of another origin may not use the sidecar; open its own dashboard")


def check_host(request: web.Request) -> None:
    """Guards against DNS rebinding: the socket has no token, and may have been forwarded to a port."""
    if not _is_local(request.headers.get("Host", "")):
        raise Refusal("forbidden", "through the socket, the host's name must be local; use http://localhost")


@lru_cache(maxsize=16)  # parsing the header is otherwise a tenth of the server's time for a submission
def _is_local(header: str) -> bool:
    host = "."
    with suppress(ValueError):
        host = urlsplit(f"//{header}").hostname or ""
        ipaddress.ip_address(host)
        return True
    return "." not in host or host.endswith(".localhost")


def _is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise InputError(f"there is no host {host!r} to listen on; give an address, as in 127.0.0.1") from None
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


def _tls(cert: str, key: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(cert, key, password=lambda: "")  # or it would ask on the terminal
    except OSError as error:
        raise InputError(
            f"cannot use the certificate {cert} ({error.strerror}); give it and its unencrypted key as PEM files"
        ) from None
    return context
