"""Seeded properties of corrections, imports and crashes, on random streams over several partitions."""

import random

import pytest
from msgspec.structs import replace

from tests.support.partition import DAY_MS, HOUR_MS, NOW_MS
from tests.support.partition_group import PartitionGroup
from trailcast.stream.schema.event_batches import EVENT_BATCH_CODEC, EventBatch
from trailcast.stream.schema.events import (
    AppUse,
    Departure,
    ErasureEvent,
    PoiMerge,
    PoiMetadataEvent,
    Position,
    Retraction,
    UserMerge,
    Visit,
    format_timestamp,
)
from trailcast.stream.state.partition import Partition
from trailcast.stream.state.storage.memory_store import MemoryStore
from trailcast.stream.state.storage.rows import ROW_HEADER

USERS, POIS = [f"user{index}" for index in range(5)], [f"poi{index}" for index in range(5)]
START_MS, SPAN_SECONDS = NOW_MS - 20 * DAY_MS, 15 * 86_400


@pytest.fixture(autouse=True)
def archive_frequently(monkeypatch):
    monkeypatch.setattr("trailcast.stream.state.users.user_editor.ARCHIVE_EVENT_COUNT", 4)
    monkeypatch.setattr("trailcast.stream.state.users.user_dispatcher.MAX_EXCESS_USERS", 1)


def generate_visits(generator, count, users=USERS, pois=POIS):
    """Return visits at distinct times, mostly in time order."""
    times = sorted(generator.sample(range(SPAN_SECONDS), count), key=lambda t: t + generator.gauss(0, 40_000))
    visits = []
    for index, seconds in enumerate(times):
        timestamp_ms, offset = START_MS + seconds * 1000, generator.choice([0, 32_400])
        poi_categories = tuple(generator.sample(["Bar", "Home", "Gym"], generator.randrange(3)))
        app_categories = tuple(generator.sample(["Maps", "Music"], generator.randrange(2)))
        time, user, poi = format_timestamp(timestamp_ms, offset), generator.choice(users), generator.choice(pois)
        visits.append(Visit(user, f"v{index}", poi, time, timestamp_ms, offset, poi_categories, app_categories, 1, 2))
    return visits


def resolve_id(name, merges):
    return resolve_id(merges[name], merges) if name in merges else name


def generate_corrected_stream(generator):
    """Return events with retractions and merges, and the visits that remain after them."""
    events, remaining, user_merges, poi_merges = [], [], {}, {}
    for visit in generate_visits(generator, 70):
        events.append(visit)
        remaining.append(visit)
        choice, user = generator.random(), generator.choice(USERS)
        owned = [v for v in remaining if resolve_id(v.user, user_merges) == resolve_id(user, user_merges)]
        if choice < 0.1 and owned:
            retracted = generator.choice([owned[-1], generator.choice(owned)])
            corrected = replace(retracted, poi=generator.choice(POIS), poi_categories=("Park",))
            resent = [corrected] * generator.randrange(2)
            events += [Retraction(user, ids=(retracted.id, "unknown")), *resent]
            remaining = [v for v in remaining if v is not retracted] + resent
        elif choice < 0.15:
            start_ms = START_MS + generator.randrange(SPAN_SECONDS) * 1000
            events.append(Retraction(user, from_ms=start_ms, to_ms=start_ms + 2 * DAY_MS))
            remaining = [v for v in remaining if v not in owned or not 0 <= v.timestamp_ms - start_ms < 2 * DAY_MS]
        elif choice < 0.22:
            merge_type, names, merges = generator.choice(
                [(UserMerge, USERS, user_merges), (PoiMerge, POIS, poi_merges)]
            )
            name, into = generator.sample(names, 2)
            if name not in merges and resolve_id(into, merges) != name:
                merges[name] = into
                events.append(merge_type(name, into))
    visits = [replace(v, user=resolve_id(v.user, user_merges), poi=resolve_id(v.poi, poi_merges)) for v in remaining]
    return events, sorted(visits, key=lambda visit: visit.timestamp_ms)


def generate_mixed_stream(generator):
    """Return a corrected stream that also has every other type of event, duplicates and conflicts."""
    events = []
    for event in generate_corrected_stream(generator)[0]:
        events.append(event)
        if isinstance(event, Visit) and generator.random() < 0.4:
            user, later_ms = event.user, event.timestamp_ms + 600_000
            fixes = [Position(user, later_ms + index * 300_000, 0, 10, 20) for index in range(3)]
            events += generator.choice(
                [
                    [event],
                    [replace(event, poi="other")],
                    [Departure(user, later_ms)],
                    [AppUse(user, event.id, event.time, later_ms, ("Games",))],
                    [ErasureEvent(user, event.timestamp_ms)],
                    [PoiMetadataEvent(event.poi, name="name", lat=10, lon=20)],
                    [PoiMetadataEvent(event.poi, deleted=True)],
                    fixes,
                ]
            )
    return events


def send_one_by_one(group, events):
    for event in events:
        group.send_events(event)
    return group


@pytest.mark.parametrize("seed", range(12))
def test_corrections_give_the_state_of_the_corrected_events(seed):
    events, corrected_visits = generate_corrected_stream(random.Random(seed))
    actual, expected = send_one_by_one(PartitionGroup(), events), PartitionGroup().send_events(*corrected_visits)
    assert actual.get_histories() == expected.get_histories()
    assert actual.sum_statistics() == expected.sum_statistics()
    assert actual.count_outcomes() == {"applied": len(events)}
    assert len(actual.effects.corrections) == sum(not isinstance(event, Visit) for event in events)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("import_fraction", [0, 0.5, 1])
def test_import_at_any_time_gives_the_state_of_one_replay(seed, import_fraction):
    visits = generate_visits(random.Random(seed), 90)
    entries, live_visits = PartitionGroup(2).send_events(*visits[:60]).export_entries(), visits[45:]
    split_index = round(import_fraction * len(live_visits))
    actual = PartitionGroup(3).send_events(*live_visits[:split_index], *entries, *live_visits[split_index:], *entries)
    expected = PartitionGroup(1).send_events(*visits)
    assert actual.get_histories() == expected.get_histories()
    assert actual.sum_statistics() == expected.sum_statistics()


@pytest.mark.parametrize("seed", range(8))
def test_statistics_equal_those_recomputed_from_the_users(seed):
    generator = random.Random(seed)
    original = PartitionGroup(history=12).send_events(*generate_mixed_stream(generator))
    restored = PartitionGroup(5).send_events(*original.export_entries(is_restore=True))
    assert restored.sum_statistics() == original.sum_statistics()
    assert sum(partition.cursor.open_day_count for partition in restored.partitions) == sum(
        partition.cursor.open_day_count for partition in original.partitions
    )
    original.send_events(*map(ErasureEvent, USERS))
    assert original.sum_statistics() == {}
    assert b"user" not in original.dump_rows()


@pytest.mark.parametrize("seed", range(4))
def test_users_imported_in_one_batch_have_the_statistics_of_their_events(seed):
    original = PartitionGroup(1).send_events(*generate_visits(random.Random(seed), 300))
    imported = PartitionGroup(1)
    imported.append_batch(0, EventBatch(original.export_entries()))
    assert imported.send_events().sum_statistics() == original.sum_statistics()
    assert imported.send_events(*map(ErasureEvent, USERS)).sum_statistics() == {}


@pytest.mark.parametrize("seed", range(12))
def test_crashes_amid_checkpoints_give_the_state_that_the_logs_determine(seed):
    generator = random.Random(seed)
    events, crashed = generate_mixed_stream(generator), PartitionGroup(2, generator, history=12, idle_days=2)
    for start in range(0, len(events), 12):
        crashed.append_entries(*events[start : start + 12]).advance_time(generator.choice([0, HOUR_MS, DAY_MS]))
    crashed.advance_time(DAY_MS)
    assert crashed.count_outcomes().total() == len(events)

    expected, expected_trails = PartitionGroup(2, history=12, idle_days=2), []
    for partition, store, log in zip(expected.partitions, expected.stores, crashed.logs, strict=True):
        for offset, (encoded_batch, timestamp_ms) in enumerate(log):
            partition.apply_batch(EVENT_BATCH_CODEC.decode(encoded_batch), offset, timestamp_ms)
        store.write_rows(partition.take_changes().get_rows())
        partition.sweep_due_users()
        store.write_rows(partition.take_changes().get_rows())
        expected_trails += partition.take_trails()
    for crashed_store, expected_store in zip(crashed.stores, expected.stores, strict=True):
        assert select_values(crashed_store) == select_values(expected_store)
    assert all(trail in expected_trails for trail in crashed.effects.trails)
    assert all(trail in crashed.effects.trails for trail in expected_trails)


def select_values(store):
    return {key: row[ROW_HEADER.size :] for key, row in store.rows.items() if key != b"c"}


@pytest.mark.parametrize("seed", range(6))
def test_rows_released_amid_batches_and_commits_give_the_state_of_an_unlimited_cache(seed):
    events, settings = generate_mixed_stream(random.Random(seed)), PartitionGroup(1, history=12).settings
    batches = [EVENT_BATCH_CODEC.encode(EventBatch(events[start : start + 9])) for start in range(0, len(events), 9)]

    def apply_batches(max_cache_bytes):
        partition, committing_rows = Partition(0, store := MemoryStore(), settings), []
        for offset, batch in enumerate(batches):
            partition.apply_batch(EVENT_BATCH_CODEC.decode(batch), offset, NOW_MS)
            if offset % 3 == 0:
                store.write_rows(committing_rows)
                partition.shrink_cache(max_cache_bytes)
            elif offset % 3 == 1:
                committing_rows = partition.take_changes().get_rows()
        store.write_rows(committing_rows + partition.take_changes().get_rows())
        return store.rows, partition.take_effects()

    assert apply_batches(0) == apply_batches(2**30)
