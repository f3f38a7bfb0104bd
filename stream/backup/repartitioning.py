"""Rebuilding a backup's state for any number of partitions, with the code that workers use for an import."""

from collections.abc import Iterator
from pathlib import Path

from trailcast.stream.backup.directory import Backup
from trailcast.stream.backup.frames import append_frames, read_frames
from trailcast.stream.backup.temporary_store import load_rows, open_temporary_store, split_rows
from trailcast.stream.schema.event_batches import EVENT_BATCH_CODEC, EventBatch, ImportedUser, TrailHold
from trailcast.stream.settings import Settings
from trailcast.stream.state.effects import Effects
from trailcast.stream.state.partition import Partition
from trailcast.stream.state.routing import route_entries
from trailcast.stream.state.state_export import iterate_state_entries
from trailcast.stream.state.storage.rocksdb_store import RocksDbStore
from trailcast.stream.state.storage.rows import Row
from trailcast.stream.state.users.user_table import ARCHIVE_TAG, USER_TAG

_CACHE_BYTES = 2**26
_BATCH_BYTES = 2**23
"""Each batch edits and encodes every POI row that its users have visited, so large batches are cheaper."""
_USER_OVERHEAD_BYTES = 500


class Repartitioner:
    """Distributes the state of `backup` over the partitions of `settings`, through files in `work_directory`.

    Only one partition is open at a time. With `retrain`, the users' histories also become training records.
    Users' rows are streamed: RocksDB holds only the rows that are looked up by key.
    """

    def __init__(self, backup: Backup, settings: Settings, work_directory: Path, retrain: bool) -> None:
        self._settings, self._work_directory = settings, work_directory
        self._unrouted_keys: set[bytes] = set()
        """The erased users of version 1. Each partition gets their rows, so a key may be imported more than once."""
        partition_count = settings.windows.partitions
        for index in range(partition_count):
            # Until a worker takes over, no day may close: its trail would not be sent.
            self._append_batch(index, EventBatch([TrailHold(is_held=True, is_restore=True)]))
        for source_index in range(backup.manifest.partition_count):
            with open_temporary_store(work_directory) as store:
                load_rows(store, (row for row in backup.read_rows(source_index) if row[0][:1] != USER_TAG))
                user_rows = (row for row in backup.read_rows(source_index) if row[0][:1] == USER_TAG)
                entries = iterate_state_entries(store, settings, is_restore=True, retrain=retrain, user_rows=user_rows)
                for index, batch in route_entries(entries, partition_count):
                    self._append_batch(index, batch)

    def build_partition(self, index: int, time_ms: int) -> Iterator[tuple[list[Row], Effects]]:
        """Yield the rows of partition `index` at stream time `time_ms`, and the effects of building them.

        A row replaces any earlier one with the same key.
        """
        with open_temporary_store(self._work_directory) as store:
            partition = Partition(index, store, self._settings)
            for batch_offset, batch in enumerate(self._read_large_batches(index)):
                partition.apply_batch(batch, batch_offset, time_ms)
                yield self._take_user_rows(partition, store), partition.take_effects()
            for rows in split_rows(store.iterate_rows()):
                yield rows, Effects()

    def iterate_user_ids(self, index: int) -> Iterator[str]:
        """Yield the ids of the users of partition `index` that are neither erased nor merged into another."""
        return map(bytes.decode, read_frames(self._work_directory / f"users-{index}"))

    def _read_large_batches(self, index: int) -> Iterator[EventBatch]:
        batch, size_bytes = EventBatch(), 0
        for encoded in read_frames(self._work_directory / f"batches-{index}"):
            batch.events += (entries := EVENT_BATCH_CODEC.decode(encoded).events)
            size_bytes += len(encoded) + len(entries) * _USER_OVERHEAD_BYTES
            if size_bytes > _BATCH_BYTES:
                yield batch
                batch, size_bytes = EventBatch(), 0
        yield batch

    def _take_user_rows(self, partition: Partition, store: RocksDbStore) -> list[Row]:
        """Return the changed rows that the partition will not read again, and write the others to `store`."""
        rows = dict(partition.take_changes().get_rows())
        user_keys = [key for key in rows if key[:1] in (USER_TAG, ARCHIVE_TAG) and key[1:] not in self._unrouted_keys]
        user_rows: list[Row] = [(key, row) for key in user_keys if (row := rows.pop(key))]
        store.write_rows(list(rows.items()), store.position)
        partition.shrink_cache(_CACHE_BYTES)
        return user_rows

    def _append_batch(self, index: int, batch: EventBatch) -> None:
        users = [entry for entry in batch.events if type(entry) is ImportedUser]
        self._unrouted_keys.update(entry.address.key for entry in users if entry.address.routing_hash is None)
        append_frames(self._work_directory / f"users-{index}", (entry.user.encode() for entry in users if entry.user))
        append_frames(self._work_directory / f"batches-{index}", [EVENT_BATCH_CODEC.encode(batch)])
