"""The Job for an attempt."""

from collections.abc import Sequence
from typing import Any

from asyncrunner.backends.base import Member
from asyncrunner.backends.kubernetes.command import container_command
from asyncrunner.backends.kubernetes.objects import CONTAINER, GPU
from asyncrunner.backends.shell import launch
from asyncrunner.model.state import Batch

_MANAGED_BY, _US = "app.kubernetes.io/managed-by", "asyncrunner"
OURS = f"{_MANAGED_BY}={_US}"
KEY_LABEL = "asyncrunner/key"
OUR_LABELS = (_MANAGED_BY, KEY_LABEL)
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
_CODES_FILE = "/dev/termination-log"  # the kubelet copies it into the Pod's status

Template = dict[str, Any]  # of a Pod, in a Job's manifest


def job_name(key: str) -> str:
    return f"asyncrunner-{key}"


def manifest(batch: Batch, job: Member, default_image: str | None) -> dict[str, Any]:
    params, request = batch.placement.destination.params, batch.request
    theirs = params.get("metadata", {})
    metadata = {
        "labels": theirs.get("labels", {}) | {_MANAGED_BY: _US, KEY_LABEL: batch.key},
        "annotations": theirs.get("annotations", {})
        | {"asyncrunner/job": job.name, "asyncrunner/attempt": str(job.number)},
    }
    # As process 1, a command would ignore SIGTERM and sit out every grace period.
    pod: dict[str, Any] = {} if params.get("pod", {}).get("hostPID") else {"shareProcessNamespace": True}
    pod |= params.get("pod", {}) | {"restartPolicy": "Never", "containers": [_container(batch, job, default_image)]}
    if batch.avoided:
        pod["affinity"] = _keeping_off(batch.avoided, pod.get("affinity", {}))
    if request.walltime_s:
        pod["activeDeadlineSeconds"] = request.walltime_s  # the Job's own would count the time in the queue
    # This records an eviction on the Job, which outlives the Pod.
    evicted = {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": metadata | {"name": job_name(batch.key)},
        "spec": {
            "suspend": QUEUE_LABEL in metadata["labels"],  # until Kueue admits it
            "backoffLimit": 0,
            "podFailurePolicy": {"rules": [evicted]},
            "template": {"metadata": metadata, "spec": pod},
        },
    }


def _keeping_off(nodes: Sequence[str], affinity: dict[str, Any]) -> dict[str, Any]:
    """Terms are ORed, so each gets our exclusions. A requirement on a field takes only one value."""
    of_nodes, required = affinity.get("nodeAffinity", {}), "requiredDuringSchedulingIgnoredDuringExecution"
    ours = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]
    terms = of_nodes.get(required, {}).get("nodeSelectorTerms") or [{}]
    terms = [term | {"matchFields": [*term.get("matchFields", ()), *ours]} for term in terms]
    return affinity | {"nodeAffinity": of_nodes | {required: {"nodeSelectorTerms": terms}}}


def _container(batch: Batch, job: Member, default_image: str | None) -> dict[str, Any]:
    theirs, request, spec = batch.placement.destination.params.get("container", {}), batch.request, job.spec
    limits = {
        "memory": request.memory_mb and f"{request.memory_mb}Mi",
        "ephemeral-storage": request.disk_mb and f"{request.disk_mb}Mi",
        GPU: request.gpus,
    }
    resources = dict(theirs.get("resources", {}))
    for key, ours in (("limits", limits), ("requests", limits | {"cpu": request.cores})):
        resources[key] = resources.get(key, {}) | {name: str(amount) for name, amount in ours.items() if amount}
    variables = launch.environment(job)
    variables |= {"ASYNCRUNNER_EXIT_CODES_FILE": _CODES_FILE, "ASYNCRUNNER_SCHEDULER_ID": job_name(batch.key)}
    container = {"image": default_image, **theirs, "name": CONTAINER, "resources": resources}
    container["command"] = [_literal(each) for each in container_command(job)]
    container["env"] = [*theirs.get("env", ()), *({"name": k, "value": _literal(v)} for k, v in variables.items())]
    if spec.cwd and spec.cwd.startswith("/"):
        container["workingDir"] = spec.cwd
    return container


def _literal(text: str) -> str:
    """Kubernetes expands `$(NAME)`, and turns `$$` into `$`."""
    return text.replace("$", "$$")
