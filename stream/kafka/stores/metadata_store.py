"""The compacted `metadata` topic: small JSON values that must outlive processes and consumer groups."""

from collections.abc import Mapping
from contextlib import closing

import msgspec
from kafka import TopicPartition

from trailcast.stream.kafka.client import connection
from trailcast.stream.kafka.compat.kafka_python_patches import install_compiled_parser
from trailcast.stream.settings.kafka import KafkaSettings

SETTINGS_PARTITION = 0
POSITION_PARTITION = 1
"""Input positions are written often and read rarely, so they have their own partition."""


def read_metadata(settings: KafkaSettings, partition_index: int) -> dict[str, bytes]:
    """Return the current JSON value of each key."""
    partitions = [TopicPartition(settings.topic_names.metadata, partition_index)]
    with closing(connection.create_consumer(settings, fetch_max_wait_ms=20, max_poll_records=10_000)) as consumer:
        install_compiled_parser(consumer).assign(partitions)
        values = {record.key: record.value for record in connection.read_to_end(consumer, partitions)}
    return {key.decode(): value for key, value in values.items() if value}


def write_settings_metadata(settings: KafkaSettings, values: Mapping[str, object]) -> None:
    """Write `values` to `SETTINGS_PARTITION`, and wait for Kafka's acknowledgment. None deletes a key."""
    with closing(connection.create_producer(settings)) as producer:
        for key, value in values.items():
            encoded = None if value is None else msgspec.json.encode(value)
            producer.send(settings.topic_names.metadata, encoded, key.encode(), partition=SETTINGS_PARTITION).get()
