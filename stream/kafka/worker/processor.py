"""Applying event batches to a worker's assigned partitions, and checkpointing them."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from trailcast.stream import metrics
from trailcast.stream.kafka.client.batch_producer import BatchProducer
from trailcast.stream.kafka.client.writer_epoch import build_epoch_headers, get_writer_epoch
from trailcast.stream.kafka.offset_range import OffsetRange
from trailcast.stream.kafka.worker.assigned_partition import AssignedPartition
from trailcast.stream.kafka.worker.changelog import Changelog
from trailcast.stream.kafka.worker.checkpointer import Checkpointer
from trailcast.stream.kafka.worker.effect_sender import EffectSender, is_lagging
from trailcast.stream.schema.event_batches import EVENT_BATCH_CODEC, EventBatch, RefreshRequest, get_partition_index
from trailcast.stream.serving.recommender import Recommender
from trailcast.stream.settings import Settings
from trailcast.stream.state.partition import Partition
from trailcast.stream.state.storage.rocksdb_store import RocksDbStore

_MAX_PENDING_REQUESTS = 1024
"""Each request holds a copy of a history, so a large fetch is ranked in parts."""
_SLOW_CHECKPOINT_SECONDS = 0.5
_BACKLOG_SECONDS = 0.25
"""While batches have waited this long, checkpoints do not pause for recommendations."""
_CHANGED_USER_BYTES = 8000
"""The approximate memory per changed user during a checkpoint: the objects, the old and new rows, and a trail."""
_MIN_PURGE_SECONDS = 3600


class Worker:
    """A snapshot is taken between two batches, and committed while later ones are applied.

    A change of assignment waits for both.
    """

    def __init__(
        self, settings: Settings, producer: BatchProducer, changelog: Changelog, recommender: Recommender | None
    ) -> None:
        self.assigned: dict[int, AssignedPartition] = {}
        self.writer_epoch = 0
        """Identifies the current assignment in each record that this worker writes."""
        self.backfill_checkpointed = asyncio.Event()
        """Set when intake is waiting for the checkpointed offsets in order to send more backfill."""
        self._settings = settings
        self._topics = settings.kafka.topic_names
        self._producer = producer
        self._changelog = changelog
        self._recommender = recommender
        self._checkpointer = Checkpointer(settings, producer, changelog)
        self._effect_sender = EffectSender(settings, self._checkpointer, recommender)
        self._commit_lock, self._apply_lock = asyncio.Lock(), asyncio.Lock()  # Acquired in this order.
        self._commit_started_at = math.inf

    @property
    def _partition_cache_bytes(self) -> int:
        return self._settings.service.cache_mb * 2**20 // max(len(self.assigned), 1)

    def get_partition(self, partition_index: int) -> Partition | None:
        """Return a partition for queries, or None unless it is assigned and has caught up."""
        assigned = self.assigned.get(partition_index)
        return assigned.partition if assigned and assigned.next_batch_offset >= assigned.catch_up_offset else None

    async def assign_partitions(self, stores: dict[int, RocksDbStore], offset_ranges: dict[int, OffsetRange]) -> None:
        async with self._commit_lock, self._apply_lock:
            # The clock keeps epochs increasing even if the changelog has been lost.
            previous_epoch = max((store.writer_epoch for store in stores.values()), default=0)
            self.writer_epoch = max(previous_epoch + 1, self.writer_epoch + 1, time.time_ns() // 1_000_000)
            self._producer.headers = build_epoch_headers(self.writer_epoch)
            for store in stores.values():
                store.writer_epoch = self.writer_epoch
            self.assigned = {
                index: await self._open_partition(index, store, offset_ranges[index]) for index, store in stores.items()
            }

    def replay_changelog(self, store: RocksDbStore, records: list[Any]) -> None:
        rows = ((record.key, record.value, get_writer_epoch(record.headers)) for record in records)
        store.replay_rows(rows, records[-1].offset)

    async def repair_poi_rows(self, partition_index: int, keys: Iterable[bytes]) -> None:
        """Overwrite the rows that a stale worker has published, before compaction makes them the only values."""
        async with self._commit_lock:
            if assigned := self.assigned.get(partition_index):
                rows = [(key, assigned.store.get(key)) for key in keys]
                await self._producer.send_records(self._topics.pois, partition_index, rows)

    async def repair_changelogs(self, offset_ranges: dict[int, OffsetRange]) -> None:
        """Rewrite each truncated changelog partition from its local store."""
        async with self._commit_lock:
            for index, offset_range in offset_ranges.items():
                if not (assigned := self.assigned.get(index)):
                    continue
                metadata = assigned.store.metadata
                if metadata and offset_range.changelog_start > metadata.complete_from_offset:
                    await self._changelog.rewrite_changelog(index, assigned.store, metadata)

    async def revoke_partitions(self) -> None:
        """Checkpoint all partitions while they are still assigned, and then release them."""
        async with self._commit_lock, self._apply_lock:
            for assigned in self.assigned.values():
                snapshot = assigned.take_snapshot()
                await self._checkpointer.commit_snapshot(assigned, snapshot, self._partition_cache_bytes)
            self.assigned = {}

    async def process_batches(self, records_by_partition: dict[int, list[Any]]) -> dict[int, int]:
        """Apply one fetch of Kafka records. Returns the offset to seek to for each partition that has a gap."""
        if time.monotonic() > self._commit_started_at + _SLOW_CHECKPOINT_SECONDS:
            async with self._commit_lock:  # Backpressure: changes must not accumulate behind a stalled commit.
                pass
        seek_offsets, backfilled_indexes, arrivals = {}, set(), []
        async with self._apply_lock:
            oldest_ms = min(records[0].timestamp for records in records_by_partition.values())
            self._checkpointer.has_backlog = time.time() - oldest_ms / 1000 > _BACKLOG_SECONDS
            for index, records in records_by_partition.items():
                if not (assigned := self.assigned.get(index)):
                    continue
                if records[0].offset > assigned.next_batch_offset:
                    seek_offsets[index] = assigned.next_batch_offset
                    continue
                arrival_time = records[0].timestamp / 1000
                if await self._apply_records(assigned, records, arrival_time):
                    backfilled_indexes.add(index)
                arrivals.append((assigned, arrival_time))
            await self._effect_sender.send_effects(arrivals)
        # Under lag the checkpoint timer runs only every few fetches, which would let the changes exceed the cache.
        for index, assigned in list(self.assigned.items()):
            is_cache_full = assigned.partition.changed_user_count * _CHANGED_USER_BYTES > self._partition_cache_bytes
            if is_cache_full or index in backfilled_indexes:
                await self.checkpoint_partition(index)
        if backfilled_indexes:
            self.backfill_checkpointed.set()
        return seek_offsets

    async def checkpoint_partition(self, partition_index: int) -> None:
        """Sweep and checkpoint a partition, if it is assigned."""
        async with self._commit_lock:
            if not (assigned := self.assigned.get(partition_index)):
                return
            with metrics.CHECKPOINT_DURATION.time():
                await self._checkpointer.encode_changes(assigned.partition)
                async with self._apply_lock:
                    if assigned.partition.sweep_due_users(self._recommender.catalog if self._recommender else None):
                        await self._effect_sender.send_effects([(assigned, time.time())])
                    snapshot, self._commit_started_at = assigned.take_snapshot(), time.monotonic()
                await self._checkpointer.commit_snapshot(assigned, snapshot, self._partition_cache_bytes)
                self._commit_started_at = math.inf

    async def purge_erased_data(self) -> None:
        """Compact erased users' old values out of RocksDB, and enable Kafka to do the same."""
        for index in list(self.assigned):
            async with self._apply_lock:
                if (assigned := self.assigned.get(index)) and self._has_recent_erasure(assigned.partition):
                    # Kafka compacts only segments that a later record has closed. No user or POI has the empty key.
                    await self._producer.send_records(self._topics.pois, index, [(b"", None)])
                    for output_index in await self.list_recommendation_partitions([index]):
                        await self._producer.send_records(self._topics.recommendations, output_index, [(b"", None)])
            if (assigned := self.assigned.get(index)) and assigned.needs_compaction:
                assigned.needs_compaction = False
                await self.checkpoint_partition(index)
                await asyncio.to_thread(assigned.store.compact_files)

    async def request_refresh(self, producer: BatchProducer) -> None:
        """Before an unclean exit, ask the next owner to resend the recommendations that this worker sent last.

        They may have reached Kafka after the next owner's newer ones.
        """
        user_ids = [user_id for assigned in self.assigned.values() for user_id in assigned.uncommitted_users]
        await self.send_refresh_requests(producer, user_ids)

    async def send_refresh_requests(self, producer: BatchProducer, user_ids: Iterable[str]) -> None:
        """Make each user's owner send their current recommendation, or a tombstone if it has no such user."""
        batches: dict[int, EventBatch] = defaultdict(EventBatch)
        for user_id in user_ids:
            if (index := get_partition_index(user_id, self._settings.windows.partitions)) in self.assigned:
                batches[index].events.append(RefreshRequest(user_id))
        for index, batch in batches.items():
            chunks = [(None, chunk) for chunk in batch.encode_chunks()]
            await producer.send_records(self._topics.event_batches, index, chunks)
        await producer.wait_for_acks()

    async def list_recommendation_partitions(self, partition_indexes: Iterable[int]) -> set[int]:
        """Return the partitions of the recommendations topic that may hold the users of `partition_indexes`."""
        all_indexes = await self._producer.producer.partitions_for(self._topics.recommendations)
        return set(partition_indexes if len(all_indexes) == self._settings.windows.partitions else all_indexes)

    async def _apply_records(self, assigned: AssignedPartition, records: list[Any], arrival_time: float) -> bool:
        """Apply the batches in `records` that follow the cursor, and return whether any came from the backfill."""
        partition, has_backfill = assigned.partition, False
        for record in records:
            if (batch_offset := record.offset + assigned.base_offset) <= partition.cursor.offset:
                continue
            if partition.request_count >= _MAX_PENDING_REQUESTS and not is_lagging(arrival_time):
                await self._effect_sender.send_effects([(assigned, arrival_time)])
            batch = EVENT_BATCH_CODEC.decode(record.value)
            partition.apply_batch(batch, batch_offset, record.timestamp, assigned.encode_trails)
            assigned.encode_trails()
            has_backfill |= bool(batch.source and batch.source.topic == self._topics.backfill)
        return has_backfill

    def _has_recent_erasure(self, partition: Partition) -> bool:
        """Return whether Kafka may still hold data of a user that `partition` erased."""
        purge_seconds = max(4 * self._settings.kafka.retention, _MIN_PURGE_SECONDS)
        return partition.cursor.stream_time < partition.cursor.erased_at + purge_seconds * 1000

    async def _open_partition(self, index: int, store: RocksDbStore, offset_range: OffsetRange) -> AssignedPartition:
        Partition(index, store, self._settings)  # Rejects a state with a newer format before the repair writes to it.
        metadata = await self._changelog.repair_changelog(index, store, offset_range)
        partition = Partition(index, store, self._settings)
        if metadata.resume_offset > partition.cursor.offset + 1:
            partition.apply_batch(EventBatch(), metadata.resume_offset - 1, 0)
        return AssignedPartition(
            partition=partition,
            store=store,
            base_offset=metadata.base_offset,
            checkpoint_offset=partition.cursor.offset - metadata.base_offset,
            catch_up_offset=offset_range.batch_end,
        )
