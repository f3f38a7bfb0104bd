"""Reading a deployment's state from Kafka, without contacting or pausing its workers."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from kafka import TopicPartition

from trailcast.errors import TrailcastError
from trailcast.stream.backup.temporary_store import split_rows
from trailcast.stream.kafka.admin.acls import Acl
from trailcast.stream.kafka.admin.topics import fetch_topic_ids
from trailcast.stream.kafka.client import connection
from trailcast.stream.kafka.client.writer_epoch import get_writer_epoch
from trailcast.stream.kafka.compat.kafka_python_patches import install_compiled_parser
from trailcast.stream.kafka.worker.changelog import BATCH_TOPIC_KEY
from trailcast.stream.schema.event_batches import EVENT_BATCH_CODEC, EventBatch, RefreshRequest
from trailcast.stream.settings.kafka import KafkaSettings
from trailcast.stream.state.cursor import CURSOR_KEY, Cursor, decode_cursor
from trailcast.stream.state.storage.rocksdb_store import METADATA_KEY, RocksDbStore

_CHECKPOINT_END_KEYS = (CURSOR_KEY, METADATA_KEY)
_CHECKPOINT_TIMEOUT_SECONDS = 3
_REPAIR_HINT = "start `trailcast run`, wait until it is ready, and repeat the command"


class LoadedCheckpoint(NamedTuple):
    """A partition's cursor, and the offset of the first event batch that the loaded rows do not include."""

    partition_index: int
    cursor: Cursor
    next_kafka_offset: int


def list_reader_acls(settings: KafkaSettings) -> list[Acl]:
    """Return the ACLs for reading a deployment's state, settings and model."""
    names = settings.topic_names
    return [Acl("topic", name, ("Read",)) for name in (names.state, names.event_batches, names.metadata, names.models)]


class StateReader:
    """Reads the `state` and `packs` topics, one partition at a time."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._topic_names = names = settings.topic_names
        with connection.create_admin_client(settings) as admin:
            self._batch_topic_id = fetch_topic_ids(admin, [names.event_batches])[names.event_batches]
            self.partition_count = len(admin.describe_topics([names.event_batches])[0]["partitions"])
        self._consumer = connection.create_consumer(
            settings, fetch_max_wait_ms=50, max_poll_records=5000, max_partition_fetch_bytes=connection.MAX_FETCH_BYTES
        )
        install_compiled_parser(self._consumer)

    def close(self) -> None:
        self._consumer.close()

    def load_checkpoint(self, partition_index: int, store: RocksDbStore) -> LoadedCheckpoint:
        """Load a partition's latest rows into the empty `store`.

        Raises:
            TrailcastError: Kafka has lost rows or event batches, and no worker has repaired the loss yet.
        """
        partition = TopicPartition(self._topic_names.state, partition_index)
        if start_offset := self._consumer.beginning_offsets([partition])[partition]:
            store.record_gap(start_offset)
        self._consumer.assign([partition])
        self._consumer.seek(partition, start_offset)
        records = self._read_to_checkpoint_end(partition)
        for rows in split_rows((record.key, record.value, get_writer_epoch(record.headers)) for record in records):
            store.replay_rows(rows, store.position)
        metadata = store.metadata
        if not metadata or not store.is_complete or metadata.topic_ids[BATCH_TOPIC_KEY] != self._batch_topic_id:
            raise TrailcastError(f"{partition.topic} partition {partition_index} is incomplete; {_REPAIR_HINT}")
        cursor = decode_cursor(row) if (row := store.get(CURSOR_KEY)) else Cursor()
        next_offset = max(cursor.offset + 1, metadata.resume_offset)
        return LoadedCheckpoint(partition_index, cursor, next_offset - metadata.base_offset)

    def read_pending_batches(self, checkpoint: LoadedCheckpoint) -> Iterator[EventBatch]:
        """Yield the batches after `checkpoint` that may change a user or a POI, up to the current end of the log."""
        partition = TopicPartition(self._topic_names.event_batches, checkpoint.partition_index)
        start_offset = self._consumer.beginning_offsets([partition])[partition]
        if not start_offset <= checkpoint.next_kafka_offset <= self._consumer.end_offsets([partition])[partition]:
            raise TrailcastError(f"{partition.topic} partition {partition.partition} has lost records; {_REPAIR_HINT}")
        self._consumer.assign([partition])
        self._consumer.seek(partition, checkpoint.next_kafka_offset)
        for record in connection.read_to_end(self._consumer, [partition]):
            batch = EVENT_BATCH_CODEC.decode(record.value)
            if not all(isinstance(entry, RefreshRequest) for entry in batch.events):
                yield batch

    def _read_to_checkpoint_end(self, partition: TopicPartition) -> Iterator[Any]:
        """Yield the changelog up to its end, and then the rest of a checkpoint that is being written.

        A worker that was killed never completes its checkpoint. The pending batches then repeat some events that the
        rows include, which are dropped as duplicates.
        """
        record = None
        # Compaction during the first pass may remove a row whose new value lies beyond that pass's end offset.
        for _ in range(2):
            for record in connection.read_to_end(self._consumer, [partition]):
                yield record
        if not record or record.key in _CHECKPOINT_END_KEYS:
            return
        deadline = time.monotonic() + _CHECKPOINT_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            for record in self._consumer.poll(100).get(partition, ()):
                yield record
                if record.key in _CHECKPOINT_END_KEYS:
                    return
