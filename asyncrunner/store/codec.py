"""Jobs and batches as JSON. A placement is stored once, and referred to by its key."""

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import msgspec
import sqlalchemy as sa

from asyncrunner.model.placement import Placement, Terms
from asyncrunner.store import schema

T = TypeVar("T")


class Codec:
    def __init__(self) -> None:
        self._known: WeakValueDictionary[str, Placement] = WeakValueDictionary()

    def encoder(self, note_use: Callable[[Placement], None]) -> Callable[[object], bytes]:
        def refer(placement: Placement) -> str:
            note_use(self._known.setdefault(placement.key, placement))
            return placement.key

        return msgspec.json.Encoder(enc_hook=refer).encode

    def decoder(self, kind: type[T], connection: sa.Connection) -> Callable[[bytes], T]:
        def follow(_: type, key: Any) -> Placement:
            if (placement := self._known.get(key)) is None:
                body = connection.scalar(sa.select(schema.placements.c.body).where(schema.placements.c.key == key))
                placement = self._known[key] = Placement(msgspec.json.decode(body or b"", type=Terms), key)
            return placement

        return msgspec.json.Decoder(kind, dec_hook=follow).decode
