"""Reading ahead in the `examples` topic, so that an erasure does not wait behind a learner's backlog."""

import time
from collections.abc import Iterator

from kafka import TopicPartition

from trailcast.stream.kafka.client import connection
from trailcast.stream.schema.training_records import TRAINING_RECORDS_FORMAT, Erasure
from trailcast.stream.settings.kafka import KafkaSettings

_MAX_SCAN_SECONDS = 2


class ErasureScanner:
    def __init__(self, settings: KafkaSettings) -> None:
        self._consumer = connection.create_consumer(settings, fetch_max_wait_ms=20, max_poll_records=16)

    def close(self) -> None:
        self._consumer.close()

    def scan_records(
        self, start_offsets: dict[TopicPartition, int]
    ) -> Iterator[tuple[TopicPartition, int, list[Erasure]]]:
        """Yield the partition, offset and erasures of each record, up to the end or for `_MAX_SCAN_SECONDS`."""
        consumer, deadline = self._consumer, time.monotonic() + _MAX_SCAN_SECONDS
        end_offsets = consumer.end_offsets(list(start_offsets))
        if not (partitions := [partition for partition, end in end_offsets.items() if start_offsets[partition] < end]):
            return
        consumer.assign(partitions)
        for partition in partitions:
            consumer.seek(partition, start_offsets[partition])
        for record in connection.read_to_end(consumer, partitions):
            erasures = [item for item in TRAINING_RECORDS_FORMAT.decode(record.value) if isinstance(item, Erasure)]
            yield TopicPartition(record.topic, record.partition), record.offset, erasures
            if time.monotonic() > deadline:
                return
