"""An assigned shard, with in-memory replacements for the shard and for Kafka."""

import math
from types import SimpleNamespace

import pytest

from trailcast.errors import TrailcastError
from trailcast.fed_agg.messages import Model, Update, UpdateHeader
from trailcast.learners.core.weights import Weights
from trailcast.stream.kafka.learner import assigned_shard
from trailcast.stream.schema.training_records import TRAINING_RECORDS_FORMAT, Erasure, RankingExample
from trailcast.stream.training.round_trigger import PendingCounts


class RecordingShard:
    name, pending = "shard-0", PendingCounts(trail_visit_count=1)

    def __init__(self):
        self.model, self.records = Model(), []

    def add_records(self, records):
        self.records += records
        return any(isinstance(record, Erasure) for record in records)

    def train_round(self):
        return Update(
            UpdateHeader(sender=self.name, sequence=1, base_version=0, visit_count=1, model_config={}), Weights()
        )


@pytest.fixture
def store():
    return SimpleNamespace(manifests={}, topic="updates", poll_manifests=lambda: None)


@pytest.fixture
def assigned(monkeypatch, store):
    monkeypatch.setattr(assigned_shard, "BlobWriter", lambda *_: SimpleNamespace(write_blobs=store.manifests.update))
    return assigned_shard.AssignedShard(RecordingShard(), store, store, "topic id")


def test_erasure_read_ahead_drops_only_the_earlier_records_of_its_user(assigned):
    log = [[RankingExample(1, b"old"), RankingExample(2, b"other")], [Erasure(1)], [RankingExample(1, b"new")]]
    assigned.apply_erasures(1, log[1])
    for offset, records in enumerate(log):
        assigned.consume_record(offset, TRAINING_RECORDS_FORMAT.encode(records))
    assert assigned.shard.records == [Erasure(1), RankingExample(2, b"other"), Erasure(1), RankingExample(1, b"new")]


def test_only_an_erasure_is_checkpointed_while_an_update_is_unacknowledged(assigned):
    assigned.send_update()
    assert not assigned.is_checkpoint_due(math.inf)
    assigned.apply_erasures(0, [Erasure(1)])
    assert assigned.is_checkpoint_due(math.inf)


def test_overdue_update_is_a_stall_and_a_missing_one_is_an_error(assigned, store):
    assigned.send_update()
    assert (assigned.is_update_overdue(3600), assigned.is_update_overdue(0)) == (False, True)
    store.manifests.clear()
    with pytest.raises(TrailcastError, match="is missing from topic updates"):
        assigned.is_update_overdue(0)
