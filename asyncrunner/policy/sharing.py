"""Which handler is to have a job."""

from collections.abc import Sequence

from asyncrunner.model.handler import Handler
from asyncrunner.model.spec import Destination, Job
from asyncrunner.model.state import IN_FLIGHT, JobState, Step


def has_destination(handler: Handler, spec: Job, target: str | None = None) -> bool:
    wanted = target or spec.destination
    if isinstance(wanted, Destination):
        return wanted.backend is None or wanted.backend in handler.backends
    return wanted is None or wanted in handler.destinations


def can_take(handler: Handler, job: JobState) -> bool:
    """Whether the handler has the destination, backend or host that the job's next step needs."""
    if job.plan.placement is None:
        return has_destination(handler, job.spec, job.plan.target)
    backend = job.plan.placement.destination.backend
    if job.step in IN_FLIGHT and job.attempt.files and job.attempt.files.host not in (None, handler.host):
        return False
    return backend in handler.backends or (job.adopted and backend in handler.types)


def owner_for(
    job: JobState, me: Handler, live: Sequence[Handler], absent: Sequence[Handler], turn: int | None
) -> Handler | None:
    """The handler for a waiting job of ours, or None if only an absent handler could take it. `live` includes `me`.

    Only a new job has a `turn`. It is resolved under the config of the handler that received it, and then shared out.
    """
    able = [handler for handler in live if can_take(handler, job)]
    if not able:
        return None if any(can_take(handler, job) for handler in absent) else me
    if named := [handler for handler in able if handler.name == job.wanted_handler]:
        return named[0]
    if me in able and (turn is None or job.step is Step.RESOLVE):
        return me
    return able[(len(job.name) if turn is None else turn) % len(able)]
