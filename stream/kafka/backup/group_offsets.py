"""The committed offsets of the service's consumer groups."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing

from kafka import OffsetAndMetadata, TopicPartition
from kafka.errors import NoError

from trailcast.errors import TrailcastError
from trailcast.stream.backup.directory import ResumePosition
from trailcast.stream.kafka.admin.topics import fetch_topic_ids
from trailcast.stream.kafka.client import connection
from trailcast.stream.kafka.intake.input_reader import InputPosition
from trailcast.stream.settings.kafka import KafkaSettings, get_input_topics
from trailcast.stream.state.cursor import Cursor

GroupOffsets = dict[TopicPartition, OffsetAndMetadata]
_POLL_INTERVAL_SECONDS = 0.2
_COMMIT_TIMEOUT_SECONDS = 3
_PROGRESS_TIMEOUT_SECONDS = 120


def wait_for_commits(settings: KafkaSettings, role: str, end_offsets: Mapping[TopicPartition, int]) -> None:
    """Wait until `role` has committed `end_offsets`. Raises `TrailcastError` if it stops making progress."""

    def is_committed(offsets: GroupOffsets) -> bool:
        return all(
            (offsets[partition].offset if partition in offsets else 0) >= end_offset
            for partition, end_offset in end_offsets.items()
        )

    if not is_committed(_wait_for_offsets(settings, role, is_committed, _PROGRESS_TIMEOUT_SECONDS)):
        raise TrailcastError(
            f"the {role} role made no progress for {_PROGRESS_TIMEOUT_SECONDS} s; "
            "check that the service is running, and repeat the command"
        )


def wait_for_intake(settings: KafkaSettings) -> None:
    """Wait until intake has forwarded everything that its input topics hold now."""
    wait_for_commits(settings, "intake", fetch_end_offsets(settings, _list_input_topics(settings)))


def fetch_end_offsets(settings: KafkaSettings, topics: Iterable[str]) -> dict[TopicPartition, int]:
    """Return the end offset of each partition of those `topics` that exist."""
    with connection.create_admin_client(settings) as admin:
        descriptions = [topic for topic in admin.describe_topics(list(topics)) if not topic["error_code"]]
    partitions = [
        TopicPartition(topic["name"], index) for topic in descriptions for index in range(len(topic["partitions"]))
    ]
    with closing(connection.create_consumer(settings)) as consumer:
        return consumer.end_offsets(partitions) if partitions else {}


def fetch_input_positions(settings: KafkaSettings, cursors: Sequence[Cursor]) -> list[ResumePosition]:
    """Return intake's committed positions, once they are past all events that `cursors` have applied.

    An intake that was killed never commits those. A restored service then drops the repeated events as duplicates.
    """

    def convert_offsets(offsets: GroupOffsets) -> Iterator[ResumePosition]:
        for (topic, index), commit in sorted(offsets.items()):
            if topic in topic_ids:
                position = InputPosition.from_commit(commit, topic_ids[topic])
                yield ResumePosition(topic, position.topic_id, index, position.offset, position.leader_epoch)

    def is_past_cursors(offsets: GroupOffsets) -> bool:
        return all(
            position.offset > cursor.source_offsets.get(f"{position.topic_id}/{position.partition_index}", -1)
            for position in convert_offsets(offsets)
            for cursor in cursors
        )

    with connection.create_admin_client(settings) as admin:
        topic_ids = fetch_topic_ids(admin, _list_input_topics(settings))
    return list(convert_offsets(_wait_for_offsets(settings, "intake", is_past_cursors, _COMMIT_TIMEOUT_SECONDS)))


def commit_input_positions(settings: KafkaSettings, positions: list[ResumePosition]) -> list[str]:
    """Make intake resume at those `positions` whose topics are on this cluster, and return the topics' names."""
    with connection.create_admin_client(settings) as admin:
        topic_ids = fetch_topic_ids(admin, {position.topic for position in positions})
        offsets = {
            TopicPartition(position.topic, position.partition_index): InputPosition(
                position.topic_id, position.offset, leader_epoch=position.leader_epoch
            ).to_commit()
            for position in positions
            if topic_ids.get(position.topic) == position.topic_id
        }
        results = admin.alter_group_offsets(settings.prefix + "intake", offsets)
    if errors := {error.__name__ for error in results.values() if error is not NoError}:
        raise TrailcastError(
            f"Kafka rejected the offsets of group {settings.prefix}intake ({min(errors)}); "
            "stop `trailcast run` under this --prefix, and repeat the command"
        )
    return sorted({partition.topic for partition in offsets})


def _list_input_topics(settings: KafkaSettings) -> set[str]:
    """Return the topics that intake reads, including those that `settings` does not name."""
    group = settings.prefix + "intake"
    with connection.create_admin_client(settings) as admin:
        return {*get_input_topics(settings), *(partition.topic for partition in admin.list_group_offsets(group)[group])}


def _wait_for_offsets(
    settings: KafkaSettings, role: str, condition: Callable[[GroupOffsets], bool], timeout_seconds: float
) -> GroupOffsets:
    """Return the offsets of `role` once they meet `condition`, or have not changed for `timeout_seconds`."""
    group = settings.prefix + role
    previous_offsets, deadline = None, 0.0
    with connection.create_admin_client(settings) as admin:
        while not condition(offsets := admin.list_group_offsets(group)[group]):
            if offsets != previous_offsets:
                previous_offsets, deadline = offsets, time.monotonic() + timeout_seconds
            elif time.monotonic() > deadline:
                break
            time.sleep(_POLL_INTERVAL_SECONDS)
    return offsets
