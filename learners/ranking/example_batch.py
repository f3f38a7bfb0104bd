"""Samples the served candidates of a batch of visits, and adds the features of each visit's time."""

import numpy as np

from trailcast.learners.catalog.arrays import CatalogArrays, find_poi_row
from trailcast.learners.kernels.jit import compile_kernel
from trailcast.learners.ranking.examples import RANKING_EXAMPLES, select_sample
from trailcast.learners.ranking.features import FEATURE_COUNT
from trailcast.learners.ranking.history import resolve_visits
from trailcast.learners.ranking.stay_features import add_stay_features
from trailcast.learners.ranking.time_features import add_time_features

_PRIOR_WEIGHTS = RANKING_EXAMPLES.prior_weights
_TOP_COUNT, _SAMPLED_COUNT = RANKING_EXAMPLES.top_count, RANKING_EXAMPLES.sampled_count


@compile_kernel
def complete_samples(
    catalog: CatalogArrays,
    records: np.ndarray,
    stay_ends: np.ndarray,
    record_starts: np.ndarray,
    record_stops: np.ndarray,
    keys: np.ndarray,
    starts: np.ndarray,
    codes: np.ndarray,
    contexts: np.ndarray,
    seeds: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the codes `[history, row, feature]` that each example keeps, its number of rows, and its target's row.

    The parameters from `records` to `record_stops` are a `HistoryBatch`, whose last visits are the targets. The served
    `keys` and `codes` of history `i` are from `starts[i]` to `starts[i + 1]`. The results are as
    `ExampleFormat.encode_example` expects them. `contexts` is completed in place.
    """
    samples = np.empty((len(seeds), _TOP_COUNT + _SAMPLED_COUNT + 1, FEATURE_COUNT), np.uint8)
    sizes, targets = np.empty(len(seeds), np.int64), np.empty(len(seeds), np.int64)
    for index in range(len(seeds)):
        start, stop, last = starts[index], starts[index + 1], record_stops[index] - 1
        visit, target_index, seconds = records[last], np.int64(-1), np.int64(records[last].seconds)
        for candidate in range(stop - 1 - start):
            target_index = candidate if keys[start + candidate] == visit.poi else target_index  # type: ignore[assignment]
        counts = np.int64(_TOP_COUNT), np.int64(_SAMPLED_COUNT)
        sample = select_sample(
            codes[start:stop], _PRIOR_WEIGHTS, counts[0], counts[1], target_index, seeds[index] ^ seconds
        )
        sizes[index], targets[index] = len(sample) + 1, -1
        for position in range(len(sample) + 1):
            source = start + sample[position] if position < len(sample) else stop - 1
            for column in range(FEATURE_COUNT):
                samples[index, position, column] = codes[np.uint64(source), column]
        for position in range(len(sample)):  # The sample's indices become catalog rows.
            targets[index] = position if sample[position] == target_index else targets[index]
            sample[position] = find_poi_row(catalog, keys[start + sample[position]])
        visits, context = resolve_visits(catalog, records[record_starts[index] : last])[0], contexts[index : index + 1]
        add_time_features(catalog.pois, visits, sample, seconds, np.int64(visit.offset), samples[index], context)
        if len(visits) and stay_ends[last - 1]:
            add_stay_features(visits, np.int64(stay_ends[last - 1]), seconds, context)
    return samples, sizes, targets
