"""Counting the input records that intake has forwarded to a partition, but that never arrived there.

Intake ends each batch with a `RoutedCount`, and repeats it periodically. A partition counts the records that it has
received, so the difference reveals every batch that expired unread, or that was skipped because the log was truncated
and grew again.
"""

from bisect import bisect_right
from collections.abc import Sequence

from trailcast.stream.schema.event_batches import BatchEntry, EventBatch, RoutedCount, SourcePartition
from trailcast.stream.schema.events import PoiEventReplica
from trailcast.stream.schema.outputs import RejectedRecord
from trailcast.stream.state.cursor import Cursor

LOST_OUTCOME = "lost"


def count_input_records(entries: Sequence[BatchEntry]) -> int:
    """Return the number of `entries` whose outcome the receiving partition counts."""
    entry_types = list(map(type, entries))
    return len(entries) - entry_types.count(PoiEventReplica) - entry_types.count(RoutedCount)


def count_missing_records(cursor: Cursor, batch: EventBatch, last_applied_offset: int) -> int:
    """Add the records of `batch` after `last_applied_offset` to `cursor`, and return how many are missing."""
    if not batch.source or batch.offsets[-1] <= last_applied_offset:
        return 0
    source_key, routed = batch.source.key, batch.events[-1]
    new_count = count_input_records(batch.events[bisect_right(batch.offsets, last_applied_offset) :])
    previous = cursor.received_counts.get(source_key)
    if not isinstance(routed, RoutedCount):  # A later chunk of the same batch has it.
        if previous:
            cursor.received_counts[source_key] = RoutedCount(previous.start_offset, previous.record_count + new_count)
        return 0
    cursor.received_counts[source_key] = routed
    if not previous and routed.start_offset > last_applied_offset:
        return max(routed.record_count - new_count, 0)
    if previous and previous.start_offset == routed.start_offset:
        return max(routed.record_count - previous.record_count - new_count, 0)
    return 0  # Intake has restarted its count, so the two are not comparable.


def build_loss_record(source: SourcePartition, offset: int, missing_count: int) -> RejectedRecord:
    detail = (
        f"{missing_count} records up to offset {offset} were forwarded by intake, "
        "but their event batches expired or were truncated before a worker read them"
    )
    return RejectedRecord(LOST_OUTCOME, None, detail, source.topic, source.partition_index, offset)
