"""Naming a call's jobs, and handing them to a runner."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from asyncrunner import InputError, JobRecord, UnknownJob
from asyncrunner.model.job_source import JobSource
from asyncrunner.model.script import Script
from asyncrunner.model.spec import Job
from asyncrunner.model.state import LIVE_STATES
from asyncrunner.sbatch import jobs
from asyncrunner.sbatch.call import Call

if TYPE_CHECKING:
    from asyncrunner import Client, Runner

_NO_KEY = "0" * 24


def preview(call: Call, fields: Mapping[str, Any]) -> list[Job]:
    """The jobs that it would make, with nothing stored. Raises InputError."""
    try:
        Script.of(call.text, **jobs.script_settings(call)).check()
        return jobs.jobs_of(call, _NO_KEY, fields.get("name") or call.name, jobs.new_array_id(), fields)
    except InputError as error:
        raise as_sbatch_error(error, call) from None


async def resume(
    call: Call, runner: "Runner | Client", fields: Mapping[str, Any], again: bool = False
) -> list[JobRecord]:
    """Submits as `run` does: repeating the call gives the same jobs, and not new ones."""
    name = fields.get("name") or call.name
    return await _submit(call, runner, name, await _first_job(name, runner), fields, again)


async def left_with_an_earlier_text(call: Call, source: JobSource, fields: Mapping[str, Any], again: bool) -> int:
    """If the script was edited since its last run, the number of its jobs that are in flight or have succeeded.

    Raises InputError if that is all of them, since nothing would run, and yet the new script would pass for a success.
    """
    name = fields.get("name") or call.name
    first = await _first_job(name, source)
    if not first or first.job.labels.get(jobs.VERSION) in (None, jobs.version_of(call)):
        return 0
    states = await source.tasks(name) or {name: first.state}
    own = [states.get(job.name or "") for job in preview(call, fields)]
    left = [state for state in own if state in ("queued", "running") or (state == "succeeded" and not again)]
    if len(left) < len(own):
        return len(left)
    if set(left) == {"succeeded"}:
        raise InputError("it has changed since it succeeded; add --again to run it as it is now", file=call.path)
    cure = "cancel that first, or follow it with `asyncrunner resume`"
    raise InputError(f"it has changed, but its scheduler still has the earlier one; {cure}", file=call.path)


async def submit_anew(call: Call, runner: "Runner | Client", fields: Mapping[str, Any]) -> tuple[str, list[JobRecord]]:
    """Submits as sbatch does, as a new job or array, and returns its name too. The caller holds the turn lock."""
    name = await _free_name(call.name, runner)
    return name, await _submit(call, runner, name, None, fields, False)


async def _submit(
    call: Call, runner: "Runner | Client", name: str, known: JobRecord | None, fields: Mapping[str, Any], again: bool
) -> list[JobRecord]:
    """`known` is the first job from when this call was made before."""
    array_id = (known and known.job.env.get(jobs.ARRAY_ID)) or jobs.new_array_id()
    if jobs.is_singleton(call):
        live = await runner.jobs(tool=fields.get("tool") or call.name, state=LIVE_STATES)
        earlier = (each for each in live if not known or each.submitted_at < known.submitted_at)
        others = dict.fromkeys(
            each.job.array or each.name for each in earlier if name not in (each.job.array, each.name)
        )
        fields = {**fields, "after": [*(fields.get("after") or ()), *(f"ended:{other}" for other in others)]}
    try:
        script = await runner.add_script(call.text, **jobs.script_settings(call))
        return await runner.submit_many(
            jobs.jobs_of(call, script, name, array_id, fields), again=again, replace=known is not None
        )
    except InputError as error:
        raise as_sbatch_error(error, call) from None


def as_sbatch_error(error: InputError, call: Call) -> InputError:
    """The error with sbatch's option in place of the job's position and key."""
    keys = [str(key) for key in error.keys if not isinstance(key, int)]
    option = keys[1] if keys[:1] == ["params"] and keys[1:] else jobs.OPTION_OF.get("".join(keys[:1]))
    problem = f"--{option}: {error.problem}" if option else error.problem
    return InputError(problem, file=error.file or call.path, line=error.line)


async def _first_job(name: str, source: JobSource) -> JobRecord | None:
    try:
        return await source.get(next(iter(await source.tasks(name)), name))
    except UnknownJob:
        return None


async def _free_name(name: str, source: JobSource) -> str:
    """The first of NAME, NAME-2, NAME-3 and so on, found in a few look-ups however many there are."""

    def numbered(number: int) -> str:
        return name if number == 1 else f"{name}-{number}"

    async def is_taken(number: int) -> bool:
        return await _first_job(numbered(number), source) is not None

    taken, free = 0, 1
    while await is_taken(free):
        taken, free = free, 2 * free
    while free - taken > 1:
        middle = (taken + free) // 2
        taken, free = (middle, free) if await is_taken(middle) else (taken, middle)
    return numbered(free)
