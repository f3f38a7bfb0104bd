"""A worker with in-memory replacements for Kafka and RocksDB."""

import asyncio
import time
from typing import NamedTuple

import pytest

from trailcast.ops.settings import build_settings
from trailcast.stream.kafka.offset_range import OffsetRange
from trailcast.stream.kafka.worker.processor import Worker
from trailcast.stream.schema.event_batches import EVENT_BATCH_CODEC, EventBatch
from trailcast.stream.schema.events import DAY_MS, Visit
from trailcast.stream.state.cursor import CURSOR_KEY
from trailcast.stream.state.partition import Partition
from trailcast.stream.state.storage.memory_store import MemoryStore
from trailcast.stream.state.storage.rocksdb_store import ChangelogMetadata

SETTINGS = build_settings({"cache_mb": 16, "score": False})
TOPICS = SETTINGS.kafka.topic_names


class KafkaRecord(NamedTuple):
    offset: int
    timestamp: int
    value: bytes


class FakeBackend(MemoryStore):
    """Acts as producer, changelog and store, and logs the writes of all three in order."""

    def __init__(self):
        super().__init__()
        self.stale_keys, self.position, self.writer_epoch = set(), -1, 0
        self.operations, self.changelog_rows = [], []
        self.ack_error = None

    async def send_records(self, topic, _partition_index, records):
        if records:
            self.operations.append(topic)

    async def wait_for_acks(self):
        if self.ack_error:
            raise self.ack_error
        self.operations.append("acks")

    async def repair_changelog(self, *_):
        return ChangelogMetadata({})

    async def append_rows(self, _partition_index, position, rows):
        self.operations.append("changelog")
        self.changelog_rows += rows
        return position + len(rows)

    def write_rows(self, rows, position):
        self.operations.append("store")
        super().write_rows(rows)
        self.position = position


def make_record(offset, visits):
    return KafkaRecord(offset=offset, timestamp=0, value=EVENT_BATCH_CODEC.encode(EventBatch(visits)))


def create_worker(backend, batch_end=0):
    worker = Worker(SETTINGS, backend, backend, None)
    asyncio.run(worker.assign_partitions({0: backend}, {0: OffsetRange(0, 0, batch_end)}))
    return worker


TWO_DAYS = [Visit("u", f"v{day}", "p", "", day * DAY_MS, 0) for day in range(2)]


def test_lagging_worker_checkpoints_before_changes_exceed_cache():
    worker = create_worker(FakeBackend())
    for offset in range(10):
        visits = [Visit(f"u{offset}.{index}", "v", "p", "", 0, 0) for index in range(1000)]
        asyncio.run(worker.process_batches({0: [make_record(offset, visits)]}))
        assert worker.get_partition(0).changed_user_count <= 2000
    assert worker.assigned[0].checkpoint_offset == 8


def test_checkpoint_writes_outputs_then_changelog_then_store():
    worker = create_worker(backend := FakeBackend())
    asyncio.run(worker.process_batches({0: [make_record(0, TWO_DAYS)]}))
    assert backend.operations == []
    asyncio.run(worker.checkpoint_partition(0))
    assert backend.operations == [TOPICS.trails, TOPICS.pois, "acks", "changelog", "store"]
    assert backend.changelog_rows[-1][0] == CURSOR_KEY
    assert worker.assigned[0].checkpoint_offset == 0


def test_large_checkpoint_lets_batches_through_and_stores_its_snapshot():
    worker = create_worker(backend := FakeBackend())
    user_ids = [f"u{index}" for index in range(1000)]

    def make_fetch(offset):
        record = make_record(offset, [Visit(user_id, f"v{offset}", "p", "", offset, 0) for user_id in user_ids])
        return {0: [record._replace(timestamp=round(time.time() * 1000) + 60_000)]}

    async def apply_batches_during_checkpoint():
        await worker.process_batches(make_fetch(0))
        checkpoint, offset = asyncio.create_task(worker.checkpoint_partition(0)), 0
        while not checkpoint.done():
            await worker.process_batches(make_fetch(offset := offset + 1))
            await asyncio.sleep(0)
        return offset

    last_offset, stored = asyncio.run(apply_batches_during_checkpoint()), Partition(0, backend, SETTINGS)
    assert 0 < stored.cursor.offset < last_offset
    assert {stored.get_user(user_id).latest_visit.id for user_id in user_ids} == {f"v{stored.cursor.offset}"}
    assert (backend.rows, backend.position) == (dict(backend.changelog_rows), len(backend.changelog_rows) - 1)


def test_unacknowledged_outputs_leave_state_unwritten():
    worker = create_worker(backend := FakeBackend())
    asyncio.run(worker.process_batches({0: [make_record(0, TWO_DAYS)]}))
    backend.ack_error = TimeoutError()
    with pytest.raises(TimeoutError):
        asyncio.run(worker.checkpoint_partition(0))
    assert (backend.changelog_rows, backend.rows, worker.assigned[0].checkpoint_offset) == ([], {}, -1)


def test_offset_gap_requests_seek_and_partition_is_unavailable_until_caught_up():
    worker = create_worker(FakeBackend(), batch_end=1)
    assert asyncio.run(worker.process_batches({0: [make_record(1, TWO_DAYS)]})) == {0: 0}
    assert worker.get_partition(0) is None
    assert asyncio.run(worker.process_batches({0: [make_record(0, TWO_DAYS)]})) == {}
    assert worker.get_partition(0).get_user("u").latest_visit.id == "v1"
