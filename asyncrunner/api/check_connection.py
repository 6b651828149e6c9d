"""Trying a backend step by step, as far as a job that is not submitted."""

from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from asyncrunner import backends
from asyncrunner.backends.base import Backend, Busy, LoginNeeded, Member, Misconfigured, Rejected, Unreachable
from asyncrunner.config.destinations import Static
from asyncrunner.config.routing import Routing
from asyncrunner.engine import layout
from asyncrunner.model.clock import Clock
from asyncrunner.model.errors import InputError
from asyncrunner.model.placement import Placement
from asyncrunner.model.settings import BackendSettings
from asyncrunner.model.spec import Job
from asyncrunner.policy import learning, lifecycle

_LAST_STEP = "test submission"


async def try_backend(name: str, routing: Routing) -> tuple[list[str], list[InputError]]:
    """The steps that have passed, and what went wrong."""
    placements = {key: each.placement() for key, each in routing.destinations.items() if isinstance(each, Static)}
    placements = {key: each for key, each in placements.items() if each.destination.backend == name}
    passed, failures = [], []
    with TemporaryDirectory() as state:
        backend = backends.create(routing.backends[name], Path(state), Clock())
        try:
            for step, attempt in backend.steps_to_check().items():
                await attempt()
                passed.append(step)
            step = _LAST_STEP
            for destination, placement in placements.items():
                if answer := await _refusal_of_a_job(backend, placement):
                    problem = f"{answer.source} refuses its jobs ({answer}); change its params or resources"
                    failures.append(InputError(f"the step `{step}` fails: {problem}", "destinations", destination))
            if placements and not failures:
                passed.append(step)
        except Unreachable as error:
            has_cure = isinstance(error, Misconfigured | LoginNeeded)
            cure = "" if has_cure else f"; {_how_to_reach(routing.backends[name], step)}"
            failures.append(InputError(f"the step `{step}` fails: {error}{cure}", "backends", name))
        finally:
            await backend.close()
    return passed, failures


def _how_to_reach(settings: BackendSettings, step: str) -> str:
    if step == "login":
        return "check the backend's `ssh`, and whether the site needs a VPN or a jump host"
    if step == "shell" and getattr(settings, "ssh", None):
        return "check that `ssh` can run a command there, and that the backend's `setup` ends"
    keys = [f"`{key}`" for key in ("ssh", "setup", "kubeconfig", "context") if getattr(settings, key, None)]
    return f"if the scheduler is up, check the backend's {' and '.join(keys)}" if keys else "is the scheduler up?"


async def _refusal_of_a_job(backend: Backend, placement: Placement) -> Rejected | None:
    """Of one that asks for nothing of its own. None is submitted."""
    site = await backend.prepare(placement.destination.params)
    job = lifecycle.admitted("check", Job(command=["true"]), site.workdir, 0)
    lifecycle.placed(job, 0, placement, False, ())
    size = learning.size(job, None)
    batch = layout.new_batch(job, size.request, site.workdir, Clock().now())
    lifecycle.batched(job, 0, size, batch, layout.files_for(job, site, batch))
    try:
        with suppress(Busy):
            await backend.test_submit(batch, Member.of(job))
    except Rejected as refusal:
        return refusal
    return None
