"""Readers of the golden fixtures in `tests/fixtures`. They import no Trailcast code, so they work for any format."""

import json
import lzma
import time
from contextlib import closing
from functools import cache
from pathlib import Path

import msgspec
import pytest
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, NewTopic
from kafka import KafkaAdminClient

V1_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "v1"
SCORE_TOLERANCE = 1e-4
"""Absolute tolerance of scores. The order of floating-point operations depends on the processor."""
_TIMEOUT_SECONDS = 60
_TIMESTAMP_TYPE = "message.timestamp.type"


class DumpedRecord(msgspec.Struct, frozen=True):
    offset: int
    timestamp_ms: int
    key: bytes | None
    value: bytes | None
    headers: list[tuple[str, bytes | None]] = []


class DumpedPartition(msgspec.Struct, frozen=True):
    """Committed records in offset order. Transaction markers leave gaps in the offsets."""

    records: list[DumpedRecord]
    end_offset: int

    def compact_records(self):
        """Return the latest value of each key that is not deleted."""
        latest_values = {record.key: record.value for record in self.records}
        return {key: value for key, value in latest_values.items() if value is not None}


class DumpedTopic(msgspec.Struct, frozen=True):
    topic_id: str
    config: dict[str, str]
    partitions: list[DumpedPartition]

    def list_values(self):
        return [record.value for partition in self.partitions for record in partition.records if record.value]

    def list_blobs(self, name_prefix):
        """Return the JSON manifest and data of every version of a blob store's blobs, in write order."""
        manifest_partition, chunk_partition = self.partitions
        chunks = {record.offset: record.value for record in chunk_partition.records}
        blobs = []
        for record in manifest_partition.records:
            if record.value and record.key.decode().startswith(name_prefix):
                manifest = json.loads(record.value)
                data = b"".join(chunks[manifest["offset"] + index] for index in range(manifest["chunks"]))
                blobs.append((manifest, data))
        return blobs


class CommittedOffset(msgspec.Struct, frozen=True):
    topic: str
    partition_index: int
    offset: int


class ClusterDump(msgspec.Struct, frozen=True):
    """The topics and consumer groups of one service, by name without `prefix`."""

    prefix: str
    topics: dict[str, DumpedTopic]
    groups: dict[str, list[CommittedOffset]]


@cache
def load_cluster_dump(directory):
    """Return the dump in `directory`. The result is shared between callers, who must not modify it."""
    return msgspec.msgpack.decode(lzma.decompress((directory / "cluster.msgpack.xz").read_bytes()), type=ClusterDump)


def read_json(path):
    return json.loads(path.read_bytes())


def read_json_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def approximate_scores(value, tolerance=SCORE_TOLERANCE):
    """Return a copy of a JSON value in which each `score` field compares equal within `tolerance`."""
    if isinstance(value, list):
        return [approximate_scores(item, tolerance) for item in value]
    if isinstance(value, dict):
        return {
            name: pytest.approx(item, abs=tolerance) if name == "score" else approximate_scores(item, tolerance)
            for name, item in value.items()
        }
    return value


def assert_similar_recommendation(actual, stored):
    """Compare a recommendation from migrated state with the `stored` one of version 1, both as JSON values.

    Version 1 rows have no daily counts, so popularity is reconstructed and scores shift. A user without visits is
    ranked by popularity alone, which version 1 did not do.
    """
    assert [actual[name] for name in ("user", "after", "time", "model")] == [
        stored[name] for name in ("user", "after", "time", "model")
    ]
    assert len(actual["pois"]) == len(stored["pois"])
    if stored["after"] is not None:
        actual_scores, stored_scores = (
            {item["poi"]: item["score"] for item in body["pois"]} for body in (actual, stored)
        )
        assert len(stored_scores.keys() - actual_scores.keys()) <= 1
        for poi in actual_scores.keys() | stored_scores.keys():
            assert actual_scores.get(poi, 0) == pytest.approx(stored_scores.get(poi, 0), abs=0.1)


def restore_cluster(dump, address, prefix):
    """Create the dump's topics and consumer groups under `prefix`, with their original offsets and timestamps.

    Kafka assigns new topic ids, and the service treats a changed id as a recreated topic. So each old id is replaced
    in the record values. Ids have a fixed length, and none is covered by a checksum.
    """
    admin = AdminClient({"bootstrap.servers": address})
    # Only a CreateTime topic accepts a producer's timestamps.
    restore_config = {_TIMESTAMP_TYPE: "CreateTime", "message.timestamp.after.max.ms": str(2**63 - 1)}
    new_topics = [
        NewTopic(prefix + name, len(topic.partitions), config=topic.config | restore_config)
        for name, topic in dump.topics.items()
    ]
    for future in admin.create_topics(new_topics).values():
        future.result()
    _produce_records(dump, address, prefix)
    for name, topic in dump.topics.items():
        _set_timestamp_type(admin, prefix + name, topic.config[_TIMESTAMP_TYPE])
    for name, committed_offsets in dump.groups.items():
        if offsets := [TopicPartition(prefix + c.topic, c.partition_index, c.offset) for c in committed_offsets]:
            with closing(Consumer({"bootstrap.servers": address, "group.id": prefix + name})) as consumer:
                consumer.commit(offsets=offsets, asynchronous=False)


def _produce_records(dump, address, prefix):
    names = [prefix + name for name in dump.topics]
    with closing(KafkaAdminClient(bootstrap_servers=address)) as admin:
        admin.wait_for_topics(names, _TIMEOUT_SECONDS * 1000)
        new_topic_ids = {topic["name"]: str(topic["topic_id"]) for topic in admin.describe_topics(names)}
    replacements = {
        topic.topic_id.encode(): new_topic_ids[prefix + name].encode() for name, topic in dump.topics.items()
    }
    errors = []
    producer = Producer({"bootstrap.servers": address, "enable.idempotence": True, "message.max.bytes": 2**23})
    for name, topic in dump.topics.items():
        for partition_index, partition in enumerate(topic.partitions):
            for record in _fill_offset_gaps(partition):
                value = record.value
                for old_id, new_id in replacements.items():
                    value = value and value.replace(old_id, new_id)
                producer.produce(
                    prefix + name,
                    value,
                    record.key,
                    partition=partition_index,
                    timestamp=record.timestamp_ms,
                    headers=record.headers,
                    on_delivery=lambda error, _: errors.append(error),
                )
    assert producer.flush(_TIMEOUT_SECONDS) == 0
    assert not any(errors), set(map(str, errors))


def _fill_offset_gaps(partition):
    """Yield one record for each offset. A transaction marker becomes a tombstone of the unused empty key."""
    records_by_offset = {record.offset: record for record in partition.records}
    timestamp_ms = partition.records[0].timestamp_ms if partition.records else 0
    for offset in range(partition.end_offset):
        record = records_by_offset.get(offset) or DumpedRecord(offset, timestamp_ms, key=b"", value=None)
        timestamp_ms = record.timestamp_ms
        yield record


def _set_timestamp_type(admin, topic, timestamp_type):
    entry = ConfigEntry(_TIMESTAMP_TYPE, timestamp_type, incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource("topic", topic, incremental_configs=[entry])
    admin.incremental_alter_configs([resource])[resource].result()
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while admin.describe_configs([resource])[resource].result()[_TIMESTAMP_TYPE].value != timestamp_type:
        assert time.monotonic() < deadline, f"Topic {topic} did not apply {_TIMESTAMP_TYPE}={timestamp_type}"
        time.sleep(0.05)
