"""Jobs and batches as rows. A placement or a batch is stored once, and attempts refer to it by its key."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import msgspec
import sqlalchemy as sa
from msgspec.structs import astuple, replace

from asyncrunner.model.placement import Placement, ResolvedDestination
from asyncrunner.model.portions import portions
from asyncrunner.model.spec import Job
from asyncrunner.model.state import IN_FLIGHT, STATES, Batch, JobState, Progress, Step
from asyncrunner.store import schema
from asyncrunner.store.statements import rows_with

T = TypeVar("T")

jobs, statuses = schema.jobs.c, schema.statuses.c
# The columns that `Codec.jobs` takes.
WHOLE_JOBS = sa.select(
    jobs.id, jobs.name, jobs.origin, jobs.submitted_at, jobs.body, statuses.state, statuses.step, statuses.body
).join_from(schema.statuses, schema.jobs, statuses.id == jobs.id)

_PROGRESS_FIELDS = len(Progress.__struct_fields__)
_STATES, _STEPS = {str(state): state for state in STATES}, {step.value: step for step in Step}
_decode_spec = msgspec.json.Decoder(Job).decode


def encoder(used: dict[str, Placement]) -> Callable[[object], bytes]:
    """Returns a JSON encoder that writes placements as their keys, and adds them to `used`."""

    def refer(placement: Placement) -> str:
        used[placement.key] = placement
        return placement.key

    def encode(value: object) -> bytes:
        try:
            return usual(value)
        except UnicodeEncodeError:  # as for a folder's name. One job must not fail the whole commit
            return json.dumps(msgspec.to_builtins(value, enc_hook=refer), ensure_ascii=False).encode(errors="replace")

    usual = msgspec.json.Encoder(enc_hook=refer).encode
    return encode


def progress_of(job: JobState) -> Progress:
    """The part of a job that goes in the `statuses` table."""
    progress = Progress(*astuple(job)[:_PROGRESS_FIELDS])
    if job.attempts:
        progress.attempts = tuple([replace(attempt, batch=None) for attempt in job.attempts])
    return progress


class Codec:
    """Decodes rows, and looks up what they refer to."""

    def __init__(self) -> None:
        self._known: WeakValueDictionary[str, Placement] = WeakValueDictionary()

    def decoder(self, kind: type[T], connection: sa.Connection) -> Callable[[bytes], T]:
        at_hand: dict[str, Placement] = {}

        def follow(_: type, key: Any) -> Placement:
            placement = at_hand.get(key) or self._known.get(key)
            if placement is None:
                body = connection.scalar(sa.select(schema.placements.c.body).where(schema.placements.c.key == key))
                placement = Placement(msgspec.json.decode(body or b"", type=ResolvedDestination), key)
                self._known[key] = placement
            at_hand[key] = placement
            return placement

        return msgspec.json.Decoder(kind, dec_hook=follow).decode

    def batches(self, connection: sa.Connection, keys: Iterable[str]) -> dict[str, Batch]:
        decode = self.decoder(Batch, connection)
        return {key: decode(body) for key, body in rows_with(connection, "SELECT key, body FROM batches", "key", keys)}

    def jobs(self, connection: sa.Connection, rows: Iterable[Any]) -> Iterator[JobState]:
        """From rows of WHOLE_JOBS."""
        decode = self.decoder(Progress, connection)
        for some in portions(rows, 500):
            found = [_job(row, decode) for row in some]
            attempts = [attempt for job in found for attempt in job.attempts if attempt.batch_key]
            batches = self.batches(connection, {str(attempt.batch_key) for attempt in attempts})
            for attempt in attempts:
                if batch := batches.get(str(attempt.batch_key)):  # a refused batch may have been pruned
                    attempt.batch, attempt.batch_key = batch, batch.key
            yield from found


def _job(row: Any, decode: Callable[[bytes], Progress]) -> JobState:
    number, name, origin, submitted_at, body, state, step, progress = row
    spec = _decode_spec(body)
    if state not in _STATES or step not in _STEPS:
        raise msgspec.DecodeError(f"job {number} has an unknown state or step")
    return JobState(
        *astuple(decode(progress)),
        id=number,
        name=name,
        tool=spec.tool,
        array=spec.array,
        spec_or_json=spec,
        origin=sys.intern(origin),
        submitted_at=submitted_at,
        state=_STATES[state],
        step=_STEPS[step],
        counted_state=_STATES[state],
        counted_tool=spec.tool,
    )


def sharing(jobs: Iterable[JobState]) -> Iterator[JobState]:
    """Makes the jobs share equal values, as they did before they were stored, to save memory."""
    seen: dict[Any, Any] = {}

    def shared(value: T) -> T:
        first: T = seen.setdefault((type(value), value), value)
        return first

    for job in jobs:
        job.tool = job.counted_tool = shared(job.tool)
        job.array = shared(job.array)
        job.plan, job.submitted_at = shared(job.plan), shared(job.submitted_at)
        if job.step in IN_FLIGHT:
            job.pack_spec()
        for each in job.attempts:
            each.request, each.sized_by, each.node = shared(each.request), shared(each.sized_by), shared(each.node)
            each.queued_at, each.started_at = shared(each.queued_at), shared(each.started_at)
        yield job
