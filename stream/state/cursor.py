"""A partition's position in its log of batches."""

import msgspec

from trailcast.stream.schema.codec import VersionedCodec
from trailcast.stream.schema.event_batches import EventBatch, RoutedCount, TrailHold
from trailcast.stream.state.storage.rows import ROW_HEADER

CURSOR_KEY = b"c"


class Cursor(msgspec.Struct, array_like=True):
    """A partition's progress. Times are in epoch milliseconds. The field order is a stored format.

    Attributes:
        offset: The offset of the last batch applied.
        source_offsets: The last offset applied from each input partition. Intake may send an event twice.
        origin_positions: The last batch offset and sequence number applied from each forwarding partition.
        pending_merge_offset: The batch offset of the last POI merge until a sweep has found all its visitors, else -1.
        source_epochs: The leader epoch that each of `source_offsets` belongs to. Offsets repeat after a truncation.
        held_at: The stream time at which a `TrailHold` stopped the timeouts, or 0.
        received_counts: The records received from each input partition. See `count_missing_records`.
    """

    offset: int = -1
    stream_time: int = 0
    source_offsets: dict[str, int] = {}
    open_day_count: int = 0
    erased_at: int = 0
    origin_positions: dict[int, tuple[int, int]] = {}
    pending_merge_offset: int = -1
    source_epochs: dict[str, int] = {}
    held_at: int = 0
    received_counts: dict[str, RoutedCount] = {}

    @property
    def timeout_time(self) -> int:
        """The time at which timeouts are evaluated."""
        return self.held_at or self.stream_time

    def set_hold(self, hold: TrailHold) -> None:
        self.held_at = (self.held_at or (1 if hold.is_restore else self.stream_time)) if hold.is_held else 0

    def advance_sender(self, batch: EventBatch) -> int:
        """Record `batch` as applied, and return the highest of its `offsets` that had been applied before, or -1."""
        if batch.source:
            source_key = batch.source.key
            epoch, last_epoch = batch.source.leader_epoch, self.source_epochs.get(source_key, 0)
            if epoch < last_epoch:
                return batch.offsets[-1]
            last_offset = self.source_offsets.get(source_key, -1) if epoch == last_epoch else -1
            self.source_epochs[source_key] = epoch
            self.source_offsets[source_key] = max(last_offset, batch.offsets[-1])
            return last_offset
        if batch.origin:
            partition_index, batch_offset = batch.origin
            last_position = self.origin_positions.get(partition_index, (-1, -1))
            self.origin_positions[partition_index] = max(last_position, (batch_offset, batch.offsets[-1]))
            if batch_offset < last_position[0]:
                return batch.offsets[-1]
            return last_position[1] if batch_offset == last_position[0] else -1
        return -1


CURSOR_CODEC: VersionedCodec[Cursor] = VersionedCodec("a partition cursor row", 2, Cursor)


def decode_cursor(encoded_row: bytes) -> Cursor:
    return CURSOR_CODEC.decode(encoded_row, ROW_HEADER.size)
