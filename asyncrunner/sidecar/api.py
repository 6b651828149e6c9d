"""The routes under /v1. Each is a call or two of the Runner."""

import os
from collections.abc import AsyncGenerator
from typing import Any

import msgspec
from aiohttp import web
from msgspec.structs import asdict, replace

from asyncrunner import Destination, InputError, Job, JobPage, JobRecord, Overview, Runner
from asyncrunner.model.errors import of_one_job
from asyncrunner.model.script import Script
from asyncrunner.sidecar import protocol
from asyncrunner.sidecar.endpoint import Endpoint
from asyncrunner.sidecar.protocol import HIDDEN, Jobs, Refusal, check_batch
from asyncrunner.sidecar.streams import stream

RUNNER = web.AppKey("runner", Runner)
EVENT_STREAM = "text/event-stream"
TEXT = "text/plain; charset=utf-8"


async def submit(request: web.Request, query: protocol.Submitting, body: Any) -> Jobs:
    """Submit a job, or a list of jobs. The answer comes once they are stored; on an error, none is submitted.

    A job that is already known under its name is not added again, so the request can be repeated. With `replace`, one
    that has changed is run as it is now.
    """
    runner, origin = request.app[RUNNER], _own_folder() if query.origin is None else query.origin
    if isinstance(body, list):
        check_batch(body)
        return _listed(await runner.submit_many(body, again=query.again, origin=origin, replace=query.replace))
    with of_one_job():
        return _listed(await runner.submit_many([body], again=query.again, origin=origin, replace=query.replace))


def _own_folder() -> str:
    """A sidecar may well outlive the folder in which it was started."""
    try:
        return os.getcwd()
    except OSError:
        return os.path.expanduser("~")


async def add_script(request: web.Request, body: Script) -> protocol.StoredScript:
    """Store a script. The answer has the key that jobs give as their `script`."""
    variables = dict(os.fsdecode(each).partition("=")[::2] for each in body.environment or ())
    environment = None if body.environment is None else variables
    return protocol.StoredScript(await request.app[RUNNER].add_script(body.text, environment=environment))


async def list_jobs(request: web.Request, query: protocol.Listing) -> JobPage:
    """List jobs, the newest first. Pass a page's `next` as `cursor` for the one after it."""
    page = await request.app[RUNNER].page(**asdict(query))
    return replace(page, jobs=_listed(page.jobs).jobs)


async def get_job(request: web.Request) -> JobRecord:
    """One job with its attempts. This alone gives the values of its `env`."""
    return await request.app[RUNNER].get(request.match_info["name"])


async def tasks(request: web.Request, query: protocol.OfArray) -> protocol.Tasks:
    """The state of each job of an array, by its name."""
    return protocol.Tasks(await request.app[RUNNER].tasks(query.array or ""))


async def logs(request: web.Request, query: protocol.LogChoice) -> web.StreamResponse:
    """The bytes of an attempt's output, by default the last that ran. With `follow`, until the job has ended.

    With `tail`, it begins at most that many bytes before the log's end.
    """
    await get_job(request)
    chunks = request.app[RUNNER].logs(request.match_info["name"], **asdict(query))
    return await stream(request, chunks, TEXT, may_be_quiet=query.follow)


async def cancel(request: web.Request, body: protocol.Cancellation) -> Jobs:
    """Cancel jobs. The answer comes when they are gone, or after `timeout` seconds; the request stands even so."""
    check_batch(body.names)
    return _listed(await request.app[RUNNER].cancel(body.names, timeout=body.timeout))


async def retry(request: web.Request, body: protocol.Retrial) -> Jobs:
    """Give paused, failed or cancelled jobs a new attempt. `resources` replace their own, as in {"memory": "8G"}."""
    check_batch(body.names)
    for key in sorted(body.resources.keys() & {"self", "names"}):
        raise InputError("it is no resource; give cores, memory, walltime, disk or gpus", "resources", key)
    return _listed(await request.app[RUNNER].retry(body.names, **body.resources))


async def forget(request: web.Request, body: protocol.Names) -> protocol.Forgotten:
    """Remove jobs that have ended, unless a job that stays comes after them. The answer names those that are gone."""
    check_batch(body.names)
    return protocol.Forgotten(await request.app[RUNNER].forget(body.names))


async def adopt(request: web.Request, body: protocol.Adoption) -> Jobs:
    """Watch and diagnose a scheduler's jobs that were submitted by other means."""
    check_batch(body.ids)
    return _listed(await request.app[RUNNER].adopt(body.backend, body.ids))


async def status(request: web.Request, query: protocol.OfTool) -> protocol.Status:
    """Jobs by state, each backend's health, and an event id from which to follow what changes after this."""
    runner = request.app[RUNNER]
    last = await runner.last_event_id()
    return protocol.Status(await runner.counts(tool=query.tool), await runner.backends(), last)


async def report(request: web.Request, query: protocol.OfTool) -> protocol.Report:
    """For each tool: its failures, requested and peak memory, and what to ask for."""
    return protocol.Report(await request.app[RUNNER].report(tool=query.tool))


async def overview(request: web.Request, query: protocol.OfTool) -> Overview:
    """Counts and running times for each tool, why jobs wait, and an estimate of the time left."""
    return await request.app[RUNNER].overview(tool=query.tool)


async def failure_groups(request: web.Request, query: protocol.OfTool) -> protocol.Groups:
    """The failed jobs by cause and error line, the largest group first."""
    return protocol.Groups(await request.app[RUNNER].failure_groups(tool=query.tool))


async def display_names(request: web.Request, body: protocol.Names) -> protocol.DisplayNames:
    """What to show for each job: for one that was given no name, the part of its command that sets it apart."""
    check_batch(body.names)
    return protocol.DisplayNames(await request.app[RUNNER].display_names(body.names))


async def failures(request: web.Request, query: protocol.Periods) -> protocol.Failures:
    """Failed attempts by cause since a time, in periods of `step` seconds."""
    return protocol.Failures(await request.app[RUNNER].failures(**asdict(query)))


async def events(request: web.Request, query: protocol.EventsAfter) -> web.StreamResponse:
    """Server-sent events: each Event with an id above `after`, or above the header Last-Event-ID, once and in order."""
    runner, after = request.app[RUNNER], _resumed(request, query.after)
    if after > (last := await runner.last_event_id()):
        raise Refusal(
            "events_gone", f"the last event is {last}, so this id is from another state; start again", "after"
        )

    async def messages() -> AsyncGenerator[bytes, None]:
        if after == last:
            yield b": following\n\n"
        try:
            async for event in runner.events(after):
                yield b"id: %d\ndata: %b\n\n" % (event.id, msgspec.json.encode(event))
        except InputError as error:
            raise Refusal("events_gone", error.problem, *error.keys) from None

    return await stream(request, messages(), EVENT_STREAM, may_be_quiet=False, heartbeat=b":\n\n")


ENDPOINTS = (
    Endpoint("POST", "/v1/jobs", submit, Jobs, protocol.Submitting, body=Job | list[Job], checks_body=True),
    Endpoint("GET", "/v1/jobs", list_jobs, JobPage, protocol.Listing),
    Endpoint("GET", "/v1/jobs/{name}", get_job, JobRecord),
    Endpoint("GET", "/v1/jobs/{name}/logs", logs, TEXT, protocol.LogChoice),
    Endpoint("GET", "/v1/tasks", tasks, protocol.Tasks, protocol.OfArray),
    Endpoint("POST", "/v1/scripts", add_script, protocol.StoredScript, body=Script),
    Endpoint("POST", "/v1/cancel", cancel, Jobs, body=protocol.Cancellation),
    Endpoint("POST", "/v1/retry", retry, Jobs, body=protocol.Retrial),
    Endpoint("POST", "/v1/forget", forget, protocol.Forgotten, body=protocol.Names),
    Endpoint("POST", "/v1/display-names", display_names, protocol.DisplayNames, body=protocol.Names),
    Endpoint("POST", "/v1/adopt", adopt, Jobs, body=protocol.Adoption),
    Endpoint("GET", "/v1/status", status, protocol.Status, protocol.OfTool),
    Endpoint("GET", "/v1/overview", overview, Overview, protocol.OfTool),
    Endpoint("GET", "/v1/failure-groups", failure_groups, protocol.Groups, protocol.OfTool),
    Endpoint("GET", "/v1/report", report, protocol.Report, protocol.OfTool),
    Endpoint("GET", "/v1/failures", failures, protocol.Failures, protocol.Periods),
    Endpoint("GET", "/v1/events", events, EVENT_STREAM, protocol.EventsAfter),
)


def _resumed(request: web.Request, after: int) -> int:
    """A browser that reconnects repeats its first address, so the header wins."""
    if not (given := request.headers.get("Last-Event-ID")):
        return after
    if not (given.isascii() and given.isdecimal() and len(given) < 19):
        raise InputError("it is not the id of an event; send the last one that came", "Last-Event-ID")
    return int(given)


def _listed(records: list[JobRecord]) -> Jobs:
    return Jobs([r if (job := _without_secrets(r.job)) is r.job else replace(r, job=job) for r in records])


def _without_secrets(job: Job) -> Job:
    if isinstance(own := job.destination, Destination):
        params = _without_variables(own.params)  # and `setup` may export some
        hidden = replace(own, env=dict.fromkeys(own.env, HIDDEN), setup=[HIDDEN] * len(own.setup), params=params)
        job = replace(job, destination=replace(hidden, galaxy_params=dict.fromkeys(own.galaxy_params, HIDDEN)))
    if job.params:
        job = replace(job, params=_without_variables(job.params))
    return replace(job, env=dict.fromkeys(job.env, HIDDEN)) if job.env else job


def _without_variables(params: dict[str, Any]) -> dict[str, Any]:
    """Hides the params that may hold variables: Kubernetes' `env` and `container`, and sbatch's `export`."""
    return params | dict.fromkeys(params.keys() & {"env", "export", "container"}, HIDDEN)
