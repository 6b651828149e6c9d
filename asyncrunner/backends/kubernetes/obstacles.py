"""What only Events tell: why a Job has no Pod, why a Pod stays ContainerCreating, and whether one was stopped."""

from asyncrunner.backends.kubernetes.api import Api
from asyncrunner.backends.kubernetes.objects import CONTAINER, Event, Pod
from asyncrunner.backends.kubernetes.verdict import told

_OF_INTEREST = "type=Warning,reason!=FailedScheduling,reason!=BackoffLimitExceeded,reason!=Failed,reason!=BackOff"


async def latest_warnings(api: Api) -> dict[str, str]:
    """The latest warning Event of each Job or Pod, by its uid."""
    events, _ = await api.list(Event, "events", fieldSelector=_OF_INTEREST)
    events.sort(key=lambda event: event.last_timestamp.timestamp() if event.last_timestamp else 0)
    return {event.involved_object.uid: told(event.reason, event.message) for event in events}


def warning_for(pod: Pod, warnings: dict[str, str]) -> str | None:
    """An Event outlasts its cause. Warnings about volumes and the sandbox are stale once the Pod has got further."""
    has_begun = any(each.state.running or each.state.terminated for each in pod.status.init_container_statuses)
    return None if has_begun or pod.status.condition("PodReadyToStartContainers") else warnings.get(pod.metadata.uid)


async def stopped_jobs(api: Api) -> set[str]:
    """The Jobs whose main container, and not just a sidecar, was told to stop. Events are kept for an hour."""
    selector = f"reason=Killing,involvedObject.fieldPath=spec.containers{{{CONTAINER}}}"
    events, _ = await api.list(Event, "events", fieldSelector=selector)
    return {event.involved_object.name.rpartition("-")[0] for event in events}
