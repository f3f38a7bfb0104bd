"""Flow control for the `backfill` topic, so that history never queues ahead of live events for long."""

import math
from collections import defaultdict, deque
from collections.abc import Hashable, Mapping
from typing import Generic, NamedTuple, TypeVar

Source = TypeVar("Source", bound=Hashable)
Record = TypeVar("Record")

TARGET_DELAY_SECONDS = 0.4
"""The time in which the workers should checkpoint a slice. A live event waits less than this behind slices."""
MAX_PENDING_SLICES = 2
"""Per source. The workers apply one slice while the acknowledgment of the previous one is on its way."""
MIN_SLICE_SIZE, MAX_SLICE_SIZE = 400, 16_000
"""For one slice of every source together. Below the minimum, a checkpoint's fixed cost dominates the delay."""
_GROWTH_FACTOR, _DECAY_FACTOR = 1.05, 0.9


class _PendingSlice(NamedTuple):
    """`batch_offsets` holds the offset of the slice's last event batch in each user partition."""

    send_time: float
    batch_offsets: Mapping[int, int]


class BackfillPacer(Generic[Source, Record]):
    """Releases the records of each source partition in slices, as fast as the workers checkpoint them.

    The slice size adapts to the workers' spare capacity. Times are in seconds, from a monotonic clock.
    """

    def __init__(self) -> None:
        self.buffers: dict[Source, list[Record]] = {}
        """The records that have been polled and not yet released. No list is empty."""
        self._pending_slices: dict[Source, deque[_PendingSlice]] = defaultdict(deque)
        self._slice_size = float(MIN_SLICE_SIZE)

    def add_records(self, source: Source, records: list[Record]) -> None:
        self.buffers.setdefault(source, []).extend(records)

    def get_wait_seconds(self, now: float) -> float | None:
        """Return the age of the newest slice that the workers have not checkpointed, or None if there is none."""
        return min((now - slices[-1].send_time for slices in self._pending_slices.values() if slices), default=None)

    def take_slices(self) -> dict[Source, list[Record]]:
        """Return the next slice of each source that may send one. Pass each to `mark_sent`."""
        busy_sources = self.buffers.keys() | {source for source, pending in self._pending_slices.items() if pending}
        size, slices = math.ceil(self._slice_size / max(len(busy_sources), 1)), {}
        for source in [source for source in self.buffers if len(self._pending_slices[source]) < MAX_PENDING_SLICES]:
            records = self.buffers.pop(source)
            slices[source] = records[:size]
            if len(records) > size:
                self.buffers[source] = records[size:]
        return slices

    def mark_sent(self, source: Source, batch_offsets: Mapping[int, int], now: float) -> None:
        if batch_offsets:
            self._pending_slices[source].append(_PendingSlice(now, batch_offsets))

    def acknowledge_slices(self, next_offsets: Mapping[int, int], now: float) -> None:
        """Complete the slices that precede `next_offsets`, the workers' committed offset in each user partition."""
        for source, slices in self._pending_slices.items():
            while slices and all(next_offsets.get(index, 0) > end for index, end in slices[0].batch_offsets.items()):
                factor = _GROWTH_FACTOR if now - slices.popleft().send_time < TARGET_DELAY_SECONDS else _DECAY_FACTOR
                # Only a source with more records shows how large a slice the workers can take.
                if source in self.buffers or factor < 1:
                    self._slice_size = min(max(self._slice_size * factor, MIN_SLICE_SIZE), MAX_SLICE_SIZE)
