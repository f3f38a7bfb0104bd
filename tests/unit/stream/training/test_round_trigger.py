from tests.support.site import Site
from trailcast.learners.ranking.network import RANKING_LAYOUT
from trailcast.ops.settings import build_settings
from trailcast.stream.training.round_trigger import RoundTrigger

ROUNDS = build_settings({"round_visits": 1000, "round_deadline": 60}).rounds


def test_quota_grows_with_trained_visits_and_is_divided_among_buffers():
    assert [RoundTrigger(ROUNDS).compute_visit_quota(count) for count in (0, 400, 10**6)] == [200, 300, 1000]
    assert RoundTrigger(ROUNDS, buffer_count=4).compute_visit_quota(0) == 50
    assert RoundTrigger(ROUNDS, buffer_count=500).compute_visit_quota(0) == 1


def test_deadline_starts_round_only_with_pending_visits():
    trigger = RoundTrigger(ROUNDS)
    assert not trigger.is_round_due(1, 0, wait_seconds=60)
    assert trigger.is_round_due(1, 0, wait_seconds=61)
    assert not trigger.is_round_due(0, 0, wait_seconds=61)


def test_examples_start_a_round_before_any_trail_has_closed():
    site = Site(is_training=True, dimension=16)
    for step in range(3):
        for user in range(150):
            site.send_visit(f"u{user}", f"p{(user + step) % 7}")
    model = site.replay.aggregator.served
    assert model.header.visit_count == 0 and RANKING_LAYOUT.is_trained(model.weights)
