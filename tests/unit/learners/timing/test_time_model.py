"""The time models on constructed histories."""

import numpy as np
import pytest

from trailcast.fed_agg.merge import add_weights
from trailcast.learners.core.visit_records import encode_visit, join_histories
from trailcast.learners.core.weights import Weights
from trailcast.learners.ranking.listwise_training import ListwiseLearner
from trailcast.learners.timing.evaluation import score_times
from trailcast.learners.timing.examples import EXAMPLE_DTYPE, build_timing_examples
from trailcast.learners.timing.features import STAY, to_bin_position
from trailcast.learners.timing.model import TimeModel, TimePrediction
from trailcast.learners.timing.training import TIMING_TASKS

START_SECONDS, HOUR = 1_700_000_000, 3600
UNTRAINED_MODEL = TimeModel(Weights(), seed=0)


def encode_stays(gaps, stays, pois=None):
    """Return a history whose visits are `gaps` seconds apart, and its stay ends. A stay of None is open."""
    arrivals = (START_SECONDS + np.cumsum([0, *gaps])).tolist()
    visits = zip(pois or [7] * len(arrivals), arrivals, strict=True)
    ends = [0 if stay is None else arrival + stay for arrival, stay in zip(arrivals, stays, strict=True)]
    return b"".join(encode_visit(poi, 1000 * arrival, 0) for poi, arrival in visits), np.array(ends, "<u4").tobytes()


def build_examples(history, stay_ends):
    return {name: example for _, name, example in build_timing_examples(join_histories([history], [stay_ends]))}


def test_untrained_model_predicts_own_stay_length_at_each_poi():
    pois, stays = [1, 2] * 20, [600, 4 * HOUR] * 20
    for poi, expected_seconds in ((1, 600), (2, 4 * HOUR)):
        history, ends = encode_stays([6 * HOUR] * 40, [*stays, None], [*pois, poi])
        assert UNTRAINED_MODEL.predict_times(history, ends).departure[1] == pytest.approx(expected_seconds, rel=0.3)


def test_departure_is_predicted_only_for_open_stay_where_departures_occur():
    assert UNTRAINED_MODEL.predict_times(b"", b"") == (None, None)
    assert UNTRAINED_MODEL.predict_times(*encode_stays([HOUR], [None, None])).departure is None
    assert UNTRAINED_MODEL.predict_times(*encode_stays([HOUR], [60, None])).departure is not None
    after_departure = UNTRAINED_MODEL.predict_times(*encode_stays([HOUR], [60, 9 * HOUR]))
    assert after_departure.departure is None and after_departure.next_visit[0] >= 9 * HOUR


@pytest.mark.parametrize("seed", range(20))
def test_quantiles_are_ordered_and_after_elapsed_time(seed):
    rng = np.random.default_rng(seed)
    gaps = (np.exp(rng.uniform(0, 17, rng.integers(0, 40))) * (rng.random() < 0.9)).astype(int).tolist()
    stays = [int(np.exp(rng.uniform(0, 14))) if rng.random() < 0.6 else None for _ in range(len(gaps) + 1)]
    history, ends = encode_stays(gaps, stays)
    for elapsed_seconds in (0, 1, 5000, 10**7, 10**9):
        times = UNTRAINED_MODEL.predict_times(history, ends, START_SECONDS + sum(gaps) + elapsed_seconds)
        for quantiles in filter(None, times):
            assert elapsed_seconds <= quantiles[0] <= quantiles[1] <= quantiles[2]
        assert times.departure is None or all(np.less_equal(times.departure, times.next_visit))


def test_open_stay_is_censored_by_next_arrival():
    examples = build_examples(*(encode_stays([HOUR, 5 * HOUR], [600, None, None])))
    (stay,) = np.frombuffer(examples.pop("timing.stay"), EXAMPLE_DTYPE)
    assert (stay["first_bin"], stay["last_bin"]) == (0, int(to_bin_position(5 * HOUR)))
    assert list(examples) == ["timing.gap"]
    assert list(build_examples(*(encode_stays([HOUR, HOUR], [None] * 3)))) == ["timing.gap"]


def test_example_of_arrival_does_not_depend_on_its_departure():
    first, second = (build_examples(*(encode_stays([HOUR] * 2, [60, stay, None]))) for stay in (60, 3000))
    assert first["timing.gap"] == second["timing.gap"]
    assert first["timing.stay"][2:] == second["timing.stay"][2:]
    assert first["timing.stay"][:2] != second["timing.stay"][:2]


def test_trained_stay_quantiles_are_unbiased_when_half_of_departures_are_missing():
    rng, learner, model = np.random.default_rng(0), ListwiseLearner(TIMING_TASKS[STAY], seed=0), Weights()
    for _ in range(3):
        for user in range(600):
            stays = np.exp(rng.normal(np.log(3 * HOUR), 0.4, 2)).astype(int).tolist()
            observed = [stays[0], stays[1] if user % 2 else None, None]
            examples = build_examples(*(encode_stays([stay + 8 * HOUR for stay in stays], observed)))
            learner.add_examples([(user, examples["timing.stay"])])
        model = add_weights(model, learner.train_round(model, rng))
    trained_model = TimeModel(model, seed=0)
    quantiles = trained_model.predict_times(*encode_stays([11 * HOUR], [3 * HOUR, None])).departure
    np.testing.assert_allclose(quantiles, 3 * HOUR * np.exp([-0.513, 0, 0.513]), rtol=0.2)
    assert trained_model.predict_times(*encode_stays([], [None])).departure is not None


def test_scores_are_pinball_losses_beside_own_quantiles():
    minutes = [*range(10, 110, 10), 59]
    history, ends = encode_stays([60 * value for value in minutes], [None] * 12)
    scores = score_times(TimePrediction((14 * 60, 29 * 60, 29 * 60), (1, 2, 3)), history, ends)
    baseline_loss = (0.1 * np.log(60 / 11) + 0.5 * np.log(60 / 51) + 0.1 * np.log(91 / 60)) / 3
    assert scores == {"next_visit": pytest.approx((1.6 * np.log(2) / 3, 0, baseline_loss, 1))}
