"""Logins over SSH that may need a passphrase, a password or a one-time code."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice

from asyncrunner.backends import registry
from asyncrunner.backends.base import Unreachable
from asyncrunner.backends.shell.settings import ShellSettings, SshSettings
from asyncrunner.backends.shell.transport.ssh import login
from asyncrunner.backends.shell.transport.ssh.questions import has_terminal
from asyncrunner.config.config import Config, routing_of
from asyncrunner.config.destinations import Static
from asyncrunner.config.routing import Routing
from asyncrunner.engine.worker import stop_all
from asyncrunner.model.clock import Clock
from asyncrunner.model.errors import InputError, StateError, Unavailable, suggest
from asyncrunner.model.placement import Placement
from asyncrunner.model.settings import BackendSettings
from asyncrunner.model.spec import Job
from asyncrunner.model.state import LIVE_STATES, JobState
from asyncrunner.store.folder import Folder
from asyncrunner.store.store import Listing, Store

log = logging.getLogger("asyncrunner")

Backends = Mapping[str, BackendSettings]
Path = str | os.PathLike[str]

PATIENCE_S = 20  # for which a host that is silent holds up a command that has other things to do
_JOBS_LOOKED_AT = 20_000
_NOT_AGAIN_S = 60  # after a failed login, in which the same command does not offer another

_failed_at: dict[SshSettings, float] = {}


async def log_in(
    backends: str | Iterable[str] = (), config: Config | Path | None = None, state: Path | None = None
) -> dict[str, bool]:
    """Log in over SSH, asking on the terminal for what the host wants. Raises Unavailable, after trying each.

    All of the user's processes on this machine share the login. It ends ten minutes after the last has left it.
    Without `backends`, it is to those that the jobs in `state` wait for, or else to all those of `config`.
    Returns for each backend whether its login is new.
    """
    made, problems = {}, []
    for name, settings in (await _chosen(backends, config, state)).items():
        assert settings.ssh
        try:
            made[name] = await login.log_in(settings.ssh, settings.timeout, is_explicit=True)
        except Unreachable as error:
            _failed_at[settings.ssh] = time.monotonic()
            problems.append(f"backend {name}: {error}")
    if problems:
        raise Unavailable(". ".join(problems))
    return made


async def log_out(
    backends: str | Iterable[str] = (), config: Config | Path | None = None, state: Path | None = None
) -> list[str]:
    """End logins now, even if they are in use. Without `backends`, all those of `config` and `state`.

    Returns the backends that had one.
    """
    chosen = await _chosen(backends, config, state, is_for_all=True)
    return [name for name, settings in chosen.items() if settings.ssh and await login.log_out(settings.ssh)]


async def offer(backends: Backends) -> None:
    """Log in if there is a terminal. Whoever then uses a backend meets its problem, if there still is one."""
    remote = _over_ssh(backends)
    for name, settings in remote.items() if remote and has_terminal() else ():
        assert settings.ssh
        try:
            if time.monotonic() > _failed_at.get(settings.ssh, -math.inf) + _NOT_AGAIN_S:
                await login.log_in(settings.ssh, min(settings.timeout, PATIENCE_S), is_explicit=False)
        except Unreachable as error:
            _failed_at[settings.ssh] = time.monotonic()
            log.warning("backend %s: %s", name, error)


async def offer_for_unfinished_jobs(state: Path, configured: Backends) -> set[str]:
    """Returns their backends."""
    stored, wanted = await _of_state(state) if has_terminal() else ({}, [])
    await offer({name: configured.get(name, stored[name]) for name in wanted})
    return set(wanted)


class RunnerLogins:
    """A runner asks at most once for each backend, and keeps the logins open while it has nothing to do."""

    def __init__(self) -> None:
        self._offered: set[str] = set()
        self._keeping: set[asyncio.Task[None]] = set()

    async def before_start(self, state: Path, routing: Routing) -> None:
        if _over_ssh(routing.backends):
            self._offered |= await offer_for_unfinished_jobs(state, routing.backends)

    async def offer_for(self, jobs: Iterable[tuple[str, Job]], routing: Routing) -> None:
        remote = {name: each for name, each in _over_ssh(routing.backends).items() if name not in self._offered}
        if not (remote and has_terminal()):
            return
        used = set[str]()
        for _, job in islice(jobs, _JOBS_LOOKED_AT):
            with suppress(InputError):  # it is for another handler
                for destination in routing.route(job):
                    used |= {destination.backend} if isinstance(destination, Static) else remote.keys()
        self._offered |= used
        await offer({name: settings for name, settings in remote.items() if name in used})

    async def keep_open(self, backends: Backends) -> None:
        """These, in place of those before."""
        await stop_all(self._keeping)
        hosts = {each.ssh for each in _over_ssh(backends).values() if each.ssh}
        self._keeping = {asyncio.create_task(login.keep_open(host), name="asyncrunner login") for host in hosts}


def _over_ssh(backends: Backends) -> dict[str, ShellSettings]:
    return {name: each for name, each in backends.items() if isinstance(each, ShellSettings) and each.ssh}


async def _chosen(
    backends: str | Iterable[str], config: Config | Path | None, state: Path | None, is_for_all: bool = False
) -> dict[str, ShellSettings]:
    """Where a runner is alive, its settings count: the config may have changed since it was read."""
    stored, wanted = ({}, []) if state is None else await _of_state(state)
    configured = _over_ssh(routing_of(config).backends)
    runner = Folder(state).runner() if state is not None and stored else None
    known = configured | stored if runner else stored | configured
    names = [backends] if isinstance(backends, str) else list(backends)
    for name in names:
        if name not in known:
            cure = suggest(name, known) if known else "give the config that has it"
            raise InputError(f"no backend named {name!r} has `ssh`; {cure}")
    return {name: known[name] for name in names or (known if is_for_all else wanted or configured)}


async def _of_state(state: Path) -> tuple[dict[str, ShellSettings], list[str]]:
    """The backends over SSH that it has used, and those of them that its jobs may need a login to."""

    def backends_of(jobs: Iterator[JobState]) -> set[str]:
        return {placed.destination.backend for job in jobs if (placed := _latest_placement(job))}

    with suppress(StateError):  # whoever opens it next reports that
        store = Store(state, Folder(state).database_url(), Clock())
        await store.open(as_runner=False)
        try:
            stored = _over_ssh(await store.backends(registry.decode_settings))
            if not stored:
                wanted = set[str]()
            elif await store.has_runner():
                wanted = {each.name for each in await store.health() if each.problem}
            else:
                wanted = await store.list_jobs(Listing(states=LIVE_STATES, limit=_JOBS_LOOKED_AT), backends_of)
            return stored, [name for name in stored if name in wanted]
        finally:
            await store.close()
    return {}, []


def _latest_placement(job: JobState) -> Placement | None:
    return job.plan.placement or (job.attempt.placement if job.attempts else None)
