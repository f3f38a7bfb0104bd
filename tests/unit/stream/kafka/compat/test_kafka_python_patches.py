"""Contracts of the patches with kafka-python's fetcher and producer."""

from types import SimpleNamespace

import pytest
from kafka import KafkaProducer, TopicPartition
from kafka.consumer.fetcher import Fetcher
from kafka.errors import CorruptRecordError, KafkaTimeoutError
from kafka.producer.transaction_manager import TransactionalRequestResult
from kafka.record.memory_records import MemoryRecords, MemoryRecordsBuilder

from trailcast.stream.kafka.compat.kafka_python_patches import install_commit_timeout, install_compiled_parser

COMPRESSION_TYPES = {"none": 0, "gzip": 1, "snappy": 2, "lz4": 3, "zstd": 4}


def encode_batch(compression_type=0, magic=2):
    builder = MemoryRecordsBuilder(magic=magic, compression_type=compression_type, batch_size=2**16)
    for index in range(5):
        builder.append(timestamp=1, key=b"key-%d" % index, value=None if index == 3 else b"value" * 50)
    builder.close()
    return bytes(builder.buffer())


def create_compiled_records(fetch_offset, data):
    consumer = install_compiled_parser(SimpleNamespace(_fetcher=SimpleNamespace()))
    return consumer._fetcher.PartitionRecords(fetch_offset, TopicPartition("topic", 0), MemoryRecords(data))


@pytest.mark.parametrize("fetch_offset", [0, 2])
@pytest.mark.parametrize(("compression", "magic"), [*((name, 2) for name in COMPRESSION_TYPES), ("none", 1)])
def test_compiled_parser_matches_default_records_and_positions(compression, magic, fetch_offset):
    data = encode_batch(COMPRESSION_TYPES[compression], magic)
    expected = Fetcher.PartitionRecords(fetch_offset, TopicPartition("topic", 0), MemoryRecords(data))
    actual = create_compiled_records(fetch_offset, data)
    for max_records in (2, 100):
        expected_records = [(record.offset, record.key, record.value) for record in expected.take(max_records)]
        assert expected_records
        assert [(record.offset, record.key, record.value) for record in actual.take(max_records)] == expected_records
        assert actual.next_fetch_offset == expected.next_fetch_offset


def test_compiled_parser_rejects_invalid_checksum():
    with pytest.raises(CorruptRecordError):
        create_compiled_records(0, encode_batch().replace(b"key-1", b"key-X")).take()


def test_commit_without_a_response_times_out():
    manager = SimpleNamespace(begin_commit=TransactionalRequestResult)
    producer = SimpleNamespace(_transaction_manager=manager, _sender=SimpleNamespace(wakeup=lambda: None))
    install_commit_timeout(producer, timeout_seconds=0.01)
    with pytest.raises(KafkaTimeoutError):
        KafkaProducer.commit_transaction(producer)
