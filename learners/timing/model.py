"""Quantiles of the time until the next visit and until the departure. It must not import PyTorch."""

from typing import NamedTuple

import numpy as np

from trailcast.learners.core.visit_records import HistoryBatch, join_histories
from trailcast.learners.core.weights import Weights
from trailcast.learners.kernels.jit import compile_kernel, compile_kernel_without_refcount
from trailcast.learners.ranking.listwise_network import (
    ListwiseLayout,
    apply_network_to_lists,
    compute_prior_weights,
)
from trailcast.learners.timing.features import (
    BIN_COUNT,
    BIN_WIDTH,
    CONTEXT_COUNT,
    FEATURE_COUNT,
    GAP,
    STAY,
    TRAVEL,
    Feature,
    compute_bin_features,
    has_departures,
    to_bin_position,
)

QUANTILE_LEVELS = (0.1, 0.5, 0.9)
Quantiles = tuple[int, ...]
"""The quantiles at `QUANTILE_LEVELS`, in seconds."""

# The untrained network takes a geometric mean of the user's histograms.
_PRIOR_WEIGHTS = compute_prior_weights(
    FEATURE_COUNT,
    {
        Feature.RECENT_WIDE: 0.1,
        Feature.SAME_POI_WIDE: 0.3,
        Feature.SAME_POI: 0.2,
        Feature.SAME_HOUR: 0.1,
        Feature.SAME_POI_AND_HOUR: 0.2,
        Feature.SAME_END_TIME: 0.2,
        Feature.DAILY_RATE: 0.3,
    },
)
TIMING_LAYOUTS = tuple(
    ListwiseLayout(f"timing.{name}", _PRIOR_WEIGHTS, CONTEXT_COUNT, widths=(32, 16))
    for name in ("gap", "stay", "travel")
)
"""One network for each of the targets GAP, STAY and TRAVEL."""
_TARGET_COUNT = len(TIMING_LAYOUTS)


class TimePrediction(NamedTuple):
    """Quantiles in seconds after the arrival of the latest visit, or None if there is nothing to predict."""

    next_visit: Quantiles | None = None
    departure: Quantiles | None = None


@compile_kernel_without_refcount
def compute_quantiles(probabilities: np.ndarray, elapsed_seconds: int) -> tuple[int, int, int]:
    """Return the quantiles of the distribution over bins, given that the duration exceeds `elapsed_seconds`.

    >>> probabilities = np.zeros(BIN_COUNT, np.float32)
    >>> probabilities[[8, 16]] = 0.5
    >>> compute_quantiles(probabilities, 0), compute_quantiles(probabilities, 1000)
    ((406, 509, 3941), (3299, 3652, 4042))
    """
    start_position = to_bin_position(elapsed_seconds)
    first_bin = int(start_position)
    first_mass = total = probabilities[first_bin] * (first_bin + 1 - start_position)
    for index in range(first_bin + 1, BIN_COUNT):
        total += probabilities[index]
    index, mass, mass_before, quantiles = first_bin, first_mass, 0.0, (0, 0, 0)
    for level in QUANTILE_LEVELS:
        while index < BIN_COUNT - 1 and mass_before + mass < level * total:
            index, mass, mass_before = index + 1, np.float64(probabilities[index + 1]), mass_before + mass
        position = max(np.float64(index), start_position)
        position += (index + 1 - position) * (level * total - mass_before) / mass
        # The factor is relative to the start, so that it also holds for durations beyond the last bin.
        seconds = round((60 + elapsed_seconds) * np.exp((position - start_position) * BIN_WIDTH) - 60)
        quantiles = quantiles[1], quantiles[2], seconds
    return quantiles


@compile_kernel
def select_targets(ends: np.ndarray, starts: np.ndarray, stops: np.ndarray, predicts_stays: bool) -> np.ndarray:
    """Return `[target, history]`: whether to predict it. Unless `predicts_stays`, a STAY needs an earlier departure."""
    is_selected = np.zeros((_TARGET_COUNT, len(starts)), np.bool_)
    for index in range(len(starts)):
        has_left = ends[stops[index] - 1] != 0
        is_selected[GAP, index], is_selected[TRAVEL, index] = not has_left, has_left
        is_selected[STAY, index] = not has_left and (
            predicts_stays or has_departures(ends[starts[index] : stops[index]])
        )
    return is_selected


@compile_kernel_without_refcount
def fill_quantiles(
    records: np.ndarray,
    ends: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    indices: np.ndarray,
    target: int,
    probabilities: np.ndarray,
    at_seconds: int,
    times: np.ndarray,
) -> None:
    """Write the quantiles of the end of `target` to `times[indices]`, given that it is after `at_seconds`.

    `probabilities` holds the bins of each of `indices`. For STAY, `times` must already hold the quantiles of GAP.
    """
    for position, index in enumerate(indices):
        last, bins = stops[index] - 1, probabilities[position * BIN_COUNT : (position + 1) * BIN_COUNT]
        arrival = np.int64(records[last].seconds)
        start = max(np.int64(ends[last]), arrival) if target == TRAVEL else arrival
        # A departure precedes the next visit. Where they disagree, the stay model is used only if it knows the user.
        knows_user = target == STAY and has_departures(ends[starts[index] : last])
        for level, seconds in enumerate(compute_quantiles(bins, max(at_seconds - start, 0))):
            if target != STAY or knows_user:
                times[index, 0, level] = max(times[index, 0, level], seconds + start - arrival)
            if target == STAY:
                times[index, 1, level] = min(times[index, 0, level], seconds)


class TimeModel:
    """The time networks of one model. With untrained weights, it smooths the user's own past durations.

    >>> from trailcast.learners.core.visit_records import encode_visit
    >>> hourly_visits = b"".join(encode_visit(7, hour * 3_600_000, 0) for hour in range(50))
    >>> next_visit, departure = TimeModel(Weights(), seed=0).predict_times(hourly_visits, b"")
    >>> round(next_visit[1] / 3600), departure
    (1, None)
    """

    def __init__(self, weights: Weights, seed: int) -> None:
        self._networks = [layout.load_network(weights, seed) for layout in TIMING_LAYOUTS]
        self._has_seen_departures = TIMING_LAYOUTS[STAY].is_trained(weights)

    def predict_times(self, history: bytes, stay_ends: bytes, at_seconds: int = 0) -> TimePrediction:
        """Predict the times after the last visit of `history`, given that neither is before the UTC `at_seconds`.

        `stay_ends` holds the end of each stay in `history`, or is empty if none is known.
        """
        if not history:
            return TimePrediction()
        (times,) = self.predict_batch(join_histories([history], [stay_ends]), at_seconds).tolist()
        return TimePrediction(*(tuple(quantiles) if quantiles[0] >= 0 else None for quantiles in times))

    def predict_batch(self, histories: HistoryBatch, at_seconds: int = 0) -> np.ndarray:
        """Return `predict_times` for nonempty `histories`, as `[history, field, level]`, with -1 in place of None."""
        records, ends, starts, stops = histories
        times = np.full((len(starts), len(TimePrediction._fields), len(QUANTILE_LEVELS)), -1)
        is_selected = select_targets(ends, starts, stops, self._has_seen_departures)
        for target in (GAP, STAY, TRAVEL):
            if len(indices := is_selected[target].nonzero()[0]):
                codes, contexts = compute_bin_features(records, ends, starts[indices], stops[indices], target)
                bin_starts = np.arange(0, len(codes) + 1, BIN_COUNT)
                probabilities = apply_network_to_lists(self._networks[target], codes, bin_starts, contexts)
                fill_quantiles(*histories, indices, target, probabilities, at_seconds, times)
        return times
