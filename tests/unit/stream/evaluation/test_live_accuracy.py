import numpy as np

from trailcast.learners.core.visit_records import encode_visit, join_histories
from trailcast.learners.ranking.frequency_baseline import UNRANKED
from trailcast.learners.serving.query import QueryBatch
from trailcast.stream.evaluation import live_accuracy
from trailcast.stream.evaluation.live_accuracy import LiveAccuracy


def record_requests(accuracy, *requests):
    """Record each (user key, POI keys of the history) with the ranking 3, 2."""
    histories = [b"".join(encode_visit(poi, 1000 * poi, 0) for poi in pois) for _, pois in requests]
    count = len(requests)
    queries = QueryBatch(
        [user for user, _ in requests], histories, join_histories(histories), [None] * count, [()] * count
    )
    baseline_ranks = [UNRANKED if len(pois) > 1 else None for _, pois in requests]
    accuracy.record_batch(queries, baseline_ranks, np.array([[3, 2, 0]] * count), np.array([[0.5, 0.3, 0]] * count), 0)


def test_only_latest_recommendation_is_scored():
    accuracy = LiveAccuracy()
    record_requests(accuracy, (1, [1]), (1, [1, 4, 2]), (9, [1, 2]))
    assert (accuracy.scored_count, accuracy.compute_accuracy()) == (0, {})

    record_requests(accuracy, (2, [1]), (2, [1, 2]))
    means = accuracy.compute_accuracy()
    assert (accuracy.scored_count, means["model", 1], means["model", 5], means["counter", 10]) == (1, 0, 1, 0)

    accuracy.erase_user(2)
    record_requests(accuracy, (2, [1, 2, 3]))
    assert accuracy.scored_count == 1


def test_least_recently_served_user_is_evicted(monkeypatch):
    monkeypatch.setattr(live_accuracy, "MAX_TRACKED_USERS", 2)
    for user, expected_count in [(2, 0), (1, 1), (3, 1)]:
        accuracy = LiveAccuracy()
        record_requests(accuracy, *((key, [1]) for key in (1, 2, 1, 3)))
        record_requests(accuracy, (user, [1, 2]))
        assert accuracy.scored_count == expected_count
