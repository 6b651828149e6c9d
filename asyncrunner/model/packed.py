"""Holding a million jobs, or rows about them, in a few tens of megabytes."""

import zlib
from collections.abc import Iterator
from typing import Generic, TypeVar

import msgspec

T = TypeVar("T")

_SLICE_BYTES = 64 * 1024
_encode_into = msgspec.json.Encoder().encode_into


class PackedList(Generic[T]):
    """Items kept as compressed JSON, and unpacked a slice at a time whenever they are iterated."""

    def __init__(self, kind: type[T]) -> None:
        self._decode = msgspec.json.Decoder(kind).decode_lines
        self._slices: list[bytes] = []
        self._last_slice = bytearray()

    def append(self, item: T) -> None:
        _encode_into(item, self._last_slice, -1)
        self._last_slice += b"\n"
        if len(self._last_slice) > _SLICE_BYTES:
            self._slices.append(zlib.compress(self._last_slice, 1))
            self._last_slice.clear()

    def __iter__(self) -> Iterator[T]:
        for packed in self._slices:
            yield from self._decode(zlib.decompress(packed))
        yield from self._decode(self._last_slice)
