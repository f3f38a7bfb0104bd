"""Holding and releasing a deployment's trails, so that only one of two deployments closes any day."""

from contextlib import closing

from trailcast.stream.kafka.admin.batch_writer import BatchWriter
from trailcast.stream.kafka.backup.group_offsets import wait_for_commits
from trailcast.stream.schema.event_batches import EventBatch, TrailHold
from trailcast.stream.settings.kafka import KafkaSettings


def set_trail_hold(settings: KafkaSettings, is_held: bool) -> None:
    """Stop or resume the closing of days, and wait until every partition has checkpointed the change."""
    with closing(BatchWriter(settings)) as writer:
        writer.send_batches((index, EventBatch([TrailHold(is_held)])) for index in range(writer.partition_count))
    wait_for_commits(settings, "worker", writer.end_offsets)
