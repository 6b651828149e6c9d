"""Requests to the API server, with kubernetes-asyncio's credentials and connections. Responses are read raw."""

import asyncio
import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar
from urllib.request import getproxies

import aiohttp
import msgspec
from aiohttp.connector import Connection
from kubernetes_asyncio import config
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.client.rest import RESTClientObject
from kubernetes_asyncio.config import incluster_config

from asyncrunner.backends.base import Busy, Misconfigured, Rejected, Unreachable
from asyncrunner.backends.kubernetes.manifest import KEY_LABEL
from asyncrunner.backends.kubernetes.objects import Page, Pod
from asyncrunner.backends.kubernetes.settings import KubernetesSettings
from asyncrunner.backends.meter import timed_call
from asyncrunner.model.clock import Clock
from asyncrunner.model.units import format_duration

T = TypeVar("T")

PAGE = 500
RENEW_AT_MOST_EVERY = 2  # seconds


class Denied(Exception):
    """The server answered with an error status."""

    def __init__(self, status: int, body: bytes) -> None:
        details: dict[str, Any] = {}
        with suppress(ValueError, TypeError):
            details = dict(json.loads(body))
        super().__init__(str(details.get("message") or body[:300].decode(errors="replace") or f"HTTP {status}"))
        self.status = status
        self.reason = details.get("reason")

    @property
    def is_for_lack_of_rights(self) -> bool:
        return self.status == 403 and " cannot " in str(self) and " resource " in str(self)

    def as_outage(self) -> Unreachable:
        if self.is_for_lack_of_rights:
            return Misconfigured(f"{self}; give it the Role in asyncrunner's examples/kubernetes/role.yaml")
        if self.status == 401:
            return Misconfigured("Kubernetes does not accept the credentials; log in again, or check `kubeconfig`")
        return Unreachable(f"Kubernetes answered {self.status}: {self}")

    def of_job_creation(self) -> Exception:
        """What it means when a Job is not created. A quota, a lack of rights and a site's policy all come as 403."""
        if self.status == 404:
            return Misconfigured(f"{self}; check the backend's `namespace`")
        if self.status == 429 or self.reason == "Conflict" or "exceeded quota" in str(self):
            return Busy(str(self))
        if self.status in (400, 403, 413, 422) and not self.is_for_lack_of_rights:
            return Rejected("kubernetes", str(self)[:1000])
        return self.as_outage()


class _Session:
    """Connections with one set of credentials."""

    def __init__(self, configuration: Configuration, namespace: str, clock: Clock) -> None:
        self.configuration = configuration
        self.namespace = namespace
        if not getproxies().keys() & {"http", "https"}:
            # Or aiohttp looks for a proxy and a .netrc at each request, each time on a thread.
            configuration.trust_env = False
        # Python 3.13 demands key identifiers, which older clusters lack. The chain and the name are still checked.
        configuration.disable_strict_ssl_verification = True
        self.client = RESTClientObject(configuration)
        _abort_when_cancelled(self.client.pool_manager.connector)
        self.opened_at = clock.monotonic()
        self.users = 0


def _abort_when_cancelled(connector: Any) -> None:
    """aiohttp ends a cancelled request's TLS politely, and `close` does not wait for that: its socket would be left.

    The library makes the connector itself, so it cannot be a subclass.
    """
    connect = connector.connect

    def abort(connection: Connection) -> None:
        if (task := asyncio.current_task()) and task.cancelling() and connection.transport:
            connection.transport.abort()

    async def connect_with_abort(*arguments: Any, **options: Any) -> Connection:
        connection: Connection = await connect(*arguments, **options)
        connection.add_callback(lambda: abort(connection))  # called as it is given back
        return connection

    connector.connect = connect_with_abort


class Api:
    """Paths are within the namespace, as in `jobs/NAME`."""

    def __init__(self, settings: KubernetesSettings, clock: Clock) -> None:
        self._clock = clock
        self._settings = settings
        self.timeout = settings.timeout
        self._session: _Session | None = None
        self._retired: set[_Session] = set()  # with old credentials, and a watch still open
        self._opening = asyncio.Lock()

    @asynccontextmanager
    async def stream(
        self, method: str, path: str, body: Any = None, **query: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Raises Denied or Unreachable, also while the response is read."""
        session = await self._current()
        for is_last_try in (False, True):
            session.users += 1
            try:
                async with await self._send(session, method, path, body, query) as response:
                    if response.status < 300:
                        yield response
                        return
                    if response.status != 401 or is_last_try:
                        raise Denied(response.status, await response.read())
            except TimeoutError:
                raise Unreachable(f"no answer from Kubernetes within {format_duration(self.timeout)}") from None
            except aiohttp.ClientConnectorCertificateError as error:
                raise Misconfigured(f"{error}; check the certificate authority in `kubeconfig`") from None
            except (aiohttp.ClientError, OSError) as error:
                await self._retire(session)  # an expired certificate shows as a broken connection
                raise Unreachable(f"cannot reach Kubernetes: {str(error) or type(error).__name__}") from None
            finally:
                session.users -= 1
                await self._close_unused()
            await self._retire(session, at_once=True)
            session = await self._current()

    async def call(self, method: str, path: str, body: Any = None, **query: Any) -> bytes:
        async with self.stream(method, path, body, **query) as response:
            return await response.read()

    async def get(self, kind: type[T], path: str) -> T | None:
        answer = await self._call_if_there("GET", path)
        return None if answer is None else decode(kind, answer)

    async def list(self, kind: type[T], path: str, **query: Any) -> tuple[list[T], str]:
        """The items, and the version from which to watch."""
        items: list[T] = []
        while True:
            try:
                page = decode(Page[kind], await self.call("GET", path, limit=PAGE, **query))  # type: ignore[valid-type]
            except Denied as denied:
                raise denied.as_outage() from None
            items += page.items or ()
            if not page.metadata.continuation:
                return items, page.metadata.resource_version
            query["continue"] = page.metadata.continuation

    async def delete(self, path: str) -> bool:
        """False if it was not there. By default, Kubernetes would leave a Job's Pod running."""
        return await self._call_if_there("DELETE", path, {"propagationPolicy": "Foreground"}) is not None

    async def close(self) -> None:
        for session in filter(None, (self._session, *self._retired)):
            await session.client.close()
        self._session, self._retired = None, set()

    async def _call_if_there(self, method: str, path: str, body: Any = None) -> bytes | None:
        try:
            return await self.call(method, path, body)
        except Denied as denied:
            if denied.status == 404:
                return None
            raise denied.as_outage() from None

    async def _send(self, session: _Session, method: str, path: str, body: Any, query: dict[str, Any]) -> Any:
        group = "apis/batch/v1" if path.startswith("jobs") else "api/v1"
        headers = {"Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json"}
        if token := await session.configuration.get_api_key_with_prefix("BearerToken"):
            headers["Authorization"] = token.strip()
        url = f"{session.configuration.host}/{group}/namespaces/{session.namespace}/{path}"
        with timed_call(self._clock, f"{method} {url}") as call:
            response = await session.client.request(
                method,
                url,
                query_params=query,
                headers=headers,
                body=body,
                _preload_content=False,
                _request_timeout=self.timeout,  # by default there is none
            )
            call.status = f"HTTP {response.status}"
        return response

    async def _current(self) -> _Session:
        async with self._opening:
            if self._session is None:
                try:
                    async with asyncio.timeout(self.timeout):
                        self._session = await self._log_in()
                except Misconfigured:
                    raise
                except Exception as error:  # the library has no one kind of error for a bad file or a failed plug-in
                    why = str(error) or type(error).__name__
                    raise Misconfigured(
                        f"cannot use the credentials for Kubernetes ({why}); check `kubeconfig`"
                    ) from None
            return self._session

    async def _log_in(self) -> _Session:
        settings, configuration = self._settings, Configuration()
        paths = settings.kubeconfig or os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
        if any(map(os.path.exists, paths.split(os.pathsep))):
            loader = await config.load_kube_config(paths, settings.context, configuration)
            namespace = (loader.current_context or {}).get("context", {}).get("namespace")
        elif not settings.kubeconfig and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(configuration)
            namespace = Path(incluster_config.SERVICE_TOKEN_FILENAME).with_name("namespace").read_text().strip()
        else:
            raise Misconfigured(f"there is no {paths}, and this is not a Pod; give the backend a `kubeconfig`")
        return _Session(configuration, settings.namespace or namespace or "default", self._clock)

    async def _retire(self, session: _Session, at_once: bool = False) -> None:
        """The next request reads the credentials again, and runs any plug-in that supplies them."""
        if session is self._session and (at_once or self._clock.monotonic() - session.opened_at > RENEW_AT_MOST_EVERY):
            self._session = None
            self._retired.add(session)
            await self._close_unused()

    async def _close_unused(self) -> None:
        for session in [session for session in self._retired if not session.users]:
            self._retired.discard(session)
            await session.client.close()


async def pods_of(api: Api, key: str) -> list[Pod]:
    return (await api.list(Pod, "pods", labelSelector=f"{KEY_LABEL}={key}"))[0]


def decode(kind: type[T], data: bytes | msgspec.Raw) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise Unreachable(f"cannot read the answer of Kubernetes: {error}") from None
