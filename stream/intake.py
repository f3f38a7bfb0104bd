"""Stateless intake logic: validate input records and route them to user partitions."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Protocol

from trailcast.stream.schema.event_batches import EventBatch, SourcePartition, get_partition_index
from trailcast.stream.schema.events import (
    Correction,
    Event,
    EventValidationError,
    PoiEvent,
    PoiEventReplica,
    Retraction,
    Visit,
    get_event_key,
)
from trailcast.stream.schema.outputs import RejectedRecord
from trailcast.stream.schema.validation import reject_future_event


class ConsumedRecord(Protocol):
    """The attributes of a Kafka consumer record that intake reads."""

    offset: int
    timestamp: int
    value: bytes | None


def route_event(event: Event, partition_count: int) -> int:
    """Return the index of the partition that owns `event`."""
    return get_partition_index(get_event_key(event), partition_count)


def replicate_event(event: Event, partition_count: int) -> list[tuple[int, PoiEventReplica]]:
    """Return the replicas of `event` for the partitions that do not own it, each with its partition index.

    Stays snap to POIs and visits follow merged POI ids, so every partition's log needs every POI event.
    """
    if not isinstance(event, PoiEvent):
        return []
    owner_index, replica = route_event(event, partition_count), PoiEventReplica(event)
    return [(index, replica) for index in range(partition_count) if index != owner_index]


class Intake:
    """Groups input records into event batches.

    Args:
        decode_record: Converts a record value to an event, or to None to skip it, or raises `EventValidationError`.
        partition_count: The number of user partitions.

    Attributes:
        skipped_count: The number of records that `decode_record` has skipped.
    """

    def __init__(self, decode_record: Callable[[bytes | None], Event | None], partition_count: int) -> None:
        self._decode_record = decode_record
        self._partition_count = partition_count
        self.skipped_count = 0

    def route_records(
        self, source: SourcePartition, records: Iterable[ConsumedRecord], now_ms: int
    ) -> tuple[dict[int, EventBatch], list[RejectedRecord]]:
        """Return the valid `records` as one batch per partition index, and the rejected records.

        Args:
            source: The input partition that `records` were read from.
            now_ms: The current time in epoch milliseconds, used to reject future events.
        """
        batches: dict[int, EventBatch] = defaultdict(lambda: EventBatch(events=[], source=source, offsets=[]))
        batches_by_user: dict[str, EventBatch] = {}
        rejected_records = []
        decode_record, partition_count = self._decode_record, self._partition_count
        for record in records:
            try:
                if (event := decode_record(record.value)) is None:
                    self.skipped_count += 1
                    continue
                # Nearly all events are past visits, for which this avoids several calls and slow type checks.
                if type(event) is Visit and (event.end_ms or event.timestamp_ms) <= now_ms:
                    event.sent_ms = record.timestamp if 0 < record.timestamp < now_ms else now_ms
                    if not (batch := batches_by_user.get(event.user)):
                        batch = batches_by_user[event.user] = batches[get_partition_index(event.user, partition_count)]
                    batch.events.append(event)
                    batch.offsets.append(record.offset)
                    continue
                reject_future_event(event, now_ms)
            except EventValidationError as error:
                rejected_records.append(
                    RejectedRecord.from_error(error, source.topic, source.partition_index, record.offset)
                )
                continue
            sent_ms = record.timestamp if 0 < record.timestamp < now_ms else now_ms
            if isinstance(event, Visit | Retraction):
                event.sent_ms = sent_ms
            if isinstance(event, Correction) and event.timestamp_ms is None:
                # A correction that waited in the input topic must not affect the events that were sent after it.
                event.timestamp_ms = sent_ms
            entries: list[tuple[int, Event | PoiEventReplica]] = [(route_event(event, partition_count), event)]
            for partition_index, entry in (*entries, *replicate_event(event, partition_count)):
                batches[partition_index].events.append(entry)
                batches[partition_index].offsets.append(record.offset)
        return dict(batches), rejected_records
