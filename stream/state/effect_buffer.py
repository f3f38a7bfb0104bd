"""The outputs that a partition accumulates while it applies batches."""

from collections import defaultdict

from trailcast.stream.schema.event_batches import BatchEntry, EventBatch, SweepEntry
from trailcast.stream.schema.events import Correction
from trailcast.stream.schema.outputs import RejectedRecord, Trail
from trailcast.stream.schema.training_records import TrainingRecord
from trailcast.stream.state.cursor import Cursor
from trailcast.stream.state.effects import Effects, PredictionRequest
from trailcast.stream.state.routing import find_partitions


class EffectBuffer:
    """The lists are those of `Effects`. `event_counts` is as in `Partition`."""

    def __init__(self, partition_index: int, partition_count: int, cursor: Cursor) -> None:
        self.requests: list[PredictionRequest] = []
        self.trails: list[Trail] = []
        self.training_records: list[TrainingRecord] = []
        self.rejected: list[RejectedRecord] = []
        self.erased_users: list[str] = []
        self.corrections: list[Correction] = []
        self.event_counts: dict[str, int] = defaultdict(int)
        self._forwarded: dict[tuple[int, int | None], EventBatch] = {}
        self._partition_index, self._partition_count, self._cursor = partition_index, partition_count, cursor

    def forward_entry(self, entry: BatchEntry) -> None:
        """Send `entry` to the partitions that own it. They apply it once, even if the current batch is reapplied."""
        batch_offset = self._cursor.offset
        for index in find_partitions(entry, self._partition_count):
            empty_batch = EventBatch(origin=(self._partition_index, batch_offset))
            batch = self._forwarded.setdefault((index, batch_offset), empty_batch)
            batch.offsets.append(len(batch.events))
            batch.events.append(entry)

    def append_sweep_entry(self, entry: SweepEntry) -> None:
        """Send `entry` to this partition's own log. It may be applied more than once."""
        self._forwarded.setdefault((self._partition_index, None), EventBatch()).events.append(entry)

    def discard_requests(self, user_id: str) -> None:
        self.requests = [request for request in self.requests if request.user != user_id]

    def take_trails(self) -> list[Trail]:
        trails, self.trails = self.trails, []
        return trails

    def take_effects(self) -> Effects:
        effects = Effects(
            requests=tuple(self.requests),
            trails=tuple(self.trails),
            training_records=tuple(self.training_records),
            rejected=tuple(self.rejected),
            erased_users=tuple(self.erased_users),
            corrections=tuple(self.corrections),
            forwarded=tuple([(index, batch) for (index, _), batch in self._forwarded.items()]),
        )
        self.requests, self.trails, self.training_records = [], [], []
        self.rejected, self.erased_users, self.corrections, self._forwarded = [], [], [], {}
        return effects
