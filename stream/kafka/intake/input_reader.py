"""Reading the input topics from durable positions, and detecting the records that Kafka has lost."""

import logging
from collections.abc import Callable
from typing import Any, Self

import msgspec
from kafka import KafkaConsumer, OffsetAndMetadata, TopicPartition
from kafka.errors import (
    CommitFailedError,
    KafkaTimeoutError,
    LogTruncationError,
    NoOffsetForPartitionError,
    OffsetOutOfRangeError,
    RebalanceInProgressError,
)

from trailcast.stream import metrics
from trailcast.stream.kafka.compat.kafka_python_patches import ParsedRecord, seek_with_epoch
from trailcast.stream.kafka.stores.metadata_store import POSITION_PARTITION, read_metadata
from trailcast.stream.schema.event_batches import RoutedCount
from trailcast.stream.schema.outputs import RejectedRecord
from trailcast.stream.settings.kafka import KafkaSettings, get_input_topics

log = logging.getLogger(__name__)
_COMMIT_TIMEOUT_MS = 5000
_OFFSET_FETCH_TIMEOUT_MS = 30_000
_MAX_METADATA_LENGTH = 4096
"""The default of the broker's `offset.metadata.max.bytes`."""


class InputPosition(msgspec.Struct):
    """How far an input partition has been forwarded, and the outcomes that intake decided before that offset.

    Attributes:
        topic_id: Kafka's id of the topic, by which an offset from a deleted topic of the same name is recognized.
        offset: The next offset to forward.
        leader_epoch: That of the record before `offset`, or -1 if unknown. It reveals a truncation.
        count_start_offset: The offset at which `routed_counts` began.
        routed_counts: The number of records that have been forwarded to each user partition, by its index.
    """

    topic_id: str
    offset: int = 0
    skipped_count: int = 0
    rejected_count: int = 0
    lost_count: int = 0
    leader_epoch: int = -1
    count_start_offset: int = 0
    routed_counts: dict[int, int] = {}

    @classmethod
    def from_commit(cls, commit: OffsetAndMetadata, topic_id: str) -> Self:
        """Parse a committed offset. One that an operator has reset has no metadata, and belongs to `topic_id`."""
        committed_topic_id, *fields = (commit.metadata or topic_id).split()
        names = ("skipped_count", "rejected_count", "lost_count", "leader_epoch", "count_start_offset")
        values: dict[str, Any] = dict(zip(names, map(int, fields), strict=False))
        routed_counts = {index: int(count) for index, count in enumerate(fields[len(names) :]) if count != "0"}
        return cls(committed_topic_id, commit.offset, **values, routed_counts=routed_counts)

    def to_commit(self) -> OffsetAndMetadata:
        """The routed counts are left out if they exceed Kafka's limit. They then begin again after a restart."""
        topic_id, offset, *fields, routed_counts = msgspec.structs.astuple(self)
        metadata = " ".join(map(str, (topic_id, *fields)))
        counts = "".join(f" {routed_counts.get(index, 0)}" for index in range(max(routed_counts, default=-1) + 1))
        return OffsetAndMetadata(offset, metadata + counts * (len(metadata + counts) <= _MAX_METADATA_LENGTH), -1)

    def move_to_offset(self, offset: int) -> None:
        """Continue at `offset`, in any leader epoch.

        A rewind may forward records again. Workers drop those, and would count them as lost, so the counts restart.
        """
        if offset < self.offset:
            self.routed_counts = {}
        self.offset, self.leader_epoch = offset, -1

    def add_routed_records(self, partition_index: int, record_count: int) -> RoutedCount:
        """Count records from `offset` on that are sent to a user partition, and return the new total."""
        if not self.routed_counts:
            self.count_start_offset = self.offset
        self.routed_counts[partition_index] = total_count = self.routed_counts.get(partition_index, 0) + record_count
        return RoutedCount(self.count_start_offset, total_count)


def format_position_key(partition: TopicPartition) -> str:
    return f"{partition.topic}/{partition.partition}"


class InputReader:
    """Polls the assigned input partitions. The caller advances `positions` as it forwards the records.

    Args:
        consumer: A group consumer with the compiled parser and no offset reset policy.
        topic_ids: Kafka's id of each input topic.
        report_loss: Publishes a record, and returns once Kafka has acknowledged it.
        discard_buffers: Called when polled records that have not been forwarded will be polled again.
        check_topics: Raises if an input topic no longer has its id. It is called before positions are chosen, since
            a recreated topic would be read from its start under the old id, and its records counted twice.
    """

    def __init__(
        self,
        settings: KafkaSettings,
        consumer: KafkaConsumer,
        topic_ids: dict[str, str],
        report_loss: Callable[[RejectedRecord], None],
        discard_buffers: Callable[[], None],
        check_topics: Callable[[], None],
    ) -> None:
        self.positions: dict[TopicPartition, InputPosition] = {}
        self._settings, self._consumer, self._topic_ids = settings, consumer, topic_ids
        self._report_loss, self._discard_buffers, self._check_topics = report_loss, discard_buffers, check_topics
        self._assignment: tuple[int, set[TopicPartition]] | None = None
        self._last_commits: dict[TopicPartition, OffsetAndMetadata] = {}
        consumer.subscribe(list(get_input_topics(settings)))

    def poll_records(self, timeout_ms: int) -> dict[TopicPartition, list[ParsedRecord]]:
        consumer, records_by_partition = self._consumer, {}
        resume_offsets: dict[TopicPartition, int | None] = {}
        try:
            records_by_partition = consumer.poll(timeout_ms)
        except NoOffsetForPartitionError:
            self._assignment = None
        except LogTruncationError as error:
            resume_offsets = {key: value and value.offset for key, value in error.divergent_offsets.items()}
        except OffsetOutOfRangeError as error:
            resume_offsets = dict.fromkeys(error.args[0])
        if (assignment := (consumer.group_metadata().generation_id, consumer.assignment())) != self._assignment:
            self._load_positions()
            self._assignment = assignment
            return {}
        for partition, resume_offset in resume_offsets.items():
            self._handle_invalid_position(partition, resume_offset)
        return records_by_partition

    def commit_positions(self) -> None:
        """Commit the positions that have changed. Kafka must have acknowledged everything that was forwarded."""
        commits = {partition: position.to_commit() for partition, position in self.positions.items()}
        changed = {key: commit for key, commit in commits.items() if self._last_commits.get(key) != commit}
        try:
            if changed:
                self._consumer.commit(changed, _COMMIT_TIMEOUT_MS)
            self._last_commits = commits
        except (CommitFailedError, RebalanceInProgressError, KafkaTimeoutError) as error:
            log.info("intake's offset commit failed (%s); workers drop any duplicates", type(error).__name__)

    def _load_positions(self) -> None:
        """Seek each assigned partition to its committed position, or to its start."""
        consumer, positions = self._consumer, {}
        for partition in consumer.assignment():
            topic_id = self._topic_ids[partition.topic]
            if commit := consumer.committed(partition, metadata=True, timeout_ms=_OFFSET_FETCH_TIMEOUT_MS):
                position = InputPosition.from_commit(commit, topic_id)
                positions[partition] = position if position.topic_id == topic_id else InputPosition(topic_id)
        if uncommitted_partitions := list(consumer.assignment() - positions.keys()):
            positions |= self._recover_positions(uncommitted_partitions)
        self._check_topics()
        self._discard_buffers()
        self.positions, self._last_commits = positions, {}
        for partition, position in positions.items():
            seek_with_epoch(consumer, partition, position.offset, position.leader_epoch)

    def _recover_positions(self, partitions: list[TopicPartition]) -> dict[TopicPartition, InputPosition]:
        """Return positions for partitions without a committed offset: new ones, or those whose offset has expired.

        All retained records are read, so that deleting the group makes intake read the input again. A position
        before the first retained offset is kept, so that the next poll reports the gap.
        """
        stored_values, positions = read_metadata(self._settings, POSITION_PARTITION), {}
        for partition, start_offset in self._consumer.beginning_offsets(partitions).items():
            topic_id, encoded = self._topic_ids[partition.topic], stored_values.get(format_position_key(partition))
            stored = msgspec.json.decode(encoded, type=InputPosition) if encoded else None
            if not stored:  # What expired from a user's topic before the service first read it is not a loss.
                is_user_topic = partition.topic in self._settings.input_topics
                positions[partition] = InputPosition(topic_id, start_offset if is_user_topic else 0)
            elif stored.topic_id != topic_id:
                positions[partition] = InputPosition(topic_id)
            elif stored.offset <= start_offset:
                positions[partition] = stored
            else:
                positions[partition] = InputPosition(topic_id, start_offset, lost_count=stored.lost_count)
        return positions

    def _handle_invalid_position(self, partition: TopicPartition, divergent_offset: int | None) -> None:
        """Report an expiry or a truncation, and continue with the first record that may not have been forwarded."""
        self._check_topics()
        position = self.positions[partition]
        start_offset = self._consumer.beginning_offsets([partition])[partition]
        resume_offset = max(start_offset, divergent_offset or 0)
        if position.offset < start_offset:
            detail = f"offsets {position.offset} to {start_offset - 1} expired before they were read"
            self._report_input_loss(partition, "expired", detail, position.offset)
            position.lost_count += start_offset - position.offset
        else:
            detail = (
                f"the log was truncated after it had been read up to offset {position.offset}; reading resumes at "
                f"offset {resume_offset}, and any truncated record that had not been read is lost"
            )
            self._report_input_loss(partition, "truncated", detail, resume_offset)
        position.move_to_offset(resume_offset)
        self._consumer.seek(partition, resume_offset)

    def _report_input_loss(self, partition: TopicPartition, reason: str, detail: str, offset: int) -> None:
        log.error("%s partition %d: %s", partition.topic, partition.partition, detail)
        metrics.DATA_LOSS_TIME.labels("input").set_to_current_time()
        self._report_loss(
            RejectedRecord(
                reason=reason,
                field=None,
                detail=detail,
                topic=partition.topic,
                partition=partition.partition,
                offset=offset,
            )
        )
