"""A deployment's backlog and latest rejections, read from Kafka so that they are right while a role is unresponsive."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import msgspec
from kafka import KafkaAdminClient, KafkaConsumer, TopicPartition

from trailcast.stream.kafka.client import connection
from trailcast.stream.schema.event_batches import EVENT_BATCH_CODEC
from trailcast.stream.schema.outputs import RejectedRecord
from trailcast.stream.settings.kafka import KafkaSettings, get_input_topics
from trailcast.stream.state.record_counts import count_input_records

MAX_REJECTION_COUNT = 10
_MAX_SAMPLE_BYTES = 2**22
_MAX_SAMPLE_BATCH_COUNT = 10_000


class Backlog(msgspec.Struct):
    """The number of events that wait for intake, or that no worker has checkpointed yet.

    Attributes:
        is_estimate: Whether `worker` is extrapolated from the oldest pending batches.
    """

    intake: int
    backfill: int
    worker: int
    is_estimate: bool


class TimedRejection(RejectedRecord):
    """`time` is when the record was rejected, in epoch seconds."""

    time: float = 0


class ServiceStatus(msgspec.Struct):
    """`has_input` is whether any input topic has ever held a record."""

    has_input: bool
    backlog: Backlog
    rejections: list[TimedRejection]


class _PendingBatches(NamedTuple):
    """`next_input_offsets` may be ahead of intake's committed offsets; the events between must not count twice."""

    event_count: int
    is_estimate: bool
    next_input_offsets: dict[TopicPartition, int]


def fetch_service_status(settings: KafkaSettings) -> ServiceStatus:
    names = settings.topic_names
    with (
        connection.create_admin_client(settings) as admin,
        closing(connection.create_consumer(settings, fetch_max_wait_ms=10, fetch_max_bytes=2**20)) as consumer,
    ):
        input_ranges = _fetch_pending_ranges(admin, consumer, settings.prefix + "intake", get_input_topics(settings))
        batch_ranges = _fetch_pending_ranges(admin, consumer, settings.prefix + "worker", [names.event_batches])
        pending = _read_pending_batches(consumer, batch_ranges)
        unread_counts = {
            tp: len(range(max(offsets.start, pending.next_input_offsets.get(tp, 0)), offsets.stop))
            for tp, offsets in input_ranges.items()
        }
        return ServiceStatus(
            has_input=any(offsets.stop for offsets in input_ranges.values()),
            backlog=Backlog(
                intake=sum(count for tp, count in unread_counts.items() if tp.topic != names.backfill),
                backfill=sum(count for tp, count in unread_counts.items() if tp.topic == names.backfill),
                worker=pending.event_count,
                is_estimate=pending.is_estimate,
            ),
            rejections=_read_latest_rejections(consumer, _fetch_retained_ranges(admin, consumer, [names.rejected])),
        )


def _fetch_retained_ranges(
    admin: KafkaAdminClient, consumer: KafkaConsumer, topics: Sequence[str]
) -> dict[TopicPartition, range]:
    partitions = [
        TopicPartition(topic["name"], partition["partition_index"])
        for topic in admin.describe_topics(list(topics))
        for partition in topic["partitions"]
    ]
    start_offsets, end_offsets = consumer.beginning_offsets(partitions), consumer.end_offsets(partitions)
    return {tp: range(start_offsets[tp], end_offsets[tp]) for tp in partitions}


def _fetch_pending_ranges(
    admin: KafkaAdminClient, consumer: KafkaConsumer, group_id: str, topics: Sequence[str]
) -> dict[TopicPartition, range]:
    committed = admin.list_group_offsets(group_id)[group_id]
    return {
        tp: range(max(committed[tp].offset if tp in committed else 0, offsets.start), offsets.stop)
        for tp, offsets in _fetch_retained_ranges(admin, consumer, topics).items()
    }


def _read_pending_batches(consumer: KafkaConsumer, ranges: dict[TopicPartition, range]) -> _PendingBatches:
    """Count the input events in the batches at `ranges`, reading only a bounded sample of them."""
    event_count = byte_count = 0
    next_offsets: dict[TopicPartition, int] = {}
    for batch_count, record in enumerate(_read_ranges(consumer, ranges)):
        if byte_count > _MAX_SAMPLE_BYTES or batch_count == _MAX_SAMPLE_BATCH_COUNT:
            return _PendingBatches(event_count * sum(map(len, ranges.values())) // batch_count, True, next_offsets)
        batch = EVENT_BATCH_CODEC.decode(record.value)
        byte_count += len(record.value)
        if batch.source and batch.offsets:
            event_count += count_input_records(batch.events)
            source = TopicPartition(batch.source.topic, batch.source.partition_index)
            next_offsets[source] = max(next_offsets.get(source, 0), batch.offsets[-1] + 1)
    return _PendingBatches(event_count, False, next_offsets)


def _read_latest_rejections(consumer: KafkaConsumer, ranges: dict[TopicPartition, range]) -> list[TimedRejection]:
    rejections = [
        msgspec.structs.replace(msgspec.json.decode(record.value, type=TimedRejection), time=record.timestamp / 1000)
        for record in _read_ranges(consumer, {tp: offsets[-MAX_REJECTION_COUNT:] for tp, offsets in ranges.items()})
    ]
    return sorted(rejections, key=lambda rejection: rejection.time)[::-1][:MAX_REJECTION_COUNT]


def _read_ranges(consumer: KafkaConsumer, ranges: dict[TopicPartition, range]) -> Iterator[Any]:
    """Yield the records at `ranges`."""
    if partitions := [tp for tp, offsets in ranges.items() if offsets]:
        consumer.assign(partitions)
        for tp in partitions:
            consumer.seek(tp, ranges[tp].start)
        for record in connection.read_to_end(consumer, partitions):
            if record.offset in ranges[TopicPartition(record.topic, record.partition)]:
                yield record
