"""Pinball loss and coverage of predicted times, beside those of the user's own empirical quantiles."""

from typing import NamedTuple

import numpy as np

from trailcast.learners.core.visit_records import decode_visits
from trailcast.learners.kernels.jit import compile_kernel, compile_kernel_without_refcount
from trailcast.learners.timing.features import GAP, STAY, decode_stay_ends, get_interval
from trailcast.learners.timing.model import QUANTILE_LEVELS, Quantiles, TimePrediction

_BASELINE_SAMPLE_COUNT = 30
_MIN_POI_SAMPLE_COUNT = 5


class TimeScore(NamedTuple):
    """The mean pinball loss on ln(1 + minutes), and 1 if the duration was between the outer quantiles, else 0."""

    model_loss: float
    model_coverage: float
    baseline_loss: float
    baseline_coverage: float


@compile_kernel_without_refcount
def _score_quantiles(quantiles: Quantiles, seconds: int) -> tuple[float, float]:
    loss = 0.0
    for index, level in enumerate(QUANTILE_LEVELS):
        error = np.log((60 + seconds) / (60 + quantiles[index]))
        loss += max(level * error, (level - 1) * error)
    return loss / len(QUANTILE_LEVELS), np.float64(quantiles[0] <= seconds <= quantiles[2])


@compile_kernel
def score_duration(history: np.ndarray, ends: np.ndarray, target: int, quantiles: Quantiles) -> tuple[float, ...]:
    """Return the fields of a `TimeScore` for the second-to-last visit. They are -1 without an outcome or a baseline.

    The baseline is the quantiles of the user's last 30 durations. For stays, these are at the same POI if there are 5.
    """
    samples, sample_count, poi_sample_count = np.empty((2, _BASELINE_SAMPLE_COUNT), np.int64), 0, 0
    for index in range(len(history) - 3, -1, -1):
        _, duration = get_interval(history, ends, index, target)
        if duration >= 0 and sample_count < _BASELINE_SAMPLE_COUNT:
            samples[0, sample_count] = duration
            sample_count += 1
        if duration >= 0 and target == STAY and history[index].poi == history[-2].poi:
            samples[1, poi_sample_count] = duration
            poi_sample_count += 1
        if (poi_sample_count if target == STAY else sample_count) == _BASELINE_SAMPLE_COUNT:
            break
    _, seconds = get_interval(history, ends, len(history) - 2, target)
    if seconds < 0 or not sample_count:
        return -1.0, -1.0, -1.0, -1.0
    ordered = np.sort(
        samples[1, :poi_sample_count] if poi_sample_count >= _MIN_POI_SAMPLE_COUNT else samples[0, :sample_count]
    )
    last_index = len(ordered) - 1
    own_quantiles = ordered[last_index // 10], ordered[last_index // 2], ordered[(9 * last_index + 8) // 10]
    return _score_quantiles(quantiles, seconds) + _score_quantiles(own_quantiles, seconds)


def score_times(prediction: TimePrediction, history: bytes, stay_ends: bytes) -> dict[str, TimeScore]:
    """Score `prediction`, made on arrival at the second-to-last visit of `history`, by the names of its fields."""
    visits, scores = decode_visits(history), {}
    ends = decode_stay_ends(stay_ends, len(visits))
    for name, quantiles, target in zip(TimePrediction._fields, prediction, (GAP, STAY), strict=True):
        if quantiles and len(visits) > 1:
            score = TimeScore(*score_duration(visits, ends, target, quantiles))
            if score.model_loss >= 0:
                scores[name] = score
    return scores
