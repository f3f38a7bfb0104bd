"""The intake role on Kafka: read the input topics, write event batches, and commit only acknowledged offsets."""

import logging
import time
from contextlib import closing, suppress
from itertools import groupby
from operator import attrgetter
from threading import Event
from typing import Any

import msgspec
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition
from kafka.errors import AuthorizationError, KafkaError

from trailcast.errors import TrailcastError
from trailcast.stream import metrics
from trailcast.stream.decoding import build_decoder
from trailcast.stream.intake import Intake
from trailcast.stream.kafka.admin.topics import fetch_topic_ids
from trailcast.stream.kafka.client import connection
from trailcast.stream.kafka.compat.kafka_python_patches import ParsedRecord, install_compiled_parser, set_fetch_wait
from trailcast.stream.kafka.intake.backfill_pacer import BackfillPacer
from trailcast.stream.kafka.intake.input_reader import InputPosition, InputReader, format_position_key
from trailcast.stream.kafka.role_control import RoleControl
from trailcast.stream.kafka.stores.metadata_store import POSITION_PARTITION
from trailcast.stream.schema.event_batches import EventBatch, RoutedCount, SourcePartition
from trailcast.stream.schema.outputs import RejectedRecord, encode_json
from trailcast.stream.settings import Settings
from trailcast.stream.settings.kafka import get_input_topics
from trailcast.stream.state.record_counts import count_input_records

log = logging.getLogger(__name__)
HEARTBEAT_INTERVAL_SECONDS = 5.0
_COMMIT_INTERVAL_SECONDS = 1.0
_COUNT_INTERVAL_SECONDS = 60
_MAX_POLL_RECORDS = 4000
_BUSY_POLL_TIMEOUT_MS, _IDLE_POLL_TIMEOUT_MS = 25, 500
_BUSY_FETCH_MIN_BYTES, _BUSY_FETCH_WAIT_MS = 2**16, 12
"""An event batch has a fixed cost, so while events arrive the broker delays each fetch to collect more of them."""
_IDLE_FETCH_WAIT_MS = 500
_IDLE_AFTER_SECONDS = 0.1
_LINGER_MS = 1000
"""Event batches wait for the flush that follows each poll, so they are sent in one request."""
_MIN_OFFSET_POLL_SECONDS, _MAX_OFFSET_POLL_SECONDS = 0.03, 1.0
"""The workers' offsets are polled less often the longer a backfill slice has been pending."""
_STALL_TIMEOUT_SECONDS = 30


def run_intake(settings: Settings, stop: RoleControl, ready: Event) -> None:
    """Forward input records until `stop` is set. `ready` is set once the clients are connected."""
    consumer_config = {
        "auto_offset_reset": "none",
        "max_poll_records": _MAX_POLL_RECORDS,
        "metadata_max_age_ms": 10_000,
    }
    with (
        connection.create_admin_client(settings.kafka) as admin,
        closing(connection.create_producer(settings.kafka, linger_ms=_LINGER_MS)) as producer,
        closing(connection.create_consumer(settings.kafka, "intake", **consumer_config)) as consumer,
    ):
        role = IntakeRole(settings, admin, install_compiled_parser(consumer), producer)
        ready.set()
        last_heartbeat_time = last_commit_time = 0.0
        while not stop.is_set():
            stop.reset_watchdog()
            role.forward_records()
            role.repeat_routed_counts()
            now = time.monotonic()
            if now > last_heartbeat_time + HEARTBEAT_INTERVAL_SECONDS:
                last_heartbeat_time = now
                role.check_input_topics()
                role.send_heartbeats()
                role.store_positions()
                stop.report_progress(role.find_stall_cause())
            if now > last_commit_time + _COMMIT_INTERVAL_SECONDS:
                last_commit_time = now
                role.commit_offsets()
        role.store_positions()
        role.commit_offsets()


class IntakeRole:
    """Drives `Intake` with Kafka clients. Every method returns only after Kafka has acknowledged what it sent."""

    def __init__(
        self, settings: Settings, admin: KafkaAdminClient, consumer: KafkaConsumer, producer: KafkaProducer
    ) -> None:
        self._admin, self._consumer, self._producer = admin, consumer, producer
        self._topic_names, self._partition_count = settings.kafka.topic_names, settings.windows.partitions
        self._worker_group = settings.kafka.prefix + "worker"
        self._topic_ids = fetch_topic_ids(admin, input_topics := get_input_topics(settings.kafka))
        if missing_topics := set(input_topics) - self._topic_ids.keys():
            raise TrailcastError(f"there is no topic {min(missing_topics)}; run `trailcast topics --create`")
        self._intake = Intake(build_decoder(settings.inputs), self._partition_count)
        self._pacer: BackfillPacer[TopicPartition, ParsedRecord] = BackfillPacer()
        self._reader = InputReader(
            settings.kafka,
            consumer,
            self._topic_ids,
            self._report_loss,
            self._pacer.buffers.clear,
            self.check_input_topics,
        )
        self._send_futures: list[Any] = []
        self._stored_positions: dict[TopicPartition, bytes] = {}
        self._announced_positions: dict[TopicPartition, InputPosition] = {}
        self._last_record_time = self._last_offset_poll_time = self._last_count_time = 0.0
        self._last_progress_time = time.monotonic()

    def forward_records(self) -> None:
        """Poll once. Forward all live records, and the slices of backfill for which the workers have capacity."""
        has_live_backlog = False
        for partition, records in self._poll_records().items():
            self._last_record_time = self._last_progress_time = time.monotonic()
            if partition.topic == self._topic_names.backfill:
                self._pacer.add_records(partition, records)
            else:
                self._send_records(partition, records)
                has_live_backlog |= len(records) == _MAX_POLL_RECORDS
        slices = {} if has_live_backlog else self._take_backfill_slices()
        futures_by_source = {partition: self._send_records(partition, records) for partition, records in slices.items()}
        # Workers drop source offsets below the highest one seen, so no batch may overtake one that could still fail.
        self._wait_for_acks()
        for partition, futures in futures_by_source.items():
            batch_offsets = {index: send_future.get().offset for index, send_future in futures.items()}
            self._pacer.mark_sent(partition, batch_offsets, time.monotonic())

    def check_input_topics(self) -> None:
        """Raise `TrailcastError` if an input topic has been deleted. A failed request is repeated at the next call."""
        with suppress(KafkaError):
            if deleted_topics := self._topic_ids.items() - fetch_topic_ids(self._admin, self._topic_ids).items():
                raise TrailcastError(
                    f"input topic {min(deleted_topics)[0]} was deleted; intake restarts to read it from the beginning"
                )

    def send_heartbeats(self) -> None:
        """Send an empty batch to each partition, whose broker timestamp advances the stream time."""
        for partition_index in range(self._partition_count):
            self._send_batch(partition_index, EventBatch())
        self._wait_for_acks()

    def repeat_routed_counts(self) -> None:
        """Send the counts after each assignment and then periodically, so that a loss shows without further input."""
        positions, now = self._reader.positions, time.monotonic()
        if positions is self._announced_positions and now < self._last_count_time + _COUNT_INTERVAL_SECONDS:
            return
        self._announced_positions, self._last_count_time = positions, now
        for partition, position in positions.items():
            epoch = max(position.leader_epoch, 0)
            source = SourcePartition(partition.topic, position.topic_id, partition.partition, epoch)
            for partition_index, record_count in position.routed_counts.items():
                routed = RoutedCount(position.count_start_offset, record_count)
                self._send_batch(partition_index, EventBatch([routed], source, [position.offset - 1]))
        self._wait_for_acks()

    def store_positions(self) -> None:
        """Write the changed positions to the `metadata` topic, where they outlive the group's offsets."""
        for partition, position in self._reader.positions.items():
            if (encoded := msgspec.json.encode(position)) != self._stored_positions.get(partition):
                self._stored_positions[partition] = encoded
                key = format_position_key(partition).encode()
                topic = self._topic_names.metadata
                self._send_futures.append(self._producer.send(topic, encoded, key=key, partition=POSITION_PARTITION))
        self._wait_for_acks()

    def commit_offsets(self) -> None:
        self._reader.commit_positions()
        positions = self._reader.positions.values()
        metrics.INPUT_RECORDS.labels("skipped").set(sum(position.skipped_count for position in positions))
        metrics.INPUT_RECORDS.labels("rejected").set(sum(position.rejected_count for position in positions))
        metrics.INPUT_RECORDS.labels("lost").set(sum(position.lost_count for position in positions))
        metrics.LAG.labels("intake").set(connection.get_consumer_lag(self._consumer, self._get_live_partitions()))

    def find_stall_cause(self) -> str:
        """Return a description if live records have been waiting while no poll returned any, or an empty string."""
        now = time.monotonic()
        if now < self._last_progress_time + _STALL_TIMEOUT_SECONDS / 2:
            return ""
        with suppress(KafkaError):
            # From the broker, because a consumer that has stopped fetching has outdated end offsets.
            end_offsets = self._consumer.end_offsets(self._get_live_partitions())
            waiting_count = sum(
                max(end_offset - (self._consumer.position(partition, 0) or 0), 0)
                for partition, end_offset in end_offsets.items()
            )
            if not waiting_count:
                self._last_progress_time = now
        if now < self._last_progress_time + _STALL_TIMEOUT_SECONDS:
            return ""
        return f"no input record could be read for {_STALL_TIMEOUT_SECONDS} s"

    def _get_live_partitions(self) -> list[TopicPartition]:
        return [partition for partition in self._consumer.assignment() if partition.topic != self._topic_names.backfill]

    def _poll_records(self) -> dict[TopicPartition, list[ParsedRecord]]:
        consumer, now = self._consumer, time.monotonic()
        wait_seconds = self._pacer.get_wait_seconds(now)
        is_backfilling = wait_seconds is not None and wait_seconds < _MAX_OFFSET_POLL_SECONDS
        if is_backfilling or now < self._last_record_time + _IDLE_AFTER_SECONDS:
            set_fetch_wait(consumer, min_bytes=_BUSY_FETCH_MIN_BYTES, max_wait_ms=_BUSY_FETCH_WAIT_MS)
        else:
            set_fetch_wait(consumer, min_bytes=1, max_wait_ms=_IDLE_FETCH_WAIT_MS)
        paused_partitions, buffered_partitions = consumer.paused(), self._pacer.buffers.keys() & consumer.assignment()
        consumer.pause(*buffered_partitions - paused_partitions)
        consumer.resume(*paused_partitions - buffered_partitions)
        return self._reader.poll_records(_BUSY_POLL_TIMEOUT_MS if is_backfilling else _IDLE_POLL_TIMEOUT_MS)

    def _take_backfill_slices(self) -> dict[TopicPartition, list[ParsedRecord]]:
        now = time.monotonic()
        if (wait_seconds := self._pacer.get_wait_seconds(now)) is not None:
            interval_seconds = min(max(wait_seconds / 10, _MIN_OFFSET_POLL_SECONDS), _MAX_OFFSET_POLL_SECONDS)
            if now > self._last_offset_poll_time + interval_seconds:
                self._last_offset_poll_time = now
                self._pacer.acknowledge_slices(self._fetch_worker_offsets(), time.monotonic())
        return self._pacer.take_slices()

    def _fetch_worker_offsets(self) -> dict[int, int]:
        """Return the next event batch offset of each user partition, or no offsets if the request fails."""
        partitions = [TopicPartition(self._topic_names.event_batches, index) for index in range(self._partition_count)]
        try:
            commits = self._admin.list_group_offsets({self._worker_group: partitions})[self._worker_group]
        except AuthorizationError:
            raise
        except KafkaError:
            return {}
        return {partition.partition: commit.offset for partition, commit in commits.items()}

    def _send_records(self, partition: TopicPartition, records: list[ParsedRecord]) -> dict[int, Any]:
        """Send the batches and rejections of `records`. Return the last send future of each user partition."""
        position = self._reader.positions[partition]
        last_futures: dict[int, Any] = {}
        for leader_epoch, epoch_records in groupby(records, attrgetter("leader_epoch")):
            if last_futures:
                self._wait_for_acks()
            source = SourcePartition(partition.topic, position.topic_id, partition.partition, max(leader_epoch, 0))
            previous_skipped_count = self._intake.skipped_count
            batches, rejected_records = self._intake.route_records(source, epoch_records, round(time.time() * 1000))
            for partition_index, batch in batches.items():
                if record_count := count_input_records(batch.events):
                    batch.events.append(position.add_routed_records(partition_index, record_count))
                    batch.offsets.append(batch.offsets[-1])
                last_futures[partition_index] = self._send_batch(partition_index, batch)
            for rejected_record in rejected_records:
                self._send_rejection(rejected_record)
            position.skipped_count += self._intake.skipped_count - previous_skipped_count
            position.rejected_count += len(rejected_records)
        position.offset, position.leader_epoch = records[-1].offset + 1, records[-1].leader_epoch
        metrics.RECORDS.inc(len(records))
        return last_futures

    def _send_batch(self, partition_index: int, batch: EventBatch) -> Any:
        """Send `batch` as one or more Kafka records, and return the last one's future."""
        topic = self._topic_names.event_batches
        for chunk_index, chunk in enumerate(batch.encode_chunks()):
            if chunk_index:
                self._wait_for_acks()
            self._send_futures.append(self._producer.send(topic, chunk, partition=partition_index))
        return self._send_futures[-1]

    def _send_rejection(self, rejected_record: RejectedRecord) -> None:
        metrics.REJECTED.labels(rejected_record.reason).inc()
        self._send_futures.append(self._producer.send(self._topic_names.rejected, encode_json(rejected_record)))

    def _report_loss(self, rejected_record: RejectedRecord) -> None:
        self._send_rejection(rejected_record)
        self._wait_for_acks()

    def _wait_for_acks(self) -> None:
        """Raise if any send has failed. The producer retries each one until its delivery timeout."""
        if self._send_futures:
            self._producer.flush()
        for send_future in self._send_futures:
            send_future.get()
        self._send_futures.clear()
