"""The whole pipeline in one process, with event time as stream time. Each visit is predicted before it is learned."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from trailcast.fed_agg.aggregator import Aggregator
from trailcast.fed_agg.erasure import erase_unreferenced_rows
from trailcast.fed_agg.messages import Model
from trailcast.learners.core.visit_records import VISIT_DTYPE
from trailcast.stream.intake import replicate_event, route_event
from trailcast.stream.schema.event_batches import EventBatch
from trailcast.stream.schema.events import AppUse, Departure, Event, PoiMetadataEvent, Position, Visit
from trailcast.stream.schema.outputs import Recommendation, RejectedRecord, Trail
from trailcast.stream.schema.training_records import TrainingRecord, group_by_shard
from trailcast.stream.serving.recommender import PredictionTime, Recommender, decode_recommendation, get_visited_keys
from trailcast.stream.settings import Settings
from trailcast.stream.state.cursor import CURSOR_KEY, decode_cursor
from trailcast.stream.state.effects import Effects, PredictionRequest
from trailcast.stream.state.partition import Partition
from trailcast.stream.state.pois.poi_statistics import apply_poi_row
from trailcast.stream.state.routing import route_entries
from trailcast.stream.state.state_export import iterate_state_entries
from trailcast.stream.state.storage.memory_store import MemoryStore
from trailcast.stream.training.round_trigger import PendingCounts, RoundTrigger
from trailcast.stream.training.text_encoder import get_text_encoder

if TYPE_CHECKING:
    from trailcast.stream.training.shard import Shard

CHECKPOINT_INTERVAL_MS = 1000
"""As in the service, the catalog counts a visit only after the next checkpoint."""
SWEEP_INTERVAL_MS = 600_000
MAX_BATCH_EVENT_COUNT, MAX_BATCH_DURATION_MS = 256, 3_600_000
"""The limits of a batch in `process_events`. No checkpoint, sweep or training round happens within a batch."""
_BatchedEvent = Visit | AppUse | Departure | Position


class ReplayOutputs(NamedTuple):
    """`records` holds the JSON of the recommendation for each of `requests`."""

    requests: list[PredictionRequest]
    records: list[bytes]
    trails: list[Trail]
    rejected: list[RejectedRecord]
    erased_users: list[str]

    @property
    def recommendations(self) -> list[Recommendation]:
        return list(map(decode_recommendation, self.records))


class Replay:
    """Runs the service's partitions, recommender, shards and aggregator on events that are given in time order.

    Training stops at `freeze_at`, in epoch milliseconds. Histories and POI statistics continue to be updated.
    Idle users do not expire, because one misdated event would then erase all others.
    """

    def __init__(self, settings: Settings, freeze_at: int | None = None) -> None:
        self.settings = settings
        self.stores = [MemoryStore() for _ in range(settings.windows.partitions)]
        self.partitions = self._open_partitions()
        self.recommender = Recommender(settings)
        self.recommender.isolates_new_pois = True
        self.aggregator = Aggregator(settings.rounds, settings.get_model_config())
        self.shards: list[Shard] = []
        self._round_trigger = RoundTrigger(settings.rounds)
        self._freeze_at = freeze_at
        self._is_training = True
        self._training_records: list[TrainingRecord] = []
        self._pending = PendingCounts()
        self._trained_visit_count = 0
        self._changed_partitions: set[int] = set()
        self._outputs = ReplayOutputs([], [], [], [], [])
        self._effects: list[Effects] = []
        self._prediction_times: list[PredictionTime | None] = []
        self._stream_time = self._event_time = self._last_checkpoint_time = self._last_sweep_time = 0

    @classmethod
    def from_saved_state(cls, settings: Settings, model: Model, partition_rows: list[dict[bytes, bytes]]) -> "Replay":
        """Continue a saved replay, with training disabled. `settings` may have another number of partitions."""
        replay = cls(settings)
        replay._is_training = False
        saved_stores = [MemoryStore() for _ in partition_rows]
        for store, rows in zip(saved_stores, partition_rows, strict=True):
            store.write_rows(rows.items())
        cursor_rows = [row for store in saved_stores if (row := store.get(CURSOR_KEY))]
        replay._stream_time = max((decode_cursor(row).stream_time for row in cursor_rows), default=0)
        if len(saved_stores) == len(replay.stores):
            replay._open_stores(saved_stores)
        else:
            replay._import_stores(saved_stores)
        replay.serve_model(model)
        return replay

    @property
    def event_counts(self) -> Counter[str]:
        return sum((Counter(partition.event_counts) for partition in self.partitions), Counter())

    def process_events(self, timed_events: Iterable[tuple[Event, PredictionTime | None]]) -> Iterator[ReplayOutputs]:
        """Apply events in batches, and yield the outputs of each. `PredictionTime` is that of the user's next visit.

        Whether an event starts a batch depends only on it and on earlier events. A correction or `poi` event is a batch
        of its own. The departure that `split_departures` derived from a rejected visit is skipped.
        """
        rejected_visits: set[tuple[str, str | None]] = set()
        event_count = start_time = stop_time = 0
        for event, prediction_time in timed_events:
            if rejected_visits and isinstance(event, Departure) and (event.user, event.visit_id) in rejected_visits:
                rejected_visits.remove((event.user, event.visit_id))
                continue  # It would end the earlier visit that has the same id.
            time = event.timestamp_ms if isinstance(event, _BatchedEvent) else None
            if event_count and (
                time is None or not start_time <= time < stop_time or event_count >= MAX_BATCH_EVENT_COUNT
            ):
                event_count = 0
                yield self._take_outputs()
            if not event_count:
                start_time, stop_time = (0, 0) if time is None else (time, time + MAX_BATCH_DURATION_MS)
                if self._freeze_at is not None and self._is_training:
                    stop_time = min(stop_time, self._freeze_at)
            if self._apply_event(event, prediction_time, is_batch_start=not event_count) and isinstance(event, Visit):
                rejected_visits.add((event.user, event.id))
            event_count += 1
        if event_count:
            yield self._take_outputs()

    def process_event(self, event: Event, prediction_time: PredictionTime | None = None) -> ReplayOutputs:
        """Apply one event as a batch of its own."""
        (outputs,) = self.process_events([(event, prediction_time)])
        return outputs

    def complete_pending_work(self) -> ReplayOutputs:
        """Checkpoint and sweep now, so that queries reflect all events, including POI merges and erasures."""
        self._sweep_partitions()
        return self._take_outputs()

    def finish_stream(self) -> ReplayOutputs:
        """Close all open stays and days, and train on the remaining records unless no round has been due.

        The rows of erased POIs and categories are then removed from the model.
        """
        self._sweep_partitions()
        for partition, store in zip(self.partitions, self.stores, strict=True):
            partition.close_open_days(store.rows)
            self._collect_effects(partition)
        outputs = self._take_outputs()
        self.write_checkpoint()
        if self.shards or self._round_trigger.is_round_due(self._pending.visit_count, trained_visit_count=0):
            self.run_round()
        if self.aggregator.rewrite_models(lambda model: erase_unreferenced_rows(model, self.recommender.catalog)):
            self.serve_model(self.aggregator.served)
        return outputs

    def serve_model(self, model: Model) -> None:
        """Load `model` into the recommender and the shards."""
        self.recommender.activate_model(self.recommender.prepare_model(model))
        for shard in self.shards:
            shard.load_model(model)
        self._trained_visit_count = max((shard.trained_visit_count for shard in self.shards), default=0)

    def evaluate_candidate(self, candidate: Model) -> Model:
        """Evaluate the aggregator's `candidate` on all shards, then serve and return the model that it selects."""
        from trailcast.stream.training.shard import map_shards

        for result in map_shards(lambda shard: shard.evaluate_candidate(candidate), self.shards):
            self.aggregator.record_evaluation(result)
        self.aggregator.advance_round(0, force=True)
        self.serve_model(self.aggregator.served)
        return self.aggregator.served

    def write_checkpoint(self) -> None:
        """Write the changed rows to the stores, and apply the POI rows to the catalog."""
        self._last_checkpoint_time = self._event_time
        for index in sorted(self._changed_partitions):
            partition = self.partitions[index]
            changes = partition.take_changes()
            for key, row in changes.poi_rows:
                apply_poi_row(self.recommender.catalog, index, key, row)
            self.stores[index].write_rows(changes.get_rows())
            partition.shrink_cache(self.settings.service.cache_mb * 2**20 // len(self.partitions))
        self._changed_partitions.clear()

    def _open_partitions(self) -> list[Partition]:
        return [Partition(index, store, self.settings, expires_users=False) for index, store in enumerate(self.stores)]

    def _open_stores(self, stores: list[MemoryStore]) -> None:
        self.stores = stores
        self.partitions = self._open_partitions()
        for index, store in enumerate(stores):
            for key, row in store.rows.items():
                apply_poi_row(self.recommender.catalog, index, key, row)

    def _import_stores(self, stores: list[MemoryStore]) -> None:
        entries = (entry for store in stores for entry in iterate_state_entries(store, self.settings, is_restore=True))
        self._apply_batches(route_entries(entries, len(self.partitions)))
        self._take_outputs()
        self.write_checkpoint()

    def _apply_event(self, event: Event, prediction_time: PredictionTime | None, is_batch_start: bool) -> bool:
        """Apply `event` to its partitions, and return whether it was rejected."""
        if not isinstance(event, PoiMetadataEvent) and event.timestamp_ms:
            # Timers follow the event's own time. After one misdated event, stream time would not advance again.
            self._event_time, self._stream_time = event.timestamp_ms, max(self._stream_time, event.timestamp_ms)
        if is_batch_start and abs(self._event_time - self._last_checkpoint_time) >= CHECKPOINT_INTERVAL_MS:
            self._run_periodic_tasks()
        batches = [(route_event(event, len(self.partitions)), EventBatch([event]))]
        batches += [(index, EventBatch([replica])) for index, replica in replicate_event(event, len(self.partitions))]
        rejected_count = len(self._outputs.rejected)
        self._apply_batches(batches, prediction_time)
        return len(self._outputs.rejected) > rejected_count

    def _apply_batches(
        self, batches: Iterable[tuple[int, EventBatch]], prediction_time: PredictionTime | None = None
    ) -> None:
        """Apply each batch to the partition with its index, and then the batches that this forwards."""
        queue = deque(batches)
        while queue:
            index, batch = queue.popleft()
            partition = self.partitions[index]
            partition.apply_batch(batch, partition.cursor.offset + 1, self._stream_time)
            queue += self._collect_effects(partition, prediction_time)

    def _run_periodic_tasks(self) -> None:
        """Do what the service's timers do: checkpoint, sweep and train."""
        if abs(self._event_time - self._last_sweep_time) >= SWEEP_INTERVAL_MS:
            self._sweep_partitions()
        else:
            self.write_checkpoint()
        if self._freeze_at is not None and self._stream_time >= self._freeze_at:
            self.run_round()
            self._is_training = False
        elif self._round_trigger.is_round_due(self._pending.visit_count, self._trained_visit_count):
            self.run_round()

    def _collect_effects(
        self, partition: Partition, prediction_time: PredictionTime | None = None
    ) -> tuple[tuple[int, EventBatch], ...]:
        """Queue the partition's effects for `_rank_requests`, and return the batches that it forwards."""
        effects, outputs = partition.take_effects(), self._outputs
        if effects.erased_users:
            self._rank_requests()
            outputs.erased_users.extend(effects.erased_users)
        for request in effects.requests if self.recommender.new_only else ():
            is_truncated = len(request.history) >= self.settings.windows.history * VISIT_DTYPE.itemsize
            if is_truncated and (user := partition.get_user(request.user)):
                request.visited_keys = get_visited_keys(user).tobytes()
        self._changed_partitions.add(partition.index)
        self._effects.append(effects)
        self._prediction_times.append(prediction_time)
        outputs.requests.extend(effects.requests)
        outputs.trails.extend(effects.trails)
        outputs.rejected.extend(effects.rejected)
        return effects.forwarded

    def _rank_requests(self) -> None:
        max_example_count = math.inf if self._is_training else 0
        results = self.recommender.build_recommendations(self._effects, self._prediction_times, max_example_count)
        self._effects, self._prediction_times = [], []
        self._outputs.records.extend([record for result in results for _, record in result.records])
        if self._is_training:
            training_records = [record for result in results for record in result.training_records]
            self._training_records += training_records
            self._pending.add_records(training_records)

    def _take_outputs(self) -> ReplayOutputs:
        self._rank_requests()
        outputs, self._outputs = self._outputs, ReplayOutputs([], [], [], [], [])
        return outputs

    def _sweep_partitions(self) -> None:
        self._last_sweep_time = self._event_time
        self.write_checkpoint()
        for partition in self.partitions:
            partition.apply_batch(EventBatch(), partition.cursor.offset + 1, self._stream_time)
            while partition.sweep_due_users(self.recommender.catalog):
                self._apply_batches(self._collect_effects(partition))
                self._rank_requests()  # Before the catalog counts any visit that the sweep established.
                self.write_checkpoint()

    def run_round(self) -> None:
        if not self._pending.visit_count:
            return
        # Imported here because PyTorch takes seconds to import, and a small file never reaches a round.
        from trailcast.stream.training.shard import Shard, map_shards

        if not self.shards:
            encode_text = get_text_encoder(self.settings.scorer)
            self.shards = [Shard(index, self.settings, encode_text) for index in range(self.settings.rounds.shards)]
            self.serve_model(self.aggregator.served)
        for index, records in group_by_shard(self._training_records, len(self.shards)).items():
            self.shards[index].add_records(records)
        self._training_records, self._pending = [], PendingCounts()
        for update in map_shards(Shard.train_round, [shard for shard in self.shards if shard.pending.visit_count]):
            self.aggregator.submit_update(update, 0)
        if candidate := self.aggregator.advance_round(0, force=True):
            self.evaluate_candidate(candidate)


def attach_next_visit_times(events: Iterable[Event]) -> Iterator[tuple[Event, PredictionTime | None]]:
    """Pair each event with the time of its user's next visit. All events are loaded into memory."""
    next_visit_times: dict[str, PredictionTime] = {}
    pairs: list[tuple[Event, PredictionTime | None]] = []
    for event in reversed(list(events)):
        next_time = next_visit_times.get(event.user) if isinstance(event, Visit | AppUse | Departure) else None
        pairs.append((event, next_time))
        if isinstance(event, Visit):
            next_visit_times[event.user] = max(event.timestamp_ms // 1000, 0), event.utc_offset_seconds
    return reversed(pairs)
