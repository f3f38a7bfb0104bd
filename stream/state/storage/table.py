"""A write-back cache of decoded state rows, over a store that holds the last checkpoint."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Generic, TypeVar

from trailcast.stream.schema.codec import VersionedCodec
from trailcast.stream.state.storage.rows import ROW_HEADER, Row, RowStore

T = TypeVar("T")
_OBJECT_OVERHEAD_BYTES = 1000
_DECODED_SIZE_FACTOR = 3
"""The approximate ratio of a decoded value's memory to its encoded size."""


class CachedRow(Generic[T]):
    """A decoded row. `stored_offset` is the batch offset that it had when it was loaded.

    A crash during a checkpoint leaves some rows with a `stored_offset` beyond the partition's cursor.
    """

    __slots__ = ("batch_offset", "size_bytes", "stored_offset", "value")

    def __init__(self, value: T | None, stored_offset: int, size_bytes: int) -> None:
        self.value = value
        self.stored_offset = self.batch_offset = stored_offset
        self.size_bytes = size_bytes


class CachedTable(Generic[T]):
    """The rows whose keys start with the one-byte `tag`. Methods take keys without the tag.

    Attributes:
        excess_keys: The rows that were loaded from the store while the cache was full. See `release_excess_rows`.
    """

    def __init__(
        self, store: RowStore, tag: bytes, codec: VersionedCodec[T], get_due_time: Callable[[T], int] | None = None
    ) -> None:
        self.tag = tag
        self._store = store
        self._codec = codec
        self._get_due_time = get_due_time
        self._cache: OrderedDict[bytes, CachedRow[T]] = OrderedDict()
        self._changed_rows: dict[bytes, CachedRow[T]] = {}
        self._encoded_rows: dict[bytes, bytes | None] = {}
        self._taken_rows: dict[bytes, bytes | None] = {}
        self._size_bytes, self._max_bytes = 0, math.inf
        self.excess_keys: list[bytes] = []

    @property
    def changed_rows(self) -> dict[bytes, CachedRow[T]]:
        """The rows that have changed since they were last encoded."""
        return self._changed_rows

    @property
    def change_count(self) -> int:
        """An upper bound on the number of rows that `take_changes` would return."""
        return len(self._changed_rows) + len(self._encoded_rows)

    def read_value(self, key: bytes) -> T | None:
        """Return a row's value without caching it. Changes to the value are not tracked."""
        return (self._cache.get(key) or self._load_row(key)).value

    def cache_row(self, key: bytes) -> CachedRow[T]:
        """Return a row, loading it into the cache if necessary."""
        row = self._cache.get(key)
        if row is None:
            row = self._cache[key] = self._load_row(key)
            self._size_bytes += row.size_bytes
            if self._size_bytes > self._max_bytes and row.batch_offset == row.stored_offset:
                self.excess_keys.append(key)
        return row

    def edit_row(self, key: bytes, batch_offset: int, force: bool = False) -> CachedRow[T] | None:
        """Return a row and mark it as changed by the batch at `batch_offset`.

        Returns None if the stored row already includes that batch, unless `force` is set.
        """
        row = self._cache.get(key) or self.cache_row(key)
        if batch_offset > row.stored_offset:
            row.batch_offset = batch_offset
        elif not force:
            return None
        self._changed_rows[key] = row
        return row

    def iterate_stored_values(self, start_key: bytes = b"") -> Iterator[tuple[bytes, T]]:
        """Yield the keys from `start_key` and their values as of the last checkpoint, in key order."""
        for key, encoded in self._store.iterate_range(self.tag + start_key, bytes([self.tag[0] + 1])):
            yield key[1:], self.decode_row(encoded)

    def read_all_values(self) -> dict[bytes, T]:
        """Return all current values by key, without caching them."""
        encoded_keys = (key[1:] for key in (*self._taken_rows, *self._encoded_rows))
        values: dict[bytes, T | None] = dict(self.iterate_stored_values())
        values |= {key: self.read_value(key) for key in (*encoded_keys, *self._cache)}
        return {key: value for key, value in values.items() if value is not None}

    def encode_row(self, value: T, batch_offset: int) -> bytes:
        due_time = self._get_due_time(value) if self._get_due_time else 0
        return ROW_HEADER.pack(batch_offset, due_time) + self._codec.encode(value)

    def decode_row(self, encoded: bytes) -> T:
        return self._codec.decode(encoded, ROW_HEADER.size)

    def encode_changes(self, max_count: int | None = None) -> None:
        """Encode the first `max_count` changed rows for `take_changes`. A row that changes again is encoded again."""
        self.excess_keys.clear()
        for key, row in list(islice(self._changed_rows.items(), max_count)):
            encoded = None
            if row.value is not None:
                encoded = self.encode_row(row.value, row.batch_offset)
                size_bytes = _estimate_size(encoded)
                self._size_bytes += size_bytes - row.size_bytes
                row.size_bytes = size_bytes
            self._cache.move_to_end(key)
            self._encoded_rows[self.tag + key] = encoded
            del self._changed_rows[key]

    def take_changes(self) -> list[Row]:
        """Return the changed rows, encoded and with tagged keys, and mark them as unchanged."""
        self.encode_changes()
        self._taken_rows, self._encoded_rows = self._encoded_rows, {}
        self._changed_rows.clear()  # A dictionary keeps the slots of deleted keys until it is cleared.
        return list(self._taken_rows.items())

    def release_excess_rows(self, can_encode: Callable[[T], bool] = lambda _: True) -> None:
        """Evict the rows of `excess_keys`, and keep only the encoding of those that have changed.

        Encoding and freeing a row costs far less while it is in the CPU cache than at the next checkpoint. A row that
        is used again before the store has it stays cached, so a scan over all keys does not evict the active ones.
        The caller must hold no reference to a value.
        """
        for key in self.excess_keys:
            row = self._cache[key]
            if key in self._changed_rows:
                if row.value is None or row.batch_offset == row.stored_offset or not can_encode(row.value):
                    continue
                self._encoded_rows[self.tag + key] = self.encode_row(row.value, row.batch_offset)
                del self._changed_rows[key]
            del self._cache[key]
            self._size_bytes -= row.size_bytes
        self.excess_keys.clear()

    def shrink_cache(self, max_bytes: int) -> None:
        """Evict the least recently changed rows. Call it after the store has written the result of `take_changes`."""
        self._taken_rows, self._max_bytes = {}, max_bytes
        self.excess_keys.clear()
        for key in self._changed_rows:
            self._cache.move_to_end(key)
        while self._size_bytes > max_bytes and len(self._cache) > len(self._changed_rows):
            self._size_bytes -= self._cache.popitem(last=False)[1].size_bytes

    def _load_row(self, key: bytes) -> CachedRow[T]:
        tagged_key = self.tag + key
        if encoded := self._encoded_rows.get(tagged_key) or self._taken_rows.get(tagged_key):
            # The row was released, perhaps amid its last batch, whose remaining events it must not skip.
            row = CachedRow(self.decode_row(encoded), ROW_HEADER.unpack_from(encoded)[0] - 1, _estimate_size(encoded))
            row.batch_offset += 1
            return row
        if (encoded := self._store.get(tagged_key)) is None:
            return CachedRow(None, -1, _OBJECT_OVERHEAD_BYTES)
        stored_offset = ROW_HEADER.unpack_from(encoded)[0]
        return CachedRow(self.decode_row(encoded), stored_offset, _estimate_size(encoded))


def _estimate_size(encoded: bytes) -> int:
    return len(encoded) * _DECODED_SIZE_FACTOR + _OBJECT_OVERHEAD_BYTES
