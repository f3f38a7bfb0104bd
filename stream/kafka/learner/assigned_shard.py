"""A shard that is assigned to this learner.

After sending an update, a shard trains again only once a model acknowledges that update. It is checkpointed only
while no update is unacknowledged, so after a crash it rereads the same records and no training data is lost. An
erasure is the exception: it is applied and checkpointed at once, ahead of any backlog.
"""

import logging
import math
import time

import msgspec

from trailcast.errors import TrailcastError
from trailcast.fed_agg.messages import Model, UpdateHeader
from trailcast.stream import metrics
from trailcast.stream.kafka.stores.blob_store import Blob, BlobStore, BlobWriter
from trailcast.stream.kafka.stores.update_store import EVALUATION_BLOB_PREFIX, UPDATE_BLOB_PREFIX
from trailcast.stream.schema.training_records import TRAINING_RECORDS_FORMAT, Erasure
from trailcast.stream.training.shard import Shard

log = logging.getLogger(__name__)
CHECKPOINT_SECONDS = 60
_ERASURE_CHECKPOINT_SECONDS = 5

# Stored blob keys, formatted with the shard's name.
_UPDATE_KEY = UPDATE_BLOB_PREFIX + "{}"
_EVALUATION_KEY = EVALUATION_BLOB_PREFIX + "{}"
_SEGMENT_ROLL_KEY = "{}/nudge"


class AssignedShard:
    """A shard, its next offset in the `examples` topic, and its transactional writers.

    Creating the writers fences the shard's previous owner. Times are from the monotonic clock.
    """

    def __init__(self, shard: Shard, updates: BlobStore, checkpoints: BlobStore, examples_topic_id: str) -> None:
        self.shard = shard
        self.next_offset = 0
        self.evaluated_version = 0
        self.pending_since = time.monotonic()
        self.checkpoint_deadline: float | None = None
        self._examples_topic_id = examples_topic_id
        self._updates, self._checkpoints = updates, checkpoints
        self._update_writer = BlobWriter(updates, f"{shard.name}.updates")
        self._checkpoint_writer = BlobWriter(checkpoints, f"{shard.name}.checkpoints")
        self._sent_sequence = 0
        self._sent_time = time.monotonic()
        self.scanned_offset = 0
        """The erasures before this offset have been applied, even if it is beyond `next_offset`."""
        self._erasure_offsets: dict[int, int] = {}
        """The offset of each user's last erasure that has been applied ahead of `next_offset`."""
        self._has_unsaved_erasure = self._has_update_data = False

    @property
    def has_unacknowledged_update(self) -> bool:
        return self._sent_sequence > self.shard.model.header.get_last_sequence(self.shard.name)

    def is_checkpoint_due(self, now: float) -> bool:
        is_allowed = self._has_unsaved_erasure or not self.has_unacknowledged_update
        return is_allowed and self.checkpoint_deadline is not None and self.checkpoint_deadline <= now

    def is_update_overdue(self, timeout_seconds: float) -> bool:
        """Return whether no model has acknowledged the last update in time.

        Raises:
            TrailcastError: The update is overdue and missing from its topic. After a restart, the shard trains again.
        """
        if not self.has_unacknowledged_update or time.monotonic() < self._sent_time + timeout_seconds:
            return False
        self._updates.poll_manifests()
        if _UPDATE_KEY.format(self.shard.name) not in self._updates.manifests:
            raise TrailcastError(f"the last update of {self.shard.name} is missing from topic {self._updates.topic}")
        return True

    def restore_state(self, start_offset: int, end_offset: int) -> None:
        """Restore the checkpoint, if its offset is between the partition's `start_offset` and `end_offset`.

        Otherwise start empty: the missing records may have erased users that the checkpoint holds.
        """
        name, self.next_offset = self.shard.name, start_offset
        if last_update := self._updates.manifests.get(_UPDATE_KEY.format(name)):
            self._sent_sequence = msgspec.json.decode(last_update.metadata, type=UpdateHeader).sequence
            self._has_update_data = bool(last_update.size)
        if not (manifest := self._checkpoints.manifests.get(name)):
            return
        topic_id, offset = msgspec.json.decode(manifest.metadata, type=tuple[str, int])
        if topic_id != self._examples_topic_id or not start_offset <= offset <= end_offset:
            log.error(
                "%s: unread examples were lost (checkpoint: topic id %s, offset %d; Kafka: topic id %s, offsets %d to "
                "%d); starting with no user vectors and an empty training buffer",
                name,
                topic_id,
                offset,
                self._examples_topic_id,
                start_offset,
                end_offset,
            )
            metrics.DATA_LOSS_TIME.labels("examples").set_to_current_time()
            self._schedule_erasure_checkpoint()
        elif checkpoint := self._checkpoints.read_blob(name):
            self.next_offset = self.shard.restore_checkpoint(checkpoint)
        else:
            raise TrailcastError(
                f"the checkpoint of {name} is incomplete; delete the topic {self._checkpoints.topic} to start with "
                "empty shards"
            )

    def consume_record(self, offset: int, value: bytes) -> None:
        if offset < self.next_offset:
            return
        if offset > self.next_offset:
            raise TrailcastError(
                f"{self.shard.name}: examples at offsets {self.next_offset} to {offset - 1} expired unread"
            )
        if not self.shard.pending.visit_count:
            self.pending_since = time.monotonic()
        records = TRAINING_RECORDS_FORMAT.decode(value)
        if self._erasure_offsets:
            self._erasure_offsets = {user: last for user, last in self._erasure_offsets.items() if last > offset}
            records = [record for record in records if getattr(record, "user", None) not in self._erasure_offsets]
        if self.shard.add_records(records):
            self._schedule_erasure_checkpoint()
        self.next_offset = offset + 1
        self._schedule_checkpoint(CHECKPOINT_SECONDS)

    def apply_erasures(self, offset: int, erasures: list[Erasure]) -> None:
        """Apply the erasures of a record that has not been consumed, and drop those users' records up to it."""
        self.scanned_offset = offset + 1
        if erasures:
            self.shard.add_records([*erasures])
            self._erasure_offsets |= {erasure.user: offset for erasure in erasures}
            self._schedule_erasure_checkpoint()

    def send_update(self) -> None:
        with metrics.TRAINING_DURATION.time():
            update = self.shard.train_round()
        encoded = update.to_bytes()
        self._update_writer.write_blobs({_UPDATE_KEY.format(self.shard.name): Blob(update.header, encoded)})
        self._sent_sequence, self._sent_time = update.header.sequence, time.monotonic()
        self._has_update_data = True
        self._schedule_checkpoint(CHECKPOINT_SECONDS)
        metrics.UPDATE_BYTES.labels("aggregator").inc(len(encoded))

    def send_evaluation(self, candidate: Model) -> None:
        result = self.shard.evaluate_candidate(candidate)
        self._update_writer.write_blobs({_EVALUATION_KEY.format(self.shard.name): Blob(result)})
        self.evaluated_version = candidate.version

    def write_checkpoint(self) -> None:
        blob = Blob((self._examples_topic_id, self.next_offset), self.shard.create_checkpoint(self.next_offset))
        self._checkpoint_writer.write_blobs({self.shard.name: blob})
        self.checkpoint_deadline, self._has_unsaved_erasure = None, False
        if self.has_unacknowledged_update:
            self._schedule_checkpoint(_ERASURE_CHECKPOINT_SECONDS)
        elif self._has_update_data:
            self._delete_update_data()

    def force_segment_roll(self) -> None:
        """Write a placeholder, so that old checkpoints, which may hold erased users, are compacted.

        Kafka compacts only segments that a later record has closed.
        """
        self._checkpoint_writer.write_blobs({_SEGMENT_ROLL_KEY.format(self.shard.name): Blob(None, b"-")})

    def close(self) -> None:
        self._update_writer.close()
        self._checkpoint_writer.close()

    def _delete_update_data(self) -> None:
        """Keep only the header of an acknowledged update, whose rows may be those of a POI that is erased later."""
        key = _UPDATE_KEY.format(self.shard.name)
        if manifest := self._updates.manifests.get(key):
            self._update_writer.write_blobs({key: Blob(manifest.metadata)})
        self._has_update_data = False

    def _schedule_erasure_checkpoint(self) -> None:
        self._has_unsaved_erasure = True
        self._schedule_checkpoint(_ERASURE_CHECKPOINT_SECONDS)

    def _schedule_checkpoint(self, max_delay_seconds: float) -> None:
        self.checkpoint_deadline = min(time.monotonic() + max_delay_seconds, self.checkpoint_deadline or math.inf)
