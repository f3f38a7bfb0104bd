"""Sending a replay's users to a service's workers, which merge them with the users that they have."""

import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import closing

import msgspec
from kafka import KafkaConsumer, TopicPartition

from trailcast.errors import TrailcastError
from trailcast.stream.kafka.admin.batch_writer import BatchWriter
from trailcast.stream.kafka.client import connection
from trailcast.stream.kafka.compat.kafka_python_patches import install_compiled_parser
from trailcast.stream.offline.saved_model import SavedState
from trailcast.stream.schema.event_batches import (
    EVENT_BATCH_CODEC,
    BatchEntry,
    ImportedUser,
    ImportMarker,
    RefreshRequest,
)
from trailcast.stream.settings import Settings
from trailcast.stream.settings.kafka import KafkaSettings
from trailcast.stream.state.routing import route_entries
from trailcast.stream.state.state_export import iterate_state_entries
from trailcast.stream.state.storage.memory_store import MemoryStore
from trailcast.stream.state.totals import TOTALS_KEY, ImportReport, decode_totals

_PROGRESS_TIMEOUT_SECONDS = 120
_CATALOG_DELAY_SECONDS = 2
"""The time that workers get to read the POI rows that this process has already read."""
_IMPORT_OUTCOMES = {
    "users": ("new", "merged", "erased"),
    "visits": ("added", "duplicate", "conflicting", "erased", "retracted"),
}


class SentState(msgspec.Struct):
    """Where an import begins: the end offsets of the `packs` and `places` partitions before it was sent."""

    import_id: str
    batch_offsets: list[int]
    poi_offsets: list[int]


def send_state(settings: Settings, state: SavedState) -> SentState:
    """Append the users and POIs of `state` to the workers' logs."""
    import_id, names = uuid.uuid4().hex, settings.kafka.topic_names

    def iterate_entries() -> Iterator[BatchEntry]:
        yield ImportMarker(import_id)
        for rows in state.partitions:
            store = MemoryStore()
            store.write_rows(rows.items())
            yield from iterate_state_entries(store, settings)
        yield ImportMarker(import_id, is_complete=True)

    def fetch_end_offsets(topic: str) -> list[int]:
        offsets = consumer.end_offsets([TopicPartition(topic, index) for index in range(writer.partition_count)])
        return [offset for _, offset in sorted(offsets.items())]

    with (
        closing(BatchWriter(settings.kafka)) as writer,
        closing(connection.create_consumer(settings.kafka)) as consumer,
    ):
        sent_state = SentState(import_id, fetch_end_offsets(names.event_batches), fetch_end_offsets(names.pois))
        writer.send_batches(route_entries(iterate_entries(), writer.partition_count))
    return sent_state


def complete_import(settings: KafkaSettings, sent_state: SentState) -> Counter[str]:
    """Wait for the workers, request the users' recommendations, and return the summed `ImportReport.counts`."""
    names = settings.topic_names
    with closing(BatchWriter(settings)) as writer, closing(connection.create_consumer(settings)) as consumer:
        _assign_topic(install_compiled_parser(consumer), names.pois, sent_state.poi_offsets)
        reports = _wait_for_reports(consumer, sent_state.import_id)
        # A recommendation needs the POI statistics of all partitions, so none is computed during the import.
        time.sleep(_CATALOG_DELAY_SECONDS)
        partitions = _assign_topic(consumer, names.event_batches, sent_state.batch_offsets)
        requests = (
            RefreshRequest(entry.user)
            for record in connection.read_to_end(consumer, partitions)
            for entry in EVENT_BATCH_CODEC.decode(record.value).events
            if isinstance(entry, ImportedUser) and entry.user
        )
        writer.send_batches(route_entries(requests, writer.partition_count))
    return sum((Counter(report.counts) for report in reports), Counter())


def format_counts(counts: Counter[str]) -> list[str]:
    """Return one line for the users and one for the visits."""
    return [
        f"{noun}: " + ", ".join(f"{counts[f'{outcome}_{noun}']:,} {outcome}" for outcome in outcomes)
        for noun, outcomes in _IMPORT_OUTCOMES.items()
    ]


def _assign_topic(consumer: KafkaConsumer, topic: str, offsets: list[int]) -> list[TopicPartition]:
    consumer.assign(partitions := [TopicPartition(topic, index) for index in range(len(offsets))])
    for partition, offset in zip(partitions, offsets, strict=True):
        consumer.seek(partition, offset)
    return partitions


def _wait_for_reports(consumer: KafkaConsumer, import_id: str) -> list[ImportReport]:
    """Return each partition's final report, which follows its POI rows on the topic that `consumer` reads."""
    reports: dict[int, ImportReport] = {}
    deadline = time.monotonic() + _PROGRESS_TIMEOUT_SECONDS
    while pending_partitions := [
        partition for partition in consumer.assignment() if partition.partition not in reports
    ]:
        if time.monotonic() > deadline:
            raise TrailcastError(
                f"the workers of {len(pending_partitions)} partitions made no progress for "
                f"{_PROGRESS_TIMEOUT_SECONDS} s; check that the service is running, and repeat the import"
            )
        for partition, records in consumer.poll(500).items():
            if partition in pending_partitions:
                deadline = time.monotonic() + _PROGRESS_TIMEOUT_SECONDS
            for record in records:
                if record.key == TOTALS_KEY and record.value:
                    report = decode_totals(record.value).import_report
                    if report.import_id == import_id and report.is_complete:
                        reports[partition.partition] = report
    return list(reports.values())
