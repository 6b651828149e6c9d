"""Jobs and batches as JSON. A placement is stored once, and referred to by its key."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import msgspec
import sqlalchemy as sa
from msgspec.structs import force_setattr

from asyncrunner.model.placement import Placement, ResolvedDestination
from asyncrunner.model.spec import EMPTY
from asyncrunner.model.state import JobState
from asyncrunner.store import schema

T = TypeVar("T")


def encoder(used: dict[str, Placement]) -> Callable[[object], bytes]:
    """It notes in `used` the placements that it refers to."""

    def refer(placement: Placement) -> str:
        used[placement.key] = placement
        return placement.key

    def encode(value: object) -> bytes:
        try:
            return usual(value)
        except UnicodeEncodeError:  # as from a folder's name. One job must not keep all others from being stored
            return json.dumps(msgspec.to_builtins(value, enc_hook=refer), ensure_ascii=False).encode(errors="replace")

    usual = msgspec.json.Encoder(enc_hook=refer).encode
    return encode


class Codec:
    def __init__(self) -> None:
        self._known: WeakValueDictionary[str, Placement] = WeakValueDictionary()

    def decoder(self, kind: type[T], connection: sa.Connection) -> Callable[[bytes], T]:
        at_hand: dict[str, Placement] = {}

        def follow(_: type, key: Any) -> Placement:
            if (placement := at_hand.get(key) or self._known.get(key)) is None:
                body = connection.scalar(sa.select(schema.placements.c.body).where(schema.placements.c.key == key))
                placement = self._known[key] = Placement(
                    msgspec.json.decode(body or b"", type=ResolvedDestination), key
                )
            at_hand[key] = placement
            return placement

        return msgspec.json.Decoder(kind, dec_hook=follow).decode


def sharing(jobs: Iterable[JobState]) -> Iterator[JobState]:
    """With one copy of what is equal, as they had before they were stored. It halves their memory."""
    seen: dict[Any, Any] = {}
    for job in jobs:
        spec = job.spec
        job.origin = sys.intern(job.origin)
        force_setattr(spec, "tool", seen.setdefault(spec.tool, spec.tool))
        for key, empty in EMPTY.items():
            force_setattr(spec, key, getattr(spec, key) or empty)
        if isinstance(spec.command, list):
            spec.command[:] = map(seen.setdefault, spec.command, spec.command)
        if spec.name == job.name:
            job.name = spec.name
        for each in job.attempts:
            each.request, each.files = (
                seen.setdefault(each.request, each.request),
                seen.setdefault(each.files, each.files),
            )
            each.batch, each.sized_by = (
                seen.setdefault(each.batch, each.batch),
                seen.setdefault(each.sized_by, each.sized_by),
            )
            each.node = seen.setdefault(each.node, each.node)
        yield job
