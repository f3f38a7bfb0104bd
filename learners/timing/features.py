"""Inputs of the time models: for each bin of durations, how often the user's own history had such a duration.

The features depend on the history alone, so a training example is recomputed exactly as it was served. Bins, column
indices and scales are part of the stored formats of examples and models.
"""

import math
from enum import IntEnum
from typing import Any

import numpy as np

from trailcast.learners.core.local_time import SECONDS_PER_DAY, SECONDS_PER_HOUR
from trailcast.learners.kernels.alignment import SIMD_WIDTH, pad_to_simd_width
from trailcast.learners.kernels.jit import compile_inline_kernel, compile_kernel, compile_kernel_without_refcount
from trailcast.learners.kernels.linalg import compute_logarithms, fill_rows
from trailcast.learners.kernels.matrix_access import (
    allocate_on_stack,
    get_column_indices,
    load_vector,
    store_vector,
    transpose_block,
)
from trailcast.learners.kernels.simd import elementwise_max, elementwise_min, sum_elements
from trailcast.learners.ranking.features import quantize_features, quantize_vector
from trailcast.learners.ranking.time_kernels import (
    SECONDS_PER_WEEK,
    compute_cauchy_kernel,
    encode_time_of_day,
    get_day_index,
    is_weekend_time,
    match_day_type,
    wrap_offsets,
    wrap_offsets_forward,
)
from trailcast.learners.timing import rates

BIN_COUNT = 48
BIN_WIDTH = 0.25
"""Bins are equally wide in ln(1 + minutes). The last one ends at 113 days, and also counts all longer durations."""
MAX_SAMPLE_COUNT = 160

# The predicted durations: from arrival to next arrival, from arrival to departure, and from departure to next arrival.
GAP, STAY, TRAVEL = 0, 1, 2


class Feature(IntEnum):
    """Column indices of a bin's features. Before DAILY_RATE, they are smoothed histograms of past durations."""

    ALL_WIDE = 0
    RECENT_WIDE = 1
    SAME_POI_WIDE = 2
    ALL = 3
    SAME_POI = 4
    SAME_HOUR = 5  # Weighted by the similarity of the time of day at which they started.
    SAME_POI_AND_HOUR = 6
    SAME_END_TIME = 7  # Shifted so that they end at the same time of day as they did.
    SAME_END_TIME_OF_WEEK = 8
    DAILY_RATE = 9  # This and the next: how often past durations ended at the bin's time, relative to the mean.
    WEEKLY_RATE = 10
    NIGHT_FRACTION = 11
    AFTERNOON_FRACTION = 12
    ACTIVE_HOURS_BEFORE = 13  # The integral of DAILY_RATE up to the bin.
    MINUTES = 14


class Context(IntEnum):
    """Column indices of the features that are common to all bins."""

    SAMPLES = 0
    SAMPLES_AT_POI = 1
    HOUR_SINE = 2
    HOUR_COSINE = 3
    WEEKEND = 4
    WEEKEND_TOMORROW = 5
    LAST_DURATION = 6
    LAST_GAP = 7  # For TRAVEL, the length of the stay.
    VISITS_TODAY = 8
    VISITS_WEEK = 9
    IS_REPEAT = 10


FEATURE_COUNT, CONTEXT_COUNT = len(Feature), len(Context)
_WIDE_HISTOGRAM_COUNT, _HISTOGRAM_COUNT = int(Feature.ALL), int(Feature.DAILY_RATE)
_FEATURE_SCALES = np.array([[2000] * _HISTOGRAM_COUNT + [32, 32, 4, 4, 4, 0.25, 0]], np.float32)
_CONTEXT_SCALES = np.array([1, 4, 16, 16, 16, 16, 1 / 60, 1 / 60, 4, 1, 16], np.float32)

_BIN_EDGE_HOURS = np.expm1(np.arange(BIN_COUNT + 1) * BIN_WIDTH) / 60
_BIN_CENTERS = (np.arange(BIN_COUNT) + 0.5) * BIN_WIDTH
# Log-normal distributions for a user with no history, by target, with medians of 7 hours, 1 hour and 30 minutes.
_PRIORS = np.exp(-0.5 * ((_BIN_CENTERS - np.array([[6], [4], [3.4]])) / np.array([[2.2], [1.3], [2]])) ** 2)
_PRIORS /= _PRIORS.sum(axis=1, keepdims=True)
_PADDED_HOUR_COUNT = pad_to_simd_width(rates.HOURS_PER_WEEK)
_DURATION, _START_OFFSET, _IS_SAME_POI, _SAMPLE_FIELD_COUNT = range(4)
_BIN, _END_HOUR, _SHIFTED_BIN, _TARGET_FIELD_COUNT = 0, 1, 2, 4
# The histograms of shifted durations have bins of their own. Their terms follow the block of rows that is transposed.
_SHIFTED_FEATURE, _SHIFTED_TERM, _SHIFTED_COUNT = int(Feature.SAME_END_TIME), 8, 2


def decode_stay_ends(stay_ends: bytes, visit_count: int) -> np.ndarray:
    """Return the UTC end of each of `visit_count` stays, or 0 if it is unknown. Empty `stay_ends` means all are."""
    return np.frombuffer(stay_ends or bytes(4 * visit_count), "<u4", visit_count)


@compile_kernel_without_refcount
def to_bin_position(seconds: float) -> float:
    """Return the fractional bin index of a duration. Bin `i` covers the positions from `i` to `i + 1`."""
    return min(np.log(np.float32(1 + seconds / 60)) / BIN_WIDTH, BIN_COUNT - 0.5)


@compile_inline_kernel
def get_interval(history: np.ndarray, ends: np.ndarray, index: int, target: int) -> tuple[Any, Any]:
    """Return the UTC start and the duration of `target` at the visit `index`. An unknown duration is -1."""
    start = np.int64(ends[index] if target == TRAVEL else history[index].seconds)
    if index == len(history) - 1 or (target != GAP and not ends[index]):
        return start, -1
    return start, max(np.int64(ends[index] if target == STAY else history[index + 1].seconds) - start, 0)


@compile_inline_kernel
def has_departures(ends: np.ndarray) -> bool:
    combined = np.uint32(0)
    for index in range(len(ends)):
        combined |= ends[index]
    return combined != 0


@compile_inline_kernel
def _to_bins(seconds: Any) -> Any:
    """Return the bin of each of a SIMD vector of durations, which must not be negative."""
    return elementwise_min(math.floor(compute_logarithms(1 + seconds * (1 / 60)) * (1 / BIN_WIDTH)), BIN_COUNT - 1)


@compile_inline_kernel
def _collect_samples(
    history: np.ndarray, ends: np.ndarray, target: int, local_seconds: int, samples: np.ndarray, context: np.ndarray
) -> int:
    """Write the known past durations to the columns of `samples`, the latest first, and return their count."""
    count = same_poi_count = 0
    for lag in range(min(len(history) - 1, MAX_SAMPLE_COUNT)):
        index = len(history) - 2 - lag
        start, duration = get_interval(history, ends, index, target)
        if duration >= 0:
            is_same_poi, column = history[index].poi == history[-1].poi, np.uint64(count)
            samples[_DURATION, column], samples[_IS_SAME_POI, column] = duration, is_same_poi
            samples[_START_OFFSET, column] = start + history[index].offset - local_seconds
            count, same_poi_count = count + 1, same_poi_count + is_same_poi
    context[Context.SAMPLES], context[Context.SAMPLES_AT_POI] = count, same_poi_count
    context[Context.LAST_DURATION] = samples[_DURATION, 0] if count else 0
    return count


@compile_inline_kernel
def _weigh_samples(samples: np.ndarray, start: int, local_seconds: int, terms: np.ndarray, targets: np.ndarray) -> None:
    """Fill the histograms' `terms` for a vector of samples from `start` on, and the `targets` to add them to."""
    durations, offsets = load_vector(samples, _DURATION, start), load_vector(samples, _START_OFFSET, start)
    is_same_poi, lags = load_vector(samples, _IS_SAME_POI, start), get_column_indices(start)
    weights, shifts = 1 / (1 + lags * (1 / 40)), wrap_offsets(offsets, SECONDS_PER_DAY)
    day_weights = weights * (0.4 + 0.6 * match_day_type(offsets, local_seconds))
    hour_weights = day_weights * compute_cauchy_kernel(shifts * (1 / 1.5 / SECONDS_PER_HOUR))
    end_offsets = wrap_offsets_forward(offsets + durations + local_seconds % SECONDS_PER_WEEK, SECONDS_PER_WEEK)
    end_hours = math.floor((end_offsets + 0.5) * (1 / SECONDS_PER_HOUR))
    for column in (Feature.ALL_WIDE, Feature.ALL):
        store_vector(terms, column, 0, weights)
    for column in (Feature.SAME_POI_WIDE, Feature.SAME_POI):
        store_vector(terms, column, 0, 2 * weights * is_same_poi)
    store_vector(terms, Feature.RECENT_WIDE, 0, compute_cauchy_kernel(lags * (1 / 5)))
    store_vector(terms, Feature.SAME_HOUR, 0, hour_weights)
    store_vector(terms, Feature.SAME_POI_AND_HOUR, 0, 4 * hour_weights * is_same_poi)
    store_vector(targets, _BIN, 0, _to_bins(durations))
    for index in range(_SHIFTED_COUNT):
        shifts = wrap_offsets(offsets, SECONDS_PER_WEEK) if index else shifts
        closeness = compute_cauchy_kernel(shifts / (SECONDS_PER_HOUR * (0.5 + durations * (1 / 12_000))))
        closeness = closeness * is_same_poi * (durations + shifts > 0)
        store_vector(terms, _SHIFTED_TERM + index, 0, 4 * closeness if index else 4 * closeness * day_weights)
        store_vector(targets, _SHIFTED_BIN + index, 0, _to_bins(elementwise_max(durations + shifts, 0.0)))
    store_vector(targets, _END_HOUR, 0, elementwise_min(elementwise_max(end_hours, 0.0), rates.HOURS_PER_WEEK - 1))


@compile_inline_kernel
def _count_samples(
    samples: np.ndarray, count: int, local_seconds: int, features: np.ndarray, hourly_weights: np.ndarray
) -> None:
    """Add the samples to the histograms in `features`, and to that of the hours of the week at which they ended."""
    terms = allocate_on_stack(SIMD_WIDTH, SIMD_WIDTH, np.float32)
    terms_by_sample = allocate_on_stack(SIMD_WIDTH, SIMD_WIDTH, np.float32)
    targets = allocate_on_stack(_TARGET_FIELD_COUNT, SIMD_WIDTH, np.uint8)
    shifted_weights = allocate_on_stack(_SHIFTED_COUNT, BIN_COUNT, np.float32)
    fill_rows(shifted_weights, 0, _SHIFTED_COUNT, 0.0)
    fill_rows(terms, 0, _HISTOGRAM_COUNT, 0.0)
    fill_rows(terms_by_sample, 0, SIMD_WIDTH, 0.0)
    for start in range(0, count, SIMD_WIDTH):
        _weigh_samples(samples, start, local_seconds, terms, targets)
        for column in range(0, SIMD_WIDTH, 8):
            transpose_block(terms_by_sample, terms, 0, column)
        for element in range(min(SIMD_WIDTH, count - start)):
            row = targets[_BIN, element]
            store_vector(features, row, 0, load_vector(features, row, 0) + load_vector(terms_by_sample, element, 0))
            hourly_weights[0, targets[_END_HOUR, element]] += terms[Feature.ALL, element]
            for index in range(_SHIFTED_COUNT):
                shifted_weights[index, targets[_SHIFTED_BIN + index, element]] += terms[_SHIFTED_TERM + index, element]
    for index in range(_SHIFTED_COUNT):
        for row in range(BIN_COUNT):
            features[row, _SHIFTED_FEATURE + index] = shifted_weights[index, row]


@compile_inline_kernel
def _smooth_histograms(target: int, features: np.ndarray) -> None:
    """Convolve the histograms with a two-sided exponential kernel, and normalize them.

    Each backs off to ALL_WIDE, which backs off to the prior.
    """
    columns = get_column_indices(0)
    decays, is_first = 0.2 + 0.4 * (columns < _WIDE_HISTOGRAM_COUNT), columns == Feature.ALL_WIDE.value
    levels, totals = load_vector(features, 0, 0), columns * 0 + 2
    for index in range(BIN_COUNT):
        levels = decays * levels + (1 - decays) * load_vector(features, index, 0)
        store_vector(features, index, 0, levels)
    for index in range(BIN_COUNT - 1, -1, -1):
        levels = decays * levels + (1 - decays) * load_vector(features, index, 0)
        store_vector(features, index, 0, levels)
        totals += levels
    scales = 1 / totals
    first_scale = sum_elements(scales * is_first)
    for index in range(BIN_COUNT):
        prior = np.float32(2 * _PRIORS[target, index])
        base = np.float32(2) * (features[index, Feature.ALL_WIDE] + prior) * first_scale
        store_vector(features, index, 0, (load_vector(features, index, 0) + base + (prior - base) * is_first) * scales)


@compile_inline_kernel
def _add_visit_context(history: np.ndarray, start: int, target: int, context: np.ndarray) -> None:
    local_seconds = start + history[-1].offset
    context[Context.HOUR_SINE], context[Context.HOUR_COSINE] = encode_time_of_day(local_seconds)
    context[Context.WEEKEND] = is_weekend_time(local_seconds)
    context[Context.WEEKEND_TOMORROW] = is_weekend_time(local_seconds + SECONDS_PER_DAY)
    previous = history[max(len(history) - 2, 0)]
    context[Context.LAST_GAP] = max(start - (history[-1].seconds if target == TRAVEL else previous.seconds), 0)
    context[Context.IS_REPEAT] = len(history) > 1 and previous.poi == history[-1].poi
    week_count = today_count = 0
    for index in range(len(history) - 1, max(len(history) - 1 - MAX_SAMPLE_COUNT, -1), -1):
        seconds = np.int64(history[index].seconds)
        if start - seconds > SECONDS_PER_WEEK:
            break
        week_count += 1
        today_count += get_day_index(seconds + history[index].offset) == get_day_index(local_seconds)
    context[Context.VISITS_WEEK], context[Context.VISITS_TODAY] = week_count, today_count


@compile_kernel_without_refcount
def _fill_bin_codes(history: np.ndarray, ends: np.ndarray, target: int, codes: np.ndarray, context: np.ndarray) -> None:
    """Fill the first `BIN_COUNT` rows of `codes`, which must have another, and the unquantized `context`."""
    samples = allocate_on_stack(_SAMPLE_FIELD_COUNT, MAX_SAMPLE_COUNT, np.float32)
    features = allocate_on_stack(BIN_COUNT, SIMD_WIDTH, np.float32)
    hourly_weights = allocate_on_stack(1, _PADDED_HOUR_COUNT, np.float32)
    fill_rows(samples, 0, _SAMPLE_FIELD_COUNT, 0.0)
    fill_rows(features, 0, BIN_COUNT, 0.0)
    fill_rows(hourly_weights, 0, 1, 0.0)
    start, _ = get_interval(history, ends, len(history) - 1, target)
    local_seconds = start + history[-1].offset
    count = _collect_samples(history, ends, target, local_seconds, samples, context)
    _count_samples(samples, count, local_seconds, features, hourly_weights)
    _smooth_histograms(target, features)
    rates.fill_rate_features(hourly_weights[0], local_seconds, _BIN_EDGE_HOURS, features, _HISTOGRAM_COUNT)
    _add_visit_context(history, start, target, context)
    for index in range(BIN_COUNT):  # A vector is longer than a row. The next row overwrites the excess.
        store_vector(
            codes, index, 0, quantize_vector(load_vector(features, index, 0) * load_vector(_FEATURE_SCALES, 0, 0))
        )


@compile_kernel
def compute_bin_features(
    records: np.ndarray, ends: np.ndarray, starts: np.ndarray, stops: np.ndarray, target: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the codes of `BIN_COUNT` bins, and a row of context codes, for `target` at the last visit of each history.

    History `i` is `records[starts[i] : stops[i]]`, and must not be empty. `ends` holds the UTC end of each stay, or 0.
    Only TRAVEL reads that of the last visit.
    """
    codes = np.empty((len(starts) * BIN_COUNT + 1, FEATURE_COUNT), np.uint8)
    contexts = np.zeros((len(starts), CONTEXT_COUNT), np.float32)
    for index in range(len(starts)):
        start, stop = starts[index], stops[index]
        _fill_bin_codes(records[start:stop], ends[start:stop], target, codes[index * BIN_COUNT :], contexts[index])
    context_codes = np.zeros(contexts.shape, np.uint8)
    quantize_features(contexts, _CONTEXT_SCALES, context_codes, np.int64(0))
    return codes[:-1], context_codes
