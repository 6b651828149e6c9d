"""Whether the namespace will take a Job's Pod, and with what CPU limit.

The server takes a Job without looking at LimitRanges and quotas. They refuse its Pod later, when the Job can no longer
be changed. So the Pod is tried first, in a dry run.

A CPU limit slows a job down even on an idle node. So we set one, equal to the request, only where a Pod needs it.
"""

import asyncio
import re
from copy import deepcopy

from asyncrunner.backends.base import Busy, Rejected
from asyncrunner.backends.kubernetes import limits, probe
from asyncrunner.backends.kubernetes.api import Api, Denied
from asyncrunner.backends.kubernetes.manifest import Template, job_name
from asyncrunner.backends.tracker import Timer
from asyncrunner.model.clock import Clock
from asyncrunner.model.resources import Resources
from asyncrunner.model.state import Batch

REMEMBER = 60  # seconds for which Pods that are alike share an answer
# A site's own policy may refuse a Pod from us, and yet take it from the Job controller.
_SITE_POLICY = re.compile("admission webhook|ValidatingAdmissionPolicy|security context constraint")


class Admission:
    """Tries Pods out, and remembers the answers for a minute."""

    def __init__(self, api: Api, clock: Clock) -> None:
        self._api = api
        self._remembering = Timer(clock, REMEMBER)
        self._may_dry_run = True
        self._needs_limit: dict[tuple[str, Resources], bool] = {}  # by lane and request
        self._probes: dict[tuple[str, int | None], asyncio.Task[str]] = {}  # by lane and cores: probes are slow

    async def fit(self, batch: Batch, template: Template) -> None:
        """Adds a CPU limit if the Pod needs one. Raises Rejected if it is known that the Pod will never be let in."""
        if not self._remembering.is_running:
            self._remembering.start()
            self._may_dry_run, self._needs_limit, self._probes = True, {}, {}
        kind = batch.placement.lane, batch.request
        if self._may_dry_run and kind not in self._needs_limit:
            needs_limit, objection = await self._try_out(batch, template)
            if limits.forbid_for_good(objection):
                raise _refusal(objection, batch)
            self._needs_limit[kind] = needs_limit
        if self._needs_limit.get(kind) or (not self._may_dry_run and await self._probe(batch, template)):
            _limit_cpu(template)

    async def test(self, batch: Batch, template: Template) -> None:
        """Raises Rejected also for what a job would wait for in vain, such as a missing service account."""
        _, objection = await self._try_out(batch, template)
        if objection and not limits.may_be_crowding(objection):
            raise _refusal(objection, batch)

    async def _try_out(self, batch: Batch, template: Template) -> tuple[bool, str]:
        """Whether the Pod needs a CPU limit, and any other objection of the server's."""
        objection = await self._dry_run(batch, template)
        if not (_is_unlimited(template) and limits.may_want_cpu_limit(objection)):
            return False, objection
        _limit_cpu(limited := deepcopy(template))
        remaining = await self._dry_run(batch, limited)
        return remaining != objection, remaining

    async def _dry_run(self, batch: Batch, template: Template) -> str:
        """The server's objection. Empty if it has none, or none that need apply to the Job's own Pod."""
        pod = template | {"metadata": template["metadata"] | {"name": job_name(batch.key)}}
        try:
            await self._api.call("POST", "pods", pod, dryRun="All")
        except Denied as denied:
            if denied.is_for_lack_of_rights:
                self._may_dry_run = False
            elif denied.status == 429 or denied.status >= 500:  # such as a webhook that is down
                raise Busy(str(denied)) from None
            elif denied.status in (403, 422) and not _SITE_POLICY.search(str(denied)):
                return str(denied)[:1000]
        return ""

    async def _probe(self, batch: Batch, template: Template) -> bool:
        """Whether the Pod needs a CPU limit."""
        if not _is_unlimited(template):
            return False
        kind = batch.placement.lane, batch.request.cores
        if kind not in self._probes:
            self._probes[kind] = asyncio.create_task(probe.objection_to(self._api, template))
        try:
            return limits.may_want_cpu_limit(await self._probes[kind])
        except BaseException:
            self._probes.pop(kind, None)
            raise


def _refusal(objection: str, batch: Batch) -> Rejected:
    return Rejected("kubernetes", limits.with_advice(objection), limits.named_in(objection, batch.request))


def _is_unlimited(template: Template) -> bool:
    resources = template["spec"]["containers"][0]["resources"]
    return "cpu" in resources["requests"] and "cpu" not in resources["limits"]


def _limit_cpu(template: Template) -> None:
    resources = template["spec"]["containers"][0]["resources"]
    resources["limits"]["cpu"] = resources["requests"]["cpu"]
