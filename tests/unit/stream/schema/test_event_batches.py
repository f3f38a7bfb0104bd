import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kafka.partitioner.default import murmur2

from tests.support.partition import SOURCE, make_visit
from trailcast.errors import TrailcastError
from trailcast.stream.schema.codec import MAX_CHUNK_BYTES
from trailcast.stream.schema.event_batches import EVENT_BATCH_CODEC, EventBatch, get_partition_index


@settings(derandomize=True)
@given(st.text(), st.integers(1, 100))
def test_partition_index_matches_java_client(key, partition_count):
    assert get_partition_index(key, partition_count) == (murmur2(key.encode()) & 0x7FFFFFFF) % partition_count


def test_large_batch_is_chunked_in_order():
    events = [make_visit(str(index), 0, poi_categories=["x" * 128, "y" * 128]) for index in range(10_000)]
    chunks = list(EventBatch(events, SOURCE, list(range(len(events)))).encode_chunks())
    assert max(map(len, chunks)) <= MAX_CHUNK_BYTES
    assert [event for chunk in chunks for event in EVENT_BATCH_CODEC.decode(chunk).events] == events
    assert [offset for chunk in chunks for offset in EVENT_BATCH_CODEC.decode(chunk).offsets] == list(
        range(len(events))
    )


def test_later_format_version_is_rejected():
    with pytest.raises(TrailcastError, match=r"format (version )?3"):
        EVENT_BATCH_CODEC.decode(b"\x03" + EVENT_BATCH_CODEC.encode(EventBatch())[1:])
