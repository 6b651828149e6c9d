"""The keys of a job that override its destination's, such as `params` and `resubmit`."""

from typing import Any

from msgspec.structs import replace

from asyncrunner import backends
from asyncrunner.config import guards, learning
from asyncrunner.config.bundles import compile_bundle
from asyncrunner.config.rules import compile_rules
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
    if job.bundle is not None and not (job.bundle is True and destination.bundle is not None):
        destination = replace(destination, bundle=compile_bundle(job.bundle, backend))
    if job.stall:
        destination = replace(destination, stall_s=guards.compile_stall(job.stall))
    if job.checkpoint:
        destination = replace(destination, checkpoint=guards.compile_checkpoint(job.checkpoint))
    if job.resubmit:
        granted = sum(rule.times or 0 for rule in job.resubmit if rule.action == "retry")
        rules = compile_rules(job.resubmit) + destination.rules
        destination = replace(destination, rules=rules, max_attempts=destination.max_attempts + granted)
    if not job.params:
        return destination
    with under("params"):
        _check_are_for(backend, job.params)
        own = backends.read_params(backend, job.params)
        # Slurm's reader leaves out a switch that is off, so this is how to learn its name.
        switches = backends.read_params(backend, {key: True for key, value in job.params.items() if value is False})
        turned_off = switches.options.keys() - own.options.keys()
        if too_much := excess(own.request, destination.limits):
            raise InputError(f"its {too_much} on destination {destination.name!r}; ask for less")
    replaced = {*own.stand_for, *(["memory_mb"] if own.memory_per_core_mb else ())}
    has_own_memory = "memory_mb" in replaced or own.request.memory_mb or job.memory
    return replace(
        destination,
        params={key: value for key, value in _merged(destination.params, own.options).items() if key not in turned_off},
        request=overlaid(replace(destination.request, **dict.fromkeys(replaced)), own.request),
        memory_per_core_mb=own.memory_per_core_mb if has_own_memory else destination.memory_per_core_mb,
        auto=None if has_own_memory else destination.auto,
    )


def _check_are_for(backend: BackendSettings, params: dict[str, Any]) -> None:
    """Refuses params that the backend lacks. HTCondor would accept any of them, and ignore it."""
    kind = backend.type_name
    for key in params:
        if key == "self-requeue" and kind != "slurm":
            raise InputError("a job that calls `scontrol requeue` needs Slurm; choose that, as with `--on slurm`")
        if kind == "local" or (kind != "slurm" and key in ("partition", "account")):
            place = "this machine" if kind == "local" else kind
            cure = "leave it out, or choose a scheduler that has it, as with `--on slurm`"
            raise InputError(f"the job would run on {place}, which has no such option; {cure}", key)


def _merged(usual: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Merges nested params too, so that a job that sets one field of a Kubernetes pod keeps the others."""
    nested = [key for key in own if isinstance(own[key], dict) and isinstance(usual.get(key), dict)]
    return usual | own | {key: _merged(usual[key], own[key]) for key in nested}
