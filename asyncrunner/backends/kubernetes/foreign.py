"""Kubernetes Jobs that were created by other means. They have none of our labels, so they are asked for."""

import asyncio
import re
import shlex
from collections import defaultdict
from collections.abc import Collection

from msgspec import field
from msgspec.structs import replace

from asyncrunner.backends.base import Ended, ForeignJob, Queued, Running
from asyncrunner.backends.kubernetes import logs, objects, obstacles, suspension, verdict
from asyncrunner.backends.kubernetes.api import Api
from asyncrunner.backends.kubernetes.objects import Pod
from asyncrunner.model.errors import InputError
from asyncrunner.model.outcome import Evidence, Outcome

ONE_BY_ONE = 10  # Jobs; for more, the whole namespace is listed


class _Container(objects.Container):
    """A container, with what it runs."""

    image: str = ""
    command: tuple[str, ...] = ()
    args: tuple[str, ...] = ()


class _PodSpec(objects.Object):
    """As the Job declares it, before the cluster adds to it."""

    active_deadline_seconds: int | None = None
    restart_policy: str = ""
    containers: tuple[_Container, ...] = (_Container(),)


class _Template(objects.Object):
    """A Job's `spec.template`."""

    spec: _PodSpec = field(default_factory=_PodSpec)


class _Spec(objects.JobSpec):
    """A Job's `spec`, with the fields that allow several Pods."""

    active_deadline_seconds: int | None = None
    backoff_limit: int = 0
    completions: int | None = None
    parallelism: int = 1
    template: _Template = field(default_factory=_Template)


class _Job(objects.Job):
    """A Job, with the fields that only other people's Jobs need."""

    spec: _Spec = field(default_factory=_Spec)

    @property
    def containers(self) -> list[str]:
        """Its Pods may have more, which the cluster has added."""
        return [each.name for each in self.spec.template.spec.containers]


class KubernetesForeign:
    """Looks up and deletes Jobs by name."""

    rescue = None

    def __init__(self, api: Api, poll_interval: float) -> None:
        self.poll_interval = poll_interval
        self._api = api
        self._last_failure: dict[str, Outcome] = {}  # by a Job's uid, since a failed Job may delete its Pods

    async def look_up(self, ids: Collection[str]) -> dict[str, list[ForeignJob]]:
        names = {each: _parse_name(each) for each in ids}
        wanted = set(names.values())
        if len(wanted) <= ONE_BY_ONE:
            jobs = list(filter(None, await asyncio.gather(*(self._api.get(_Job, f"jobs/{n}") for n in wanted))))
            selector = f"job-name in ({','.join(wanted)})"
        else:
            jobs = [job for job in (await self._api.list(_Job, "jobs"))[0] if job.metadata.name in wanted]
            selector = "job-name"
        pods: dict[str, list[Pod]] = defaultdict(list)
        for pod in (await self._api.list(Pod, "pods", labelSelector=selector))[0]:
            for owner in pod.metadata.owner_references:
                pods[owner.uid].append(pod)
        failures = ((job.metadata.uid, _last_failure(job, pods[job.metadata.uid])) for job in jobs)
        self._last_failure = {
            uid: known for uid, failure in failures if (known := failure or self._last_failure.get(uid))
        }

        def foreign_jobs(warnings: dict[str, str]) -> dict[str, ForeignJob]:
            return {
                job.metadata.name: _foreign_job(
                    job, pods[job.metadata.uid], warnings, self._last_failure.get(job.metadata.uid)
                )
                for job in jobs
            }

        found = foreign_jobs({})
        if any(foreign_job.seen == Queued() for foreign_job in found.values()):
            found = foreign_jobs(await obstacles.latest_warnings(self._api))
        return {each: [found[name]] if name in found else [] for each, name in names.items()}

    async def cancel(self, ids: Collection[str]) -> None:
        for name in ids:
            await self._api.delete(f"jobs/{name}")


def _parse_name(text: str) -> str:
    if not (match := re.fullmatch(r"(?:jobs?(?:\.batch)?/)?([a-z0-9](?:[a-z0-9.-]{0,61}[a-z0-9])?)", text)):
        raise InputError(f"{text!r} is not the name of a Kubernetes Job; `kubectl get jobs` lists them")
    return match[1]


def _culprit(job: _Job, pod: Pod | None) -> str:
    """The container that speaks for the Pod: the first to fail, and the Job's own before one that was added."""
    if pod is None:
        return job.containers[0]

    def innocence(name: str) -> tuple[bool, bool, float]:
        return name not in job.containers, ends[name].cause != "memory", ends[name].ended_at or 0

    # An added container matters only if it has failed the whole Pod.
    names = [each.name for each in pod.status.container_statuses] if pod.status.phase == "Failed" else job.containers
    ends = {name: verdict.of_pod(pod, container=name) for name in names if _has_exited(pod, name)}
    return min((name for name in ends if _is_failure(ends[name])), key=innocence, default=job.containers[0])


def _has_exited(pod: Pod, container: str) -> bool:
    status = pod.status_of(container)
    return bool(status.state.terminated or status.last_state.terminated)


def _outcome(job: _Job, pod: Pod) -> Outcome:
    return verdict.of_pod(pod, container=_culprit(job, pod))


def _is_failure(outcome: Outcome) -> bool:
    return bool(outcome.cause or outcome.exit_code)


def _last_failure(job: _Job, pods: list[Pod]) -> Outcome | None:
    ended = [_outcome(job, pod) for pod in pods if _has_exited(pod, _culprit(job, pod))]
    return max(filter(_is_failure, ended), key=lambda each: each.ended_at or 0, default=None)


def _end_beside_sidecars(job: _Job, pod: Pod) -> Outcome | None:
    """The outcome of a Pod whose work has ended, but which a sidecar such as a proxy keeps running."""
    running = [each.name for each in pod.status.container_statuses if not each.state.terminated]
    culprit = _culprit(job, pod)
    if not (running and job.spec.template.spec.restart_policy == "Never" and verdict.has_ended_by_itself(pod, culprit)):
        return None
    outcome = _outcome(job, pod)
    # Nothing tells a proxy in the Job's own template from work that has yet to finish.
    is_all_done = all(verdict.has_ended_by_itself(pod, name) for name in job.containers)
    if not (_is_failure(outcome) or (is_all_done and (job.spec.completions or job.spec.parallelism) == 1)):
        return None
    note = Evidence("pod", f"{culprit} ended with exit code {outcome.exit_code}; still running: {', '.join(running)}")
    return replace(outcome, evidence=(*outcome.evidence, note))


def _foreign_job(job: _Job, pods: list[Pod], warnings: dict[str, str], last_failure: Outcome | None) -> ForeignJob:
    """A foreign Job may have had several Pods. The last one counts, or the last that failed if the Job failed."""
    whole = verdict.of_job(job)
    pods.sort(key=lambda pod: pod.metadata.creation_timestamp.timestamp() if pod.metadata.creation_timestamp else 0)
    phases = ("Pending", "Running") if whole is None else ("Failed",) if whole.cause else ("Succeeded",)
    fitting = [pod for pod in pods if pod.status.phase in phases]
    at_work = [pod for pod in fitting if not _end_beside_sidecars(job, pod)]
    pod = next(reversed(at_work or fitting or pods), None)
    container, may_go_on = _culprit(job, pod), False
    seen: Queued | Running | Ended
    if whole:
        outcome = _outcome(job, pod) if pod and fitting and whole.cause != "walltime" else whole
        if whole.cause and not _is_failure(outcome):  # a Job that failed is never a success
            outcome = replace(outcome, cause="error")
        seen = Ended(last_failure or outcome if outcome.cause == "lost" else outcome)
    elif job.spec.suspend:
        seen = Queued(suspension.reason(job))
    elif pod and (end := _end_beside_sidecars(job, pod)):
        seen = Ended(end)
        # Another of the Job's own containers may yet end. The Pod then fails, and the Job tries again.
        has_retries = job.spec.backoff_limit >= len(pods)
        may_go_on = has_retries and not all(pod.status_of(name).state.terminated for name in job.containers)
    elif pod:
        restarts = pod.status_of(container).restart_count + len(pods) - 1
        seen = replace(verdict.progress(pod, container), restarts=restarts)
        seen = Queued(obstacles.warning_for(pod, warnings)) if seen == Queued() else seen
    else:
        seen = Queued(warnings.get(job.metadata.uid))
    template, created = job.spec.template.spec, job.metadata.creation_timestamp
    declared = next((each for each in template.containers if each.name == container), template.containers[0])
    deadline = template.active_deadline_seconds or job.spec.active_deadline_seconds
    return ForeignJob(
        id=job.metadata.name,
        command=shlex.join([*declared.command, *declared.args]) or declared.image,
        request=objects.resources_of(pod.spec.container(container) if pod else declared, deadline),
        submitted_at=created.timestamp() if created else None,
        stdout=logs.address(pod, container) if pod else None,
        stderr=logs.address(pod, container) if pod else None,
        seen=seen,
        may_go_on=may_go_on,
    )
