"""Applying a user's visits in runs must give the result of applying them one by one."""

import random
from operator import attrgetter

import pytest
from msgspec.structs import replace

from tests.support.partition import NOW_MS
from tests.unit.stream.state.test_state_properties import generate_mixed_stream, generate_visits
from trailcast.ops.settings import build_settings
from trailcast.stream.schema.event_batches import EventBatch, SourcePartition
from trailcast.stream.state.partition import Partition
from trailcast.stream.state.storage.memory_store import MemoryStore
from trailcast.stream.state.users import user_dispatcher, user_editor, windows
from trailcast.stream.state.users.visit_runs import append_run

SETTINGS = build_settings({"score": False, "partitions": 1, "history": 12, "duplicate_horizon": 10})


def generate_backlog(generator):
    """Return visits in time order, of which a few are late, resent, conflicting, ended or have many categories."""
    visits = []
    for visit in sorted(generate_visits(generator, 400), key=attrgetter("timestamp_ms")):
        visits.append(replace(visit, id=f"b{visit.id}"))
        if generator.random() < 0.05:
            earlier, new_visit = generator.choice(visits[-60:]), replace(visit, id=f"c{visit.id}")
            irregular_visits = (
                earlier,
                replace(earlier, id=new_visit.id),
                replace(visit, id=earlier.id, user=earlier.user),
                replace(new_visit, end_ms=visit.timestamp_ms + 1000),
                replace(new_visit, poi_categories=tuple("abcdefghij")),
            )
            visits.append(generator.choice(irregular_visits))
    return visits


def apply_in_batches(events):
    partition = Partition(0, store := MemoryStore(), SETTINGS)
    for start in range(0, len(events), 40):
        batch = EventBatch(events[start : start + 40], SourcePartition("events", "id", 0))
        batch.offsets = list(range(start, start + len(batch.events)))
        partition.apply_batch(batch, start, NOW_MS)
        store.write_rows(partition.take_changes().get_rows())
        partition.shrink_cache(0)
    effects = partition.take_effects()
    return store.rows, dict(partition.event_counts), sorted(effects.trails, key=attrgetter("id")), effects.rejected


@pytest.mark.parametrize("seed", range(8))
def test_runs_give_the_state_and_outputs_of_single_visits(seed, monkeypatch):
    generator, run_lengths = random.Random(seed), []
    events = generate_backlog(generator) + generate_mixed_stream(generator) + generate_backlog(generator)

    def record_run(*arguments):
        run_lengths.append(append_run(*arguments))
        return run_lengths[-1]

    monkeypatch.setattr(user_editor, "ARCHIVE_EVENT_COUNT", 7)
    monkeypatch.setattr(windows, "MAX_DAY_VISITS", 9)
    monkeypatch.setattr(user_dispatcher, "append_run", record_run)
    actual = apply_in_batches(events)
    monkeypatch.setattr(user_dispatcher, "MIN_RUN_LENGTH", 1000)
    assert sum(run_lengths) > 200
    assert actual == apply_in_batches(events)
