"""Where jobs would go, by the config alone."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

from asyncrunner.config.database import database_from_environment
from asyncrunner.config.destinations import Dynamic, Static
from asyncrunner.config.jobs import Checker, check_each
from asyncrunner.config.routing import Routing
from asyncrunner.model.errors import InputError, located
from asyncrunner.model.records import Route
from asyncrunner.model.resources import excess
from asyncrunner.model.spec import Job, copy_of, own_request, routing_keys
from asyncrunner.policy import lifecycle, sizing


def preview(jobs: Iterable[Job | Mapping[str, Any]], routing: Routing) -> list[tuple[Job, tuple[Route, ...]]]:
    has_handlers = bool(routing.database or database_from_environment())
    with located(jobs):
        checked = check_each(jobs, Checker(routing, None, may_go_elsewhere=has_handlers))
    known: dict[object, tuple[Route, ...]] = {}
    found = []
    for _, job in checked:
        key = repr(routing_keys(job)), own_request(job)
        if key not in known:
            known[key] = routes_of(job, routing)
        found.append((copy_of(job), known[key]))
    return found


def routes_of(job: Job, routing: Routing) -> tuple[Route, ...]:
    try:
        destinations = routing.route(job)
    except InputError:  # it has passed the check, so it is left to another handler
        return ()
    return tuple(_route(job, each, routing) for each in destinations)


def _route(job: Job, destination: Static | Dynamic, routing: Routing) -> Route:
    if isinstance(destination, Dynamic):
        return Route(destination=destination.name, request=own_request(job))
    placed, settings = routing.placement(destination, (), job).destination, routing.settings_of(destination)
    request = own_request(job)
    if not excess(request, placed.limits):  # else the job will be rejected, and not cut down
        request = sizing.request_for(lifecycle.admitted(job.name or "", job, "", 0), placed)
    return Route(
        destination=placed.name,
        backend=placed.backend,
        backend_type=settings.type_name,
        address=None if settings.is_here else settings.address,
        request=request,
        limits=placed.limits,
        params=deepcopy(placed.params),
        is_bundled=placed.bundle is not None,
    )
