"""Faults of the input topic and its producers."""

import os
from contextlib import suppress

from confluent_kafka.admin import NewPartitions, NewTopic


def send_compressed_input(codec, harness):
    harness.traffic.send_events(100, **{"compression.type": codec, "linger.ms": 50})


def send_transactional_input(harness):
    harness.removed_record_count -= harness.traffic.send_transactions()


def recreate_input_topic(harness):
    topic = harness.prefix + "events"
    with harness.traffic.pause_sending():
        harness.wait_until_consistent()
        harness.removed_record_count = harness.traffic.record_count
        harness.delete_topic("events")
        config = {"message.timestamp.type": "LogAppendTime"}
        new_topic = NewTopic(topic, harness.rng.randint(1, 4), len(harness.brokers), config=config)
        harness.admin.create_topics([new_topic])[topic].result()
        harness.wait_until(lambda: harness.list_partitions("events"), "the new topic")
    harness.traffic.send_events(harness.rng.choice((1, 300)))


def add_input_partition(harness):
    topic, partition_count = harness.prefix + "events", len(harness.list_partitions("events")) + 1
    with harness.traffic.pause_sending():
        harness.admin.create_partitions([NewPartitions(topic, partition_count)])[topic].result()
        harness.wait_until(lambda: len(harness.list_partitions("events")) == partition_count, "the new partition")
    harness.traffic.send_events(50)


def expire_input(harness, expire_offsets=False):
    """Delete input records before intake reads them. The service must report the loss on the rejected topic."""
    with harness.traffic.pause_sending():
        harness.traffic.send_events(100)
        harness.wait_until_consistent()
        start_index = len(harness.output.rejected_records)
        assert harness.service.stop() == 0
        harness.traffic.send_discarded_visits(5)
        harness.truncate_topic("events")
        if expire_offsets:
            harness.delete_group("intake")
        harness.service.start(wait=False)
    _wait_for_rejection("expired", start_index, harness)


def truncate_input_log(harness):
    """Cut processed records off the input's log files, so that Kafka assigns their offsets to new events."""
    (broker,) = harness.brokers
    with harness.traffic.pause_sending():
        segment_paths = list(broker.data_dir.glob(f"log/{harness.prefix}events-*[0-9]/*.log"))
        segment_sizes = [path.stat().st_size for path in segment_paths]
        harness.traffic.send_events(100)
        harness.wait_until_consistent()
        start_index, end_offset_sum = len(harness.output.rejected_records), sum(harness.read_end_offsets("events"))
        broker.kill()
        for path, size in zip(segment_paths, segment_sizes, strict=True):
            with suppress(FileNotFoundError):  # The segment had expired.
                os.truncate(path, size)
        broker.start()
        harness.removed_record_count += end_offset_sum - sum(harness.read_end_offsets("events"))
        harness.traffic.send_events(harness.rng.choice((30, 300)))
    _wait_for_rejection("truncated", start_index, harness)


def _wait_for_rejection(reason, start_index, harness):
    harness.wait_until(
        lambda: any(record["reason"] == reason for record in harness.output.rejected_records[start_index:]),
        f"a rejected record with reason={reason}",
    )
