"""A job's own `params`, `scouts` and `brake`, which go over those of whatever destination it gets."""

from msgspec.structs import replace

from asyncrunner import backends
from asyncrunner.config import learning
from asyncrunner.model.errors import InputError, under
from asyncrunner.model.placement import ResolvedDestination
from asyncrunner.model.resources import excess, overlaid
from asyncrunner.model.settings import BackendSettings
from asyncrunner.model.spec import Job


def overlaid_by(job: Job, destination: ResolvedDestination, backend: BackendSettings) -> ResolvedDestination:
    if job.scouts is not None:
        scouts = job.scouts if isinstance(job.scouts, dict) else {"jobs": job.scouts}
        destination = replace(destination, scouts=learning.compile_scouts(scouts))
    if job.brake is not None:
        destination = replace(
            destination, brake=learning.compile_brake(job.brake if isinstance(job.brake, dict) else None)
        )
    if not job.params:
        return destination
    with under("params"):
        own = backends.read_params(backend, job.params)
        if too_much := excess(own.request, destination.limits):
            raise InputError(f"its {too_much} on destination {destination.name!r}; ask for less")
    replaced = {*own.stand_for, *(["memory_mb"] if own.memory_per_core_mb else ())}
    has_own_memory = "memory_mb" in replaced or own.request.memory_mb or job.memory
    return replace(
        destination,
        params=destination.params | own.options,
        request=overlaid(replace(destination.request, **dict.fromkeys(replaced)), own.request),
        memory_per_core_mb=own.memory_per_core_mb if has_own_memory else destination.memory_per_core_mb,
        auto=None if has_own_memory else destination.auto,
    )
