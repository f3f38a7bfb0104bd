"""Several partitions with their batch logs, run without Kafka, optionally with crashes amid checkpoints."""

from collections import Counter

import msgspec

from tests.support.partition import NOW_MS, list_user_ids
from trailcast.learners.catalog.catalog import Catalog
from trailcast.learners.core.keys import hash_id
from trailcast.learners.core.visit_records import decode_visits
from trailcast.ops.settings import build_settings
from trailcast.stream.schema.event_batches import EVENT_BATCH_CODEC, EventBatch, get_partition_index
from trailcast.stream.state.effects import Effects
from trailcast.stream.state.partition import Partition
from trailcast.stream.state.pois.poi_statistics import apply_poi_row, decode_poi_key
from trailcast.stream.state.routing import route_entries
from trailcast.stream.state.state_export import iterate_state_entries
from trailcast.stream.state.storage.memory_store import MemoryStore

_BASE_SETTINGS = build_settings({})


class PartitionGroup:
    """`effects` accumulates the outputs of all partitions. With a `crash_generator`, some checkpoints are cut short."""

    def __init__(self, partitions=3, crash_generator=None, **window_settings):
        windows = msgspec.structs.replace(_BASE_SETTINGS.windows, partitions=partitions, **window_settings)
        self.settings = msgspec.structs.replace(_BASE_SETTINGS, windows=windows)
        self.stores = [MemoryStore() for _ in range(partitions)]
        self.partitions = [Partition(index, store, self.settings) for index, store in enumerate(self.stores)]
        self.logs = [[] for _ in self.stores]
        self.catalog = Catalog(self.settings.privacy)
        self.effects = Effects(*([] for _ in Effects._fields))
        self.stream_time = NOW_MS
        self._crash_generator = crash_generator

    def append_entries(self, *entries):
        """Append each entry to the logs as a batch of its own, without applying it."""
        for entry in entries:
            for index, batch in route_entries([entry], len(self.logs)):
                self.append_batch(index, batch)
        return self

    def send_events(self, *entries):
        """Apply `entries` and everything that they cause."""
        self.append_entries(*entries)
        while sum(self._run_partition(index) for index in range(len(self.logs))):
            pass
        return self

    def advance_time(self, duration_ms):
        self.stream_time += duration_ms
        for index in range(len(self.logs)):
            self.append_batch(index, EventBatch())
        return self.send_events()

    def load_stores(self, partition_rows):
        for index, rows in enumerate(partition_rows):
            self._write_rows(index, list(rows.items()), rows.items())
            self.partitions[index] = Partition(index, self.stores[index], self.settings)
            self.logs[index] = [None] * (self.partitions[index].cursor.offset + 1)
        self.stream_time = max(partition.cursor.stream_time for partition in self.partitions)
        return self

    def export_entries(self, **flags):
        return [entry for store in self.stores for entry in iterate_state_entries(store, self.settings, **flags)]

    def get_user(self, user_id):
        return self.partitions[get_partition_index(user_id, len(self.partitions))].get_user(user_id)

    def get_histories(self):
        """Return each user's visit records and latest visit id."""
        user_ids = [user_id for partition in self.partitions for user_id in list_user_ids(partition)]
        return {
            user_id: (decode_visits(user.history)[["poi", "seconds", "offset"]].tolist(), user.latest_visit.id)
            for user_id in user_ids
            if (user := self.get_user(user_id)).latest_visit
        }

    def sum_statistics(self):
        """Return every count that users contribute, summed over the partitions, by POI key or name and field."""
        sums = Counter()
        for tables in (partition.poi_tables for partition in self.partitions):
            for key, row in tables.statistics.read_all_values().items():
                poi_key = decode_poi_key(key)
                for name in ("visitor_count", "visit_count", "weekend_count", "private_vote_count"):
                    sums[poi_key, name] += getattr(row, name)
                sums.update({(poi_key, "hour", hour): count for hour, count in enumerate(row.hourly_counts)})
                for name in ("daily_counts", "successor_counts", "category_votes", "position_votes"):
                    sums.update({(poi_key, name, item): count for item, count in getattr(row, name).items()})
            for row in tables.categories.read_all_values().values():
                sums.update({(row.name, "poi_users"): row.poi_user_count, (row.name, "app_users"): row.app_user_count})
            sums.update({(day, "users"): count for day, count in (tables.daily_users.read_value(b"") or {}).items()})
        return {key: count for key, count in sums.items() if count}

    def get_visitor_count(self, poi):
        return self.sum_statistics().get((hash_id(poi), "visitor_count"), 0)

    def count_outcomes(self):
        return sum((Counter(partition.outcome_counts) for partition in self.partitions), Counter())

    def dump_rows(self):
        return b"".join(key + row for store in self.stores for key, row in store.rows.items())

    def append_batch(self, index, batch):
        self.logs[index] += [(chunk, self.stream_time) for chunk in batch.encode_chunks()]

    def _run_partition(self, index):
        """Apply some batches, sweep and checkpoint. Returns whether there was any work."""
        partition, log, generator = self.partitions[index], self.logs[index], self._crash_generator
        start = partition.cursor.offset + 1
        stop = generator.randint(start + 1, len(log)) if generator and start < len(log) else len(log)
        for offset in range(start, stop):
            partition.apply_batch(EVENT_BATCH_CODEC.decode(log[offset][0]), offset, log[offset][1])
            if generator and generator.random() < 0.5:
                partition.encode_changes(generator.randrange(12))
        swept_count = partition.sweep_due_users(self.catalog)
        effects, changes = partition.take_effects(), partition.take_changes()
        for accumulated, added in zip(self.effects, effects, strict=True):
            accumulated.extend(added)
        for target_index, batch in effects.forwarded:
            self.append_batch(target_index, batch)
        rows = changes.get_rows()
        if generator and rows and generator.random() < 0.4:
            self._write_rows(index, rows[: generator.randrange(len(rows))], changes.poi_rows)
            store = MemoryStore()  # A sweep consumes the timers of a `MemoryStore`, which RocksDB's survive.
            store.write_rows(self.stores[index].rows.items())
            self.stores[index], self.partitions[index] = store, Partition(index, store, self.settings)
        else:
            self._write_rows(index, rows, changes.poi_rows)
            partition.shrink_cache(0)
        return stop > start or swept_count > 0

    def _write_rows(self, index, rows, poi_rows):
        self.stores[index].write_rows(rows)
        for key, row in poi_rows:
            apply_poi_row(self.catalog, index, key, row)
