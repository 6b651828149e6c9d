"""Who resumes a suspended Job: we do, unless it is in a queue of Kueue.

Kueue resumes a Job as soon as its queue has room, perhaps before we have stored its name. So such a Job is held in a
queue that does not exist, and released by moving it to its own. Kueue lets a suspended Job change queues.
"""

from typing import Any

from asyncrunner.backends.kubernetes.manifest import QUEUE_LABEL
from asyncrunner.backends.kubernetes.objects import Job
from asyncrunner.model.state import Batch

HOLDING_QUEUE = "asyncrunner-held"


def hold(manifest: dict[str, Any]) -> None:
    manifest["spec"]["suspend"] = True
    if QUEUE_LABEL in (labels := manifest["metadata"]["labels"]):
        manifest["metadata"]["labels"] = labels | {QUEUE_LABEL: HOLDING_QUEUE}


def release(job: Job, batch: Batch) -> dict[str, Any]:
    """The patch that releases a held Job."""
    if queue_of(job):
        queue = batch.placement.destination.params["metadata"]["labels"][QUEUE_LABEL]
        return {"metadata": {"labels": {QUEUE_LABEL: queue}}}
    return {"spec": {"suspend": False}}


def is_held(job: Job) -> bool:
    """Whether we hold the Job. Not if someone has suspended it again, or Kueue has put it in its default queue."""
    queue = queue_of(job)
    return queue == HOLDING_QUEUE if queue else job.spec.suspend and is_as_created(job)


def is_as_created(job: Job) -> bool:
    return job.metadata.generation <= 1


def queue_of(job: Job) -> str | None:
    return job.metadata.labels.get(QUEUE_LABEL)


def reason(job: Job) -> str:
    queue = queue_of(job)
    return f"waiting for Kueue to admit it from the queue {queue!r}" if queue else "suspended"
