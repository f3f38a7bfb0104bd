"""Appending an operator's entries to the workers' log of event batches."""

from collections.abc import Iterable

from kafka import TopicPartition

from trailcast.stream.kafka.client import connection
from trailcast.stream.schema.event_batches import EventBatch
from trailcast.stream.settings.kafka import KafkaSettings


class BatchWriter:
    """Writes to the `packs` topic.

    Attributes:
        end_offsets: For each partition that was written to, the offset after the last batch.
    """

    def __init__(self, settings: KafkaSettings) -> None:
        self._topic = settings.topic_names.event_batches
        self._producer = connection.create_producer(settings)
        self.partition_count = len(self._producer.partitions_for(self._topic))
        self.end_offsets: dict[TopicPartition, int] = {}

    def close(self) -> None:
        self._producer.close()

    def send_batches(self, batches: Iterable[tuple[int, EventBatch]]) -> None:
        """Send each batch to the partition with the given index, and wait until Kafka has acknowledged it."""
        for partition_index, batch in batches:
            for chunk in batch.encode_chunks():
                offset = self._producer.send(self._topic, chunk, partition=partition_index).get().offset
                self.end_offsets[TopicPartition(self._topic, partition_index)] = offset + 1
