import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.weights import (
    MODEL_CONFIG,
    assert_weights_equal,
    build_evaluation,
    build_update,
    build_weights,
    complete_round,
    create_aggregator,
    get_dense_value,
    run_round,
)
from trailcast.errors import UsageError
from trailcast.fed_agg.aggregator import MAX_STALENESS, Aggregator
from trailcast.fed_agg.messages import Model
from trailcast.fed_agg.settings import RoundSettings


def create_aggregator_with_candidate(*senders):
    aggregator = create_aggregator()
    run_round(aggregator, first=build_weights(1))
    for sender in senders:
        aggregator.submit_update(build_update(aggregator, sender, build_weights(1), is_evaluator=True), 0)
    assert aggregator.advance_round(0, force=True) is aggregator.candidate
    return aggregator


def test_round_waits_for_active_senders_until_deadline():
    hub = create_aggregator(merge_deadline=30)
    run_round(hub, a=build_weights(1), b=build_weights(1), c=build_weights(1))
    for sender in "ab":
        hub.submit_update(build_update(hub, sender, build_weights(1)), 100)
    assert hub.advance_round(129) is None
    hub.submit_update(build_update(hub, "c", build_weights(1)), 129)
    assert hub.advance_round(129).version == 2
    hub.advance_round(129)
    hub.submit_update(build_update(hub, "a", build_weights(1)), 200)
    assert hub.advance_round(229) is None
    assert hub.advance_round(230).version == 3


def test_quorum_excludes_inactive_sender():
    hub = create_aggregator()
    run_round(hub, a=build_weights(1), b=build_weights(1), departed=build_weights(1))
    for _ in range(3):
        run_round(hub, a=build_weights(1), b=build_weights(1))
    for sender in "ab":
        hub.submit_update(build_update(hub, sender, build_weights(1)), 0)
    assert hub.advance_round(0)


def test_duplicate_update_is_ignored_across_restart():
    hub = create_aggregator()
    update = build_update(hub, "a", build_weights(1))
    served = complete_round(hub, update, update)
    assert get_dense_value(served) == 1
    assert complete_round(hub, update) is None
    assert complete_round(create_aggregator(Model.from_bytes(served.to_bytes())), update) is None


@pytest.mark.parametrize(
    ("staleness", "expected_scale"), [(0, 1), (4, 1 / 2), (MAX_STALENESS, 1 / 6), (MAX_STALENESS + 1, 0), (-1, 0)]
)
def test_stale_update_is_discounted_then_rejected(staleness, expected_scale):
    hub = create_aggregator()
    for _ in range(25):
        run_round(hub, a=build_weights(1))
    served = complete_round(hub, build_update(hub, "late", build_weights(1), base_version=25 - staleness))
    assert get_dense_value(served) == pytest.approx(25 + expected_scale)
    assert served.header.sender_states["late"].outcome == ("merged" if expected_scale else "stale")


def test_second_update_from_scratch_is_not_merged():
    hub = create_aggregator()
    run_round(hub, a=build_weights(1))
    assert get_dense_value(complete_round(hub, build_update(hub, "b", build_weights(1), base_version=0))) == 1


def test_worse_candidate_is_replaced_under_new_version():
    aggregator = create_aggregator_with_candidate("shard-0")
    previous_model = aggregator.served
    aggregator.record_evaluation(build_evaluation("shard-0", 2, np.ones(100)))
    served = aggregator.advance_round(0)
    assert (served.version, served.header.origin, served.header.weights_version) == (3, "refusal of 2", 1)
    assert_weights_equal(served.weights, previous_model.weights)
    assert served.header.get_last_sequence("shard-0") == 1
    assert aggregator.replacement_version == 3


def test_candidate_waits_for_all_results_until_deadline_and_longer_for_first():
    aggregator = create_aggregator_with_candidate("shard-0", "shard-1")
    aggregator.record_evaluation(build_evaluation("shard-0", 1, np.zeros(9)))
    assert aggregator.advance_round(629) is None
    aggregator.record_evaluation(build_evaluation("shard-0", 2, np.zeros(9)))
    assert aggregator.advance_round(29) is None
    assert aggregator.advance_round(30).version == aggregator.served.version == 2


def test_candidate_without_any_result_is_overdue_and_then_rejected():
    aggregator = create_aggregator_with_candidate("shard-0")
    previous_weights = aggregator.served.weights
    assert [aggregator.get_overdue_seconds(now) for now in (10, 200)] == [0, 170]
    assert aggregator.advance_round(630).version == aggregator.replacement_version == 3
    assert_weights_equal(aggregator.served.weights, previous_weights)
    assert aggregator.get_overdue_seconds(631) == 0


def test_install_discards_candidate_and_outdates_updates():
    aggregator = create_aggregator_with_candidate("shard-0")
    late_update = build_update(aggregator, "b", build_weights(1))
    assert aggregator.install_model(Model(aggregator.served.header, build_weights(7))).version == 3
    assert aggregator.candidate is None
    assert get_dense_value(complete_round(aggregator, late_update)) == 7


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_install_rejects_non_finite_weights(value):
    aggregator = create_aggregator()
    served = run_round(aggregator, a=build_weights(1))
    with pytest.raises(UsageError, match="non-finite"):
        aggregator.install_model(Model(served.header, build_weights(value)))
    assert aggregator.served is served


def test_config_change_is_rejected_only_for_trained_model():
    other_config = MODEL_CONFIG | {"dimension": "64"}
    with pytest.raises(UsageError, match="--dimension '2', not '64'"):
        Aggregator(RoundSettings(), other_config, run_round(create_aggregator(), a=build_weights(1)))
    misconfigured = Aggregator(RoundSettings(), other_config)
    untrained = run_round(misconfigured, a=build_weights(1))
    assert untrained.header.sender_states["a"].outcome == "settings"
    assert get_dense_value(run_round(create_aggregator(untrained), a=build_weights(1))) == 1


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.sampled_from(["a", "b", "nan", "advance", "accept", "reject", "install", "restart"]), max_size=40))
def test_versions_increase_and_identify_unique_weights(actions):
    aggregator, published = create_aggregator(), {}
    for now, action in enumerate(actions):
        previous_model, candidate, new_model = aggregator.served, aggregator.candidate, None
        if action in ("a", "b", "nan"):
            aggregator.submit_update(
                build_update(aggregator, action, build_weights(np.nan if action == "nan" else 1), is_evaluator=True),
                now,
            )
        elif action in ("accept", "reject") and candidate:
            aggregator.record_evaluation(
                build_evaluation("a", candidate.version, np.full(50, action == "reject", float))
            )
        elif action == "install":
            new_model = aggregator.install_model(Model(previous_model.header, previous_model.weights))
        elif action == "restart":
            aggregator = create_aggregator(Model.from_bytes(previous_model.to_bytes()))
            if candidate:
                aggregator.propose_candidate(candidate, now)
        else:
            new_model = aggregator.advance_round(now + 100)
        if new_model:
            assert new_model.version >= max(published, default=0)
            assert_weights_equal(published.setdefault(new_model.version, new_model).weights, new_model.weights)
        assert aggregator.served.version >= previous_model.version
        assert all(np.isfinite(array).all() for array in aggregator.served.weights.dense.values())


def test_only_merged_models_are_merge_results():
    aggregator = create_aggregator_with_candidate("shard-0")
    assert aggregator.candidate.header.is_merge_result
    assert not aggregator.reject_candidate().header.is_merge_result
    assert run_round(aggregator, faulty=build_weights(np.nan)).header.is_merge_result
    assert not aggregator.build_next_model(build_weights(1), origin="merge").header.is_merge_result
    assert not aggregator.install_model(aggregator.served).header.is_merge_result
