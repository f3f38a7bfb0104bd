"""The backfill pacer, against a simulated worker."""

from collections import deque

import pytest

from trailcast.stream.kafka.intake.backfill_pacer import MIN_SLICE_SIZE, TARGET_DELAY_SECONDS, BackfillPacer

ACKNOWLEDGMENT_SECONDS = 0.1


def test_third_slice_waits_until_every_user_partition_has_the_first():
    pacer = BackfillPacer()
    pacer.add_records("source", list(range(2000)))
    assert pacer.take_slices() == {"source": list(range(MIN_SLICE_SIZE))}
    pacer.mark_sent("source", {0: 7, 1: 3}, now=0)
    assert pacer.take_slices()["source"][0] == MIN_SLICE_SIZE
    pacer.mark_sent("source", {0: 8}, now=0)
    pacer.acknowledge_slices({0: 9, 1: 3}, now=0.1)
    assert (pacer.take_slices(), pacer.get_wait_seconds(now=2)) == ({}, 2)
    pacer.acknowledge_slices({0: 8, 1: 4}, now=0.1)
    assert pacer.take_slices()["source"][0] == 2 * MIN_SLICE_SIZE


@pytest.mark.parametrize("records_per_second", [2000, 10_000])
def test_slices_keep_order_and_the_worker_busy_within_the_target_delay(records_per_second):
    pacer, records = BackfillPacer(), list(range(records_per_second * 120))
    pacer.add_records("source", records.copy())
    now, finish_time, sent_records, delays, pending = 0.0, 0.0, [], [], deque()
    while pacer.buffers:
        while slices := pacer.take_slices():
            sent_records += slices["source"]
            finish_time = max(finish_time, now) + len(slices["source"]) / records_per_second
            delays.append(finish_time - now)
            pacer.mark_sent("source", {0: len(delays)}, now)
            pending.append((finish_time + ACKNOWLEDGMENT_SECONDS, len(delays) + 1))
        now, next_offset = pending.popleft()
        pacer.acknowledge_slices({0: next_offset}, now)
    assert sent_records == records
    assert max(delays) < 1.1 * TARGET_DELAY_SECONDS
    assert finish_time < 1.1 * 120
