from trailcast.stream.kafka.worker.effect_sender import (
    EXAMPLE_FRACTION_PER_CALL,
    EXAMPLES_PER_SECOND,
    MAX_EXAMPLE_BURST,
)
from trailcast.stream.serving.token_bucket import TokenBucket


def test_example_tokens_are_spread_over_backfill():
    bucket = TokenBucket(EXAMPLES_PER_SECOND, MAX_EXAMPLE_BURST, EXAMPLE_FRACTION_PER_CALL)
    granted_counts = [bucket.take_tokens(20_000, now=0.0) for _ in range(16)]
    assert min(granted_counts) > 300
    assert sum(granted_counts) <= MAX_EXAMPLE_BURST


def test_bucket_refills_at_its_rate_up_to_capacity():
    bucket = TokenBucket(refill_rate=2, capacity=10)
    assert [bucket.take_tokens(100, now) for now in (0.0, 0.0, 3.0, 1000.0)] == [10, 0, 6, 10]
