import pytest

from tests.support.weights import (
    build_update,
    build_weights,
    complete_round,
    create_aggregator,
    get_dense_value,
    get_poi_values,
    run_round,
)
from trailcast.fed_agg.clipping import CLIP_FACTOR
from trailcast.fed_agg.messages import Model


def create_hub_with_history(*senders):
    """Return a restarted hub that has merged one small update from each sender."""
    hub = create_aggregator()
    run_round(hub, **dict.fromkeys(senders, build_weights(0.01, {1: 0.01})))
    return create_aggregator(Model.from_bytes(hub.served.to_bytes()))


def test_single_update_is_clipped_to_previous_peer_norms():
    hub = create_hub_with_history("a", "b", "c")
    for magnitude in (0.05, 0.07, 0.09):
        previous_value = get_dense_value(hub.served)
        served = run_round(hub, c=build_weights(magnitude))
        assert get_dense_value(served) - previous_value == pytest.approx(CLIP_FACTOR * 0.01, rel=0.02)


def test_outlier_is_rejected_with_two_peers():
    hub = create_hub_with_history("a", "b", "c")
    assert get_dense_value(run_round(hub, c=build_weights(10))) == pytest.approx(0.01)
    assert hub.outcome_counts == {"too-large": 1}


def test_outlier_is_clipped_with_one_peer():
    served = run_round(create_hub_with_history("a", "b"), b=build_weights(10))
    assert get_dense_value(served) == pytest.approx(0.01 + CLIP_FACTOR * 0.01, rel=0.02)


def test_outlier_row_is_clipped():
    rows = dict.fromkeys(range(2, 1000), 0.01) | {1000: 0.5}
    poi_values = get_poi_values(run_round(create_hub_with_history("a", "b", "c"), c=build_weights(0.01, rows)))
    assert (poi_values[2], poi_values[1000]) == pytest.approx((0.01, CLIP_FACTOR * 0.01), rel=0.02)


def test_near_zero_peer_does_not_lower_limit():
    served = run_round(create_hub_with_history("a", "b"), a=build_weights(0.01), b=build_weights(1e-6))
    assert get_dense_value(served) == pytest.approx(0.015, rel=0.02)


def test_norm_limit_grows_with_visit_count():
    hub = create_hub_with_history("a", "b", "c")
    served = complete_round(hub, build_update(hub, "c", build_weights(0.06), visit_count=1600))
    assert get_dense_value(served) == pytest.approx(0.07)


def test_reported_visit_count_is_capped_at_one_round():
    hub = create_aggregator(round_visits=300)
    peer_updates = [build_update(hub, sender, build_weights(1)) for sender in "abc"]
    served = complete_round(hub, *peer_updates, build_update(hub, "d", build_weights(-1), visit_count=10**9))
    assert get_dense_value(served) == pytest.approx(0, abs=1e-6)
