"""Event builders, and a driver that runs one partition without Kafka."""

from datetime import datetime

from trailcast.learners.catalog.catalog import Catalog
from trailcast.ops.settings import build_settings
from trailcast.stream.schema.event_batches import EventBatch, SourcePartition
from trailcast.stream.schema.validation import convert_event
from trailcast.stream.state.partition import Partition
from trailcast.stream.state.pois.poi_statistics import apply_poi_row
from trailcast.stream.state.storage.memory_store import MemoryStore

SOURCE = SourcePartition("events", "first", 0)
MINUTE_MS, HOUR_MS, DAY_MS = 60_000, 3_600_000, 86_400_000


def parse_timestamp_ms(text):
    return round(datetime.fromisoformat(text).timestamp() * 1000)


NOW_MS = parse_timestamp_ms("2024-06-01T12:00:00+00:00")


def make_visit(id, time, user="u", poi="p", **fields):
    return convert_event({"id": id, "user": user, "poi": poi, "time": time, **fields})


def make_app_event(id, time, *categories, user="u"):
    return convert_event({"id": id, "user": user, "time": time, "app_categories": categories})


class PartitionDriver:
    """Checkpoints a partition and empties its cache after every batch, and accumulates its effects."""

    def __init__(self, **settings):
        self.settings, self.store = build_settings({"partitions": 1} | settings), MemoryStore()
        self.partition = Partition(0, self.store, self.settings)
        self.trails, self.requests, self.rejected, self.erased_users, self.training_records = [], [], [], [], []
        self.catalog = Catalog(self.settings.privacy)
        self._next_source_offset = 0

    def send_events(self, *events, stream_time=NOW_MS):
        """Apply `events` as one batch. Without events, only the stream time advances."""
        offsets = list(range(self._next_source_offset, self._next_source_offset + len(events)))
        self._next_source_offset += len(events)
        return self.apply_batch(EventBatch(list(events), SOURCE if events else None, offsets), stream_time)

    def apply_batch(self, batch, stream_time=NOW_MS):
        self.partition.apply_batch(batch, self.partition.cursor.offset + 1, stream_time)
        self._write_checkpoint()
        self.partition.sweep_due_users(self.catalog)
        self._write_checkpoint()
        self.partition.shrink_cache(0)
        effects = self.partition.take_effects()
        self.trails += effects.trails
        self.requests += effects.requests
        self.rejected += effects.rejected
        self.erased_users += effects.erased_users
        self.training_records += effects.training_records
        for _, forwarded_batch in effects.forwarded:
            self.apply_batch(forwarded_batch, stream_time)
        return self

    def get_trail_visit_ids(self):
        return {trail.id: [visit.id for visit in trail.visits] for trail in self.trails}

    def _write_checkpoint(self):
        changes = self.partition.take_changes()
        self.store.write_rows(changes.get_rows())
        for key, row in changes.poi_rows:
            apply_poi_row(self.catalog, 0, key, row)


def list_user_ids(partition):
    """Return the ids of the checkpointed users."""
    return [user.user_id for _, user in partition._editor.table.states.iterate_stored_values() if user.user_id]
