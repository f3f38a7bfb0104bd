"""One partition's rows in RocksDB, with an index by due time."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from rocksdict import (
    BlockBasedOptions,
    Cache,
    DBCompactionStyle,
    DBCompressionType,
    Options,
    Rdict,
    ReadOptions,
    WriteBatch,
)

from trailcast.stream.schema.codec import VersionedCodec
from trailcast.stream.state.storage.rows import ROW_HEADER, USER_TAG, Row

METADATA_KEY = b"o"
# Keys from `_LOCAL_PREFIX` upward are local to the store, and are not written to the changelog.
_LOCAL_PREFIX, _STALE_PREFIX, _DUE_PREFIX = b"\xfd", b"\xfe", b"\xff"
_TOPIC_ID_KEY, _GAP_KEY = _LOCAL_PREFIX + b"changelog", _LOCAL_PREFIX + b"gap"
_EPOCH_KEY = _LOCAL_PREFIX + b"epoch"
_DUE_TIME_SLICE = slice(8, ROW_HEADER.size)
_NO_DUE_TIME = bytes(8)


class ChangelogMetadata(msgspec.Struct):
    """The row that links a partition's state to specific Kafka topics.

    Attributes:
        topic_ids: Kafka's ids of the topics from which the state was built.
        complete_from_offset: The changelog contains every row at or after this offset.
        base_offset: Added to an event batch's Kafka offset to give the logical offset that rows store. Logical offsets
            keep increasing when the topic is recreated.
        resume_offset: Event batches below this logical offset are lost, and are skipped.
    """

    topic_ids: dict[str, str] = msgspec.field(name="topics")
    complete_from_offset: int = msgspec.field(name="whole_from", default=0)
    base_offset: int = msgspec.field(name="base", default=0)
    resume_offset: int = msgspec.field(name="resume", default=0)

    def encode_row(self) -> Row:
        return METADATA_KEY, ROW_HEADER.pack(0, 0) + _METADATA_FORMAT.encode(self)


_METADATA_FORMAT: VersionedCodec[ChangelogMetadata] = VersionedCodec("a partition's state", 1, ChangelogMetadata)


def open_database(path: Path) -> Rdict:
    """Open or create a database in raw mode, where keys and values are bytes.

    Rows are mostly hashes, so compression is off. They are rewritten in full, which suits universal compaction.
    """
    options, table_options = Options(raw_mode=True), BlockBasedOptions()
    table_options.set_bloom_filter(10, block_based=False)
    table_options.set_block_cache(Cache(2**23))
    options.set_block_based_table_factory(table_options)
    options.set_compression_type(DBCompressionType.none())
    options.set_compaction_style(DBCompactionStyle.universal())
    options.set_write_buffer_size(2**24)
    options.set_max_open_files(256)
    options.create_if_missing(True)
    return Rdict(str(path), options)


def _is_older(value: bytes | None, other_value: bytes | None) -> bool:
    return bool(value and other_value and ROW_HEADER.unpack_from(value)[0] < ROW_HEADER.unpack_from(other_value)[0])


class RocksDbStore:
    """The local copy of one changelog partition.

    Args:
        database: A database from `open_database`.
        position_key: The key under which `position` is stored.
        changelog_topic_id: Kafka's current id of the changelog topic.

    Attributes:
        position: The last changelog offset applied, or -1.
        writer_epoch: The highest epoch of any worker that has written the changelog up to `position`.
        stale_keys: The keys whose last changelog record is a stale writer's, and must be overwritten.
        has_other_topic_id: Whether the rows came from a deleted topic of the same name, and have not yet been written
            to the current one.
    """

    def __init__(self, database: Rdict, position_key: bytes, changelog_topic_id: str) -> None:
        self._database: Any = database
        self._position_key, self._topic_id = position_key, changelog_topic_id.encode()
        self._due_scan_start = _DUE_PREFIX
        self.position = int(database.get(position_key) or -1)
        self.writer_epoch = int(database.get(_EPOCH_KEY) or 0)
        self.stale_keys = {key[1:] for key, _ in self._scan_range(_STALE_PREFIX, _DUE_PREFIX)}
        self.has_other_topic_id = database.get(_TOPIC_ID_KEY) != self._topic_id
        if self.has_other_topic_id:
            self._reset_position()

    @property
    def metadata(self) -> ChangelogMetadata | None:
        row = self.get(METADATA_KEY)
        return _METADATA_FORMAT.decode(row, ROW_HEADER.size) if row else None

    @property
    def is_complete(self) -> bool:
        """Whether the store has every row. Valid once the changelog has been read to its end."""
        metadata = self.metadata
        return metadata is not None and int(self._database.get(_GAP_KEY) or 0) <= metadata.complete_from_offset

    def record_gap(self, changelog_start: int) -> None:
        """Record that the changelog starts at `changelog_start`, and that the preceding offset was never applied."""
        self._database.put(_GAP_KEY, b"%d" % changelog_start)
        self.position = max(self.position, changelog_start - 1)

    def mark_synchronized(self) -> None:
        """Record that the current changelog topic contains all rows of this store."""
        self._database.put(_TOPIC_ID_KEY, self._topic_id)
        self.has_other_topic_id = False

    def iterate_rows(self) -> Iterator[Row]:
        """Yield every row, from a snapshot taken when iteration starts."""
        return self.iterate_range(b"", _LOCAL_PREFIX)

    def iterate_range(self, start_key: bytes, stop_key: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Yield the rows with `start_key <= key < stop_key`, in key order."""
        return (row for row in self._scan_range(start_key, stop_key) if row[0] != self._position_key)

    def get(self, key: bytes) -> bytes | None:
        return self._database.get(key)

    def get_due_keys(self, stream_time_ms: int, limit: int) -> list[bytes]:
        """Return up to `limit` keys of the rows that are due at or before `stream_time_ms`, earliest first."""
        keys: list[bytes] = []
        scan_end = _DUE_PREFIX + (stream_time_ms + 1).to_bytes(8)
        # Starting at the previous scan's first entry avoids iterating over the tombstones before it.
        for index_key, _ in self._scan_range(self._due_scan_start, scan_end):
            if len(keys) == limit:
                break
            if not keys:
                self._due_scan_start = index_key
            keys.append(index_key[len(scan_end) :])
        if not keys:
            self._due_scan_start = scan_end
        return keys

    def replay_rows(self, records: Iterable[tuple[bytes, bytes | None, int | None]], position: int) -> None:
        """Atomically apply changelog records, each a key, a value and its writer's epoch, up to offset `position`.

        A worker that was paused past its session timeout can write after its successor. Its records are ignored.
        Those of version 1 have no epoch, so of two values for a key, the one with the higher batch offset is kept.
        """
        records = list(records)
        stored_values = self._read_values(list({record[0] for record in records}))
        new_values, stale_keys = dict(stored_values), set(self.stale_keys)
        for key, value, epoch in records:
            if epoch is not None and epoch > self.writer_epoch:
                self.writer_epoch = epoch
            if (epoch is not None and epoch < self.writer_epoch) or _is_older(value, new_values[key]):
                stale_keys.add(key)
            else:
                new_values[key] = value
                stale_keys.discard(key)
        self._write_values(new_values, stored_values, stale_keys, position)

    def write_rows(self, rows: Sequence[Row], position: int) -> None:
        """Atomically apply `rows`, which this process has appended to the changelog up to offset `position`."""
        new_values = dict(rows)
        stored_values = self._read_values([key for key in new_values if key.startswith(USER_TAG)])
        self._write_values(new_values, stored_values, self.stale_keys.difference(new_values), position)

    def compact_files(self) -> None:
        """Rewrite the database files, so that no overwritten or deleted value remains on disk."""
        self._database.flush()
        self._database.compact_range(None, None)

    def _read_values(self, keys: list[bytes]) -> dict[bytes, bytes | None]:
        return dict(zip(keys, self._database.get(keys), strict=True))

    def _write_values(
        self,
        new_values: dict[bytes, bytes | None],
        stored_values: dict[bytes, bytes | None],
        stale_keys: set[bytes],
        position: int,
    ) -> None:
        """`stored_values` holds the previous value of at least each user row, since only those have a due time."""
        batch = WriteBatch(raw_mode=True)
        for key in stale_keys - self.stale_keys:
            batch.put(_STALE_PREFIX + key, b"")
        for key in self.stale_keys - stale_keys:
            batch.delete(_STALE_PREFIX + key)
        for key, value in new_values.items():
            if value:
                batch.put(key, value)
            else:
                batch.delete(key)
        for key, stored_value in stored_values.items():
            old_due_time = stored_value[_DUE_TIME_SLICE] if stored_value else _NO_DUE_TIME
            new_due_time = value[_DUE_TIME_SLICE] if (value := new_values[key]) else _NO_DUE_TIME
            if old_due_time != new_due_time:
                if old_due_time != _NO_DUE_TIME:
                    batch.delete(_DUE_PREFIX + old_due_time + key)
                if new_due_time != _NO_DUE_TIME:
                    batch.put(index_key := _DUE_PREFIX + new_due_time + key, b"")
                    if index_key < self._due_scan_start:
                        self._due_scan_start = index_key
        batch.put(self._position_key, b"%d" % position)
        batch.put(_EPOCH_KEY, b"%d" % self.writer_epoch)
        self._database.write(batch)
        self.position, self.stale_keys = position, stale_keys

    def _reset_position(self) -> None:
        """Prepare to read a new changelog topic from its start. The rows are kept only if they are complete."""
        batch, self.position = WriteBatch(raw_mode=True), -1
        self.writer_epoch = 0
        batch.delete(_EPOCH_KEY)
        batch.delete(_GAP_KEY)
        batch.delete(self._position_key)
        if not self.is_complete:
            if any(self.iterate_rows()):
                batch.delete_range(b"", _DUE_PREFIX * 2)
            batch.put(_TOPIC_ID_KEY, self._topic_id)
            self.has_other_topic_id, self.stale_keys = False, set()
        self._database.write(batch)

    def _scan_range(self, start_key: bytes, end_key: bytes) -> Iterator[tuple[bytes, bytes]]:
        """Yield the entries in [start_key, end_key). Raises at a corrupt block, where rocksdict's iterators stop."""
        options = ReadOptions()
        options.set_iterate_upper_bound(end_key)  # Otherwise the iterator skips all deleted entries after the range.
        iterator = self._database.iter(options)
        iterator.seek(start_key)
        while iterator.valid():
            yield iterator.key(), iterator.value()
            iterator.next()
        iterator.status()
