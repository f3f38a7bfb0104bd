"""Records whose event batches never reach their partition are counted as lost."""

import random

import pytest

from tests.support.partition import NOW_MS, SOURCE, PartitionDriver, make_visit
from trailcast.stream.kafka.intake.input_reader import InputPosition
from trailcast.stream.schema.event_batches import EventBatch, RoutedCount
from trailcast.stream.schema.events import PoiEventReplica, PoiMetadataEvent


def build_batch(start_offset, stop_offset, count_start_offset=0):
    offsets = list(range(start_offset, stop_offset))
    visits = [make_visit(str(offset), NOW_MS - 1000) for offset in offsets]
    routed = RoutedCount(count_start_offset, stop_offset - count_start_offset)
    return EventBatch([*visits, routed], SOURCE, [*offsets, offsets[-1]])


@pytest.mark.parametrize("seed", range(10))
def test_outcomes_add_up_with_skipped_repeated_and_split_batches(seed):
    generator, driver, offset = random.Random(seed), PartitionDriver(), 0
    for _ in range(30):
        start_offset = max(offset - generator.choice([0, 0, 3]), 0)
        offset += generator.randint(1, 4)
        batch = build_batch(start_offset, offset)
        split_index = generator.randrange(len(batch.events)) if driver.partition.cursor.received_counts else 0
        for part in (slice(split_index), slice(split_index, None)):
            if generator.random() < 0.8 and batch.events[part]:
                driver.apply_batch(EventBatch(batch.events[part], SOURCE, batch.offsets[part]))
    driver.apply_batch(EventBatch([RoutedCount(0, offset)], SOURCE, [offset]))
    applied_count = len(driver.partition.get_user("u").visits)
    assert driver.partition.outcome_counts == {"applied": applied_count, "lost": offset - applied_count}
    assert {(record.reason, record.topic) for record in driver.rejected} == {("lost", SOURCE.topic)}


def test_replicas_and_a_restarted_count_are_not_losses():
    driver = PartitionDriver().apply_batch(build_batch(100, 105, count_start_offset=100))
    driver.apply_batch(EventBatch([PoiEventReplica(PoiMetadataEvent("p"))], SOURCE, [105]))
    driver.apply_batch(build_batch(106, 110)).apply_batch(build_batch(112, 113))
    assert driver.partition.outcome_counts == {"applied": 10, "lost": 2}


def test_commit_keeps_routed_counts_within_the_metadata_limit():
    position = InputPosition("id", 7)
    assert position.add_routed_records(2, 5) == RoutedCount(7, 5)
    assert InputPosition.from_commit(position.to_commit(), "id") == position
    position.routed_counts = dict.fromkeys(range(1024), 10**6)
    assert InputPosition.from_commit(position.to_commit(), "id") == InputPosition("id", 7, count_start_offset=7)


@pytest.mark.parametrize("resume_offset", [0, 3, 8])
@pytest.mark.parametrize("batch_size", [1, 4, 20])
def test_records_that_are_read_again_after_a_truncation_are_not_losses(resume_offset, batch_size):
    driver, position = PartitionDriver(), InputPosition("id")

    def forward_records(stop_offset):
        while position.offset < stop_offset:
            batch = build_batch(position.offset, min(position.offset + batch_size, stop_offset))
            batch.events[-1] = position.add_routed_records(0, len(batch.events) - 1)
            position.offset = batch.offsets[-1] + 1
            driver.apply_batch(batch)

    forward_records(10)
    position.move_to_offset(resume_offset)
    forward_records(15)
    assert driver.partition.outcome_counts == {"applied": 15}
