"""Committing a partition's snapshot to the output topics, the changelog and RocksDB."""

import asyncio
import logging

from trailcast.stream import metrics
from trailcast.stream.kafka.client.batch_producer import BatchProducer
from trailcast.stream.kafka.worker.assigned_partition import AssignedPartition, OutputBuffer, Snapshot
from trailcast.stream.kafka.worker.changelog import Changelog
from trailcast.stream.schema.codec import encode_in_chunks
from trailcast.stream.schema.outputs import encode_json
from trailcast.stream.schema.training_records import TRAINING_RECORDS_FORMAT, TrainingRecord, group_by_shard
from trailcast.stream.settings import Settings
from trailcast.stream.state.partition import CURSOR_KEY, Partition
from trailcast.stream.state.record_counts import LOST_OUTCOME
from trailcast.stream.state.storage.rows import Row

log = logging.getLogger(__name__)
SLICE_ROW_COUNT = 64
"""Encoding or storing this many rows blocks the event loop for about 2 ms."""
_SLICE_PAUSE_SECONDS = 0.001
"""The consumer's thread needs the GIL several times to deliver a fetch, for which a bare yield is too short."""


class Checkpointer:
    """Defines the commit order. The caller must encode and commit one snapshot at a time.

    Attributes:
        has_backlog: Whether batches are waiting for the worker. The caller keeps it up to date.
    """

    def __init__(self, settings: Settings, producer: BatchProducer, changelog: Changelog) -> None:
        self.has_backlog = False
        self._topics = settings.kafka.topic_names
        self._shard_count = settings.rounds.shards
        self._has_foreign_outputs = bool(settings.kafka.output_prefix)
        self._producer = producer
        self._changelog = changelog

    async def encode_changes(self, partition: Partition) -> None:
        """Encode most of the changed rows in slices, so that the snapshot delays recommendations only briefly."""
        for _ in range(partition.unencoded_row_count // SLICE_ROW_COUNT):
            if self.has_backlog:  # The next fetch would change many of the rows again.
                return
            partition.encode_changes(SLICE_ROW_COUNT)
            await asyncio.sleep(_SLICE_PAUSE_SECONDS)

    async def commit_snapshot(self, assigned: AssignedPartition, snapshot: Snapshot, max_cache_bytes: int) -> None:
        """Make `snapshot` durable.

        A crash between any two steps loses nothing, because recovery reapplies the batches after the stored cursor.
        """
        partition, store = assigned.partition, assigned.store
        rows = [(key, store.get(key)) for key in store.stale_keys] + snapshot.changes.get_rows()
        if not rows:
            return
        if not snapshot.changes.cursor_rows and (cursor := store.get(CURSOR_KEY)):
            rows.append((CURSOR_KEY, cursor))  # Recovery waits for the last record, which must survive compaction.
        # 1. Send the outputs. Reapplying a batch resends the same trails, but a stored state resends nothing.
        await self._send_outputs(partition.index, snapshot)
        _record_metrics(partition, snapshot.outputs)
        await self._producer.wait_for_acks()
        # 2. Append the rows to the changelog, the cursor last. A row that is ahead of the cursor skips the batches
        #    that it includes. If the offsets reveal another writer, the process exits; recovery keeps the newer rows.
        await self._changelog.append_rows(partition.index, store.position, rows)
        # 3. Write the rows to RocksDB, which therefore never holds a row that the changelog lacks. Any prefix of
        #    them is a consistent state, and the cache holds them all, so batches may be applied between two slices.
        slice_size = len(rows) if self.has_backlog else SLICE_ROW_COUNT
        for start in range(0, len(rows), slice_size):
            if start:
                await asyncio.sleep(_SLICE_PAUSE_SECONDS)
            row_slice = rows[start : start + slice_size]
            store.write_rows(row_slice, store.position + len(row_slice))
        # 4. Advance the committed offset, and evict cached rows, which the store can now provide.
        assigned.mark_committed(snapshot)
        partition.shrink_cache(max_cache_bytes)

    async def send_user_records(self, topic: str, partition_index: int, records: list[Row]) -> None:
        """Send records that are keyed by user. Another deployment's output topic may have any partition count."""
        if self._has_foreign_outputs:
            await self._producer.send_keyed_records(topic, records)
        else:
            await self._producer.send_records(topic, partition_index, records)

    async def _send_outputs(self, partition_index: int, snapshot: Snapshot) -> None:
        send_records, topics, outputs = self._producer.send_records, self._topics, snapshot.outputs
        await self.send_user_records(topics.trails, partition_index, outputs.trails)
        await send_records(topics.pois, partition_index, snapshot.changes.poi_rows)
        await send_records(topics.rejected, 0, [(None, encode_json(rejected)) for rejected in outputs.rejected])
        await send_records(topics.corrections, 0, outputs.corrections)
        for target_index, batch in outputs.forwarded:
            await send_records(topics.event_batches, target_index, [(None, chunk) for chunk in batch.encode_chunks()])
        for shard_index, records in group_by_shard(outputs.training_records, self._shard_count).items():
            await send_records(topics.examples, shard_index, encode_training_records(records))


def encode_training_records(records: list[TrainingRecord]) -> list[tuple[None, bytes]]:
    chunks = encode_in_chunks(lambda indices: TRAINING_RECORDS_FORMAT.encode(records[indices]), 0, len(records))
    return [(None, chunk) for chunk in chunks]


def _record_metrics(partition: Partition, outputs: OutputBuffer) -> None:
    metrics.TRAILS.inc(len(outputs.trails))
    for rejected in outputs.rejected:
        metrics.REJECTED.labels(rejected.reason).inc()
        if rejected.reason == LOST_OUTCOME:
            log.error("%s partition %s: %s", rejected.topic, rejected.partition, rejected.detail)
            metrics.DATA_LOSS_TIME.labels("packs").set_to_current_time()
    for name, counter in metrics.EVENT_COUNTERS.items():
        counter.inc(partition.event_counts.get(name, 0))
    partition.event_counts.clear()
