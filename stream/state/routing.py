"""The partitions to which the entries of event batches belong."""

from collections.abc import Iterable, Iterator, Sequence

from trailcast.stream.intake import replicate_event
from trailcast.stream.schema.event_batches import (
    AliasErasure,
    BatchEntry,
    EventBatch,
    ImportedPoi,
    ImportedPrivateVotes,
    ImportedRow,
    ImportedUser,
    ImportMarker,
    RefreshRequest,
    RoutedCount,
    SweepEntry,
    TrailHold,
    UserTransfer,
    get_partition_index,
)
from trailcast.stream.schema.events import PoiEvent, PoiEventReplica, get_event_key

_MAX_BUFFERED_ENTRIES = 2000
_MAX_BUFFERED_BYTES = 2**23


def find_partitions(entry: BatchEntry, partition_count: int) -> Sequence[int]:
    """Return the indices of the partitions that apply `entry`.

    There are none for the entries that have a meaning only in the log that they were written to.
    """
    if isinstance(entry, ImportedUser | AliasErasure):
        routing_hash = entry.address.routing_hash
        return range(partition_count) if routing_hash is None else (routing_hash % partition_count,)
    if isinstance(entry, ImportedPoi | ImportMarker | PoiEventReplica | TrailHold):
        return range(partition_count)
    if isinstance(entry, ImportedPrivateVotes):
        return (entry.poi_key % partition_count,)
    if isinstance(entry, SweepEntry | ImportedRow | RoutedCount):
        return ()
    key = entry.user if isinstance(entry, RefreshRequest | UserTransfer) else get_event_key(entry)
    return (get_partition_index(key, partition_count),)


def route_entries(entries: Iterable[BatchEntry], partition_count: int) -> Iterator[tuple[int, EventBatch]]:
    """Group `entries` into batches, each with its partition index. Each partition's entries keep their order."""
    batches: dict[int, EventBatch] = {}
    buffered_bytes = 0
    for entry_count, entry in enumerate(entries, 1):
        for index in find_partitions(entry, partition_count):
            batches.setdefault(index, EventBatch()).events.append(entry)
        if isinstance(entry, PoiEvent):
            for index, replica in replicate_event(entry, partition_count):
                batches.setdefault(index, EventBatch()).events.append(replica)
        buffered_bytes += len(entry.state) if isinstance(entry, ImportedUser) else 0
        if buffered_bytes > _MAX_BUFFERED_BYTES or not entry_count % _MAX_BUFFERED_ENTRIES:
            yield from batches.items()
            batches, buffered_bytes = {}, 0
    yield from batches.items()
