"""Stands in for the dry run of a Pod, under a Role that lets us create only Jobs.

A probe is a Job whose Pod is gated, so that it is never scheduled. Either that Pod appears, or an Event says why not.
"""

import asyncio
import secrets
from contextlib import suppress
from copy import deepcopy

from asyncrunner.backends.base import Rejected
from asyncrunner.backends.kubernetes.api import Api, Denied
from asyncrunner.backends.kubernetes.manifest import OUR_LABELS, QUEUE_LABEL, Template, job_name
from asyncrunner.backends.kubernetes.objects import Event, Pod

PATIENCE = 10  # seconds
LOOK = 0.2


async def objection_to(api: Api, template: Template) -> str:
    """Empty if the Pod was created, or if nothing could be learned."""
    name, template = job_name(f"probe-{secrets.token_hex(5)}"), deepcopy(template)
    for label in (*OUR_LABELS, QUEUE_LABEL):  # it is no attempt, and waits in no queue
        template["metadata"]["labels"].pop(label, None)
    template["spec"]["schedulingGates"] = [{"name": "asyncrunner/probe"}]
    template["spec"]["containers"][0]["command"] = ["true"]
    # With a deadline and a TTL, the cluster removes the probe even if we crash.
    spec = {"activeDeadlineSeconds": 3 * PATIENCE, "ttlSecondsAfterFinished": 0, "template": template}
    job = {"metadata": template["metadata"] | {"name": name}, "spec": spec}
    try:
        await api.call("POST", "jobs", job, fieldValidation="Strict")
    except Denied as denied:
        if isinstance(meaning := denied.of_job_creation(), Rejected):  # the real Job may yet be taken
            return ""
        raise meaning from None
    objection = ""
    with suppress(TimeoutError):
        async with asyncio.timeout(PATIENCE):
            objection = await _answer(api, name)
    await api.delete(f"jobs/{name}")
    return objection


async def _answer(api: Api, name: str) -> str:
    while True:
        await asyncio.sleep(LOOK)
        pods, _ = await api.list(Pod, "pods", labelSelector=f"job-name={name}")
        events, _ = await api.list(Event, "events", fieldSelector=f"reason=FailedCreate,involvedObject.name={name}")
        if pods or events:
            return "" if pods else events[0].message
