"""The encoding of internal records: one format version byte, followed by MessagePack."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, Generic, TypeVar

import msgspec

from trailcast.errors import check_format_version

MAX_CHUNK_BYTES = 2**20
_TARGET_CHUNK_BYTES = MAX_CHUNK_BYTES * 3 // 4
"""A large range is divided into parts of this mean size, so that few of them must be encoded a third time."""
T = TypeVar("T")
_encode_msgpack = msgspec.msgpack.Encoder().encode


class VersionedCodec(Generic[T]):
    """Encodes and decodes values of one type, and rejects data with a later format version.

    Args:
        description: Names the data in error messages.
        version: The format version to write, and the latest that can be read.
        value_type: The msgspec type of the values.
        upgrade: The msgspec type of version 1, and the function that converts its values. Without it, earlier
            versions are read as `value_type`.

    >>> codec = VersionedCodec("a list", 1, list[int])
    >>> codec.decode(codec.encode([1, 2]))
    [1, 2]
    """

    def __init__(
        self, description: str, version: int, value_type: Any, upgrade: tuple[Any, Callable[[Any], T]] | None = None
    ) -> None:
        self._description = description
        self._version = version
        self._version_byte = bytes([version])
        self._decode_msgpack = msgspec.msgpack.Decoder(value_type).decode
        self._upgrade = upgrade and (msgspec.msgpack.Decoder(upgrade[0]).decode, upgrade[1])

    def encode(self, value: T) -> bytes:
        return self._version_byte + _encode_msgpack(value)

    def decode(self, data: bytes, start: int = 0) -> T:
        """Decode the value whose version byte is at index `start` of `data`."""
        if data[start] != self._version:
            check_format_version(self._description, data[start], self._version)
            if self._upgrade:
                decode_legacy, convert_legacy = self._upgrade
                return convert_legacy(decode_legacy(memoryview(data)[start + 1 :]))
        return self._decode_msgpack(memoryview(data)[start + 1 :])


def encode_in_chunks(encode_slice: Callable[[slice], bytes], start: int, stop: int) -> Iterator[bytes]:
    """Encode the elements in [`start`, `stop`) as Kafka record values, in order.

    The range is divided until each chunk has at most `MAX_CHUNK_BYTES` bytes or a single element.
    """
    chunk = encode_slice(slice(start, stop))
    if len(chunk) <= MAX_CHUNK_BYTES or stop - start <= 1:
        yield chunk
    else:
        part_count = min(len(chunk) // _TARGET_CHUNK_BYTES + 1, stop - start)
        bounds = [start + (stop - start) * index // part_count for index in range(part_count + 1)]
        for part_start, part_stop in pairwise(bounds):
            yield from encode_in_chunks(encode_slice, part_start, part_stop)
