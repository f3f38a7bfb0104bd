"""A partition that is assigned to this worker, with the outputs that await its next checkpoint."""

from dataclasses import dataclass, field
from typing import NamedTuple

from trailcast.stream.schema.event_batches import EventBatch
from trailcast.stream.schema.outputs import RejectedRecord, encode_json
from trailcast.stream.schema.training_records import TrainingRecord
from trailcast.stream.state.effects import Checkpoint
from trailcast.stream.state.partition import Partition
from trailcast.stream.state.storage.rocksdb_store import RocksDbStore
from trailcast.stream.state.storage.rows import Row


@dataclass
class OutputBuffer:
    """A partition's outputs between two snapshots.

    Recommendations are sent immediately, so only their users are recorded, in `updated_users`.
    """

    trails: list[Row] = field(default_factory=list)
    training_records: list[TrainingRecord] = field(default_factory=list)
    rejected: list[RejectedRecord] = field(default_factory=list)
    corrections: list[Row] = field(default_factory=list)
    forwarded: list[tuple[int, EventBatch]] = field(default_factory=list)
    updated_users: set[str] = field(default_factory=set)


class Snapshot(NamedTuple):
    """The changed rows and the outputs of the batches up to the Kafka offset `last_batch_offset`."""

    changes: Checkpoint
    outputs: OutputBuffer
    last_batch_offset: int


@dataclass
class AssignedPartition:
    partition: Partition
    store: RocksDbStore
    base_offset: int
    """The state identifies a batch by its Kafka offset plus this value."""
    checkpoint_offset: int
    """The Kafka offset of the last batch in the last committed checkpoint."""
    catch_up_offset: int
    """The end offset at assignment. Before it, the state may be older than what the previous owner served."""
    pending_outputs: OutputBuffer = field(default_factory=OutputBuffer)
    committing_outputs: OutputBuffer = field(default_factory=OutputBuffer)
    """The outputs of the snapshot that is being committed."""
    needs_compaction: bool = True
    """Whether the store's files may still hold values that an erasure has replaced."""

    @property
    def next_batch_offset(self) -> int:
        return self.partition.cursor.offset + 1 - self.base_offset

    @property
    def uncommitted_users(self) -> set[str]:
        """The users whose recommendation or tombstone was sent after the last committed checkpoint."""
        return self.committing_outputs.updated_users | self.pending_outputs.updated_users

    def encode_trails(self) -> None:
        """Move the new trails to `pending_outputs`. Call it after each batch, while they are in the CPU cache."""
        trails = self.partition.take_trails()
        self.pending_outputs.trails += [(trail.user.encode(), encode_json(trail)) for trail in trails]

    def take_snapshot(self) -> Snapshot:
        """Begin a checkpoint. Call it only between two batches."""
        self.committing_outputs, self.pending_outputs = self.pending_outputs, OutputBuffer()
        return Snapshot(self.partition.take_changes(), self.committing_outputs, self.next_batch_offset - 1)

    def mark_committed(self, snapshot: Snapshot) -> None:
        self.checkpoint_offset, self.committing_outputs = snapshot.last_batch_offset, OutputBuffer()
