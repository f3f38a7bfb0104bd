"""Appending to the archive must give the state that unpacking and rebuilding it gives."""

import random

import pytest
from msgspec.structs import replace

from tests.support.partition_group import PartitionGroup
from tests.unit.stream.state.test_state_properties import (
    generate_corrected_stream,
    generate_mixed_stream,
    generate_visits,
)
from trailcast.stream.schema.events import Departure
from trailcast.stream.state.partition import Partition
from trailcast.stream.state.users import user_editor
from trailcast.stream.state.users.archiving import extend_archive


@pytest.mark.parametrize("history", [1, 3, 12, 40])
@pytest.mark.parametrize("seed", range(3))
def test_extended_archives_equal_rebuilt_ones(seed, history, monkeypatch):
    generator = random.Random(seed)
    frequent_visits = generate_visits(generator, 150, users=["frequent"], pois=["poi0", "poi0", "poi0", "other"])
    events = generate_mixed_stream(generator) + frequent_visits
    archives = []

    def record_archive(*arguments):
        archives.append(extend_archive(*arguments))
        return archives[-1]

    monkeypatch.setattr(user_editor, "ARCHIVE_EVENT_COUNT", 5)
    monkeypatch.setattr(user_editor, "extend_archive", record_archive)
    extended = PartitionGroup(history=history, duplicate_horizon=20).send_events(*events)
    monkeypatch.setattr(user_editor, "extend_archive", lambda *_: None)
    rebuilt = PartitionGroup(history=history, duplicate_horizon=20).send_events(*events)

    assert any(archives)
    assert list(extended.export_entries()) == list(rebuilt.export_entries())
    assert extended.sum_statistics() == rebuilt.sum_statistics()
    assert extended.effects.requests == rebuilt.effects.requests


@pytest.mark.parametrize("seed", range(6))
def test_deferred_votes_give_the_statistics_of_immediate_ones(seed, monkeypatch):
    monkeypatch.setattr(user_editor, "ARCHIVE_EVENT_COUNT", 5 if seed % 2 else 100)
    events, _ = generate_corrected_stream(random.Random(seed))
    scored, unscored = PartitionGroup(), PartitionGroup()
    settings = replace(scored.settings, recommendations=replace(scored.settings.recommendations, score=False))
    unscored.partitions = [Partition(index, store, settings) for index, store in enumerate(unscored.stores)]
    for event in events:
        scored.send_events(event)
        unscored.send_events(event)
    assert unscored.sum_statistics() == {}
    for user_id in scored.get_histories():
        assert unscored.get_user(user_id).votes.keys() == scored.get_user(user_id).votes.keys()
    for is_restore in (False, True):
        imported = PartitionGroup().send_events(*unscored.export_entries(is_restore=is_restore))
        assert imported.sum_statistics() == scored.sum_statistics()

    unscored.partitions = [Partition(index, store, scored.settings) for index, store in enumerate(unscored.stores)]
    unscored.send_events(*(Departure(user_id, 0) for user_id in scored.get_histories()))
    assert unscored.sum_statistics() == scored.sum_statistics()
