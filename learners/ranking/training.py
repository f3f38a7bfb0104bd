"""The training task of the next-visit ranking network."""

from functools import partial

import numpy as np

from trailcast.learners.ranking.examples import RANKING_EXAMPLES, ExampleFormat
from trailcast.learners.ranking.features import STAY_CONTEXT_START, TIME_CONTEXT_START, TIME_FEATURES_START, Context
from trailcast.learners.ranking.listwise_gradient import Batch
from trailcast.learners.ranking.listwise_training import ListwiseTask
from trailcast.learners.ranking.network import RANKING_LAYOUT

TIMED_FRACTION = 0.4
"""The fraction of a batch that keeps its time features."""


def build_ranking_batch(example_format: ExampleFormat, time_columns: slice, examples: np.ndarray) -> Batch:
    """Decode `examples`, with their sampled candidates upweighted to represent the omitted ones.

    Only the first `TIMED_FRACTION` keep their `time_columns` and time context, and only every second one its stay
    context. One network then serves queries with and without a time, before and after the departure.
    """
    codes, context = examples["codes"].copy(), examples["context"].copy()
    untimed = slice(round(TIMED_FRACTION * len(examples)), None)
    codes[untimed, :, time_columns] = context[untimed, TIME_CONTEXT_START:STAY_CONTEXT_START] = 0
    context[untimed, Context.AT_MINUTES_SINCE_DEPARTURE] = context[::2, STAY_CONTEXT_START:] = 0
    row_indices, offsets = np.arange(codes.shape[1]), np.zeros(codes.shape[:2], np.float32)
    sample_weights = np.maximum(examples["unlikely"] / example_format.sampled_count, 1)
    offsets[:, 1 + example_format.top_count :] = np.log(sample_weights)[:, None]
    offsets[row_indices >= examples["size"][:, None]] = -np.inf
    return Batch(codes, context, offsets, is_target=row_indices == examples["target"][:, None])


def create_ranking_task(pass_count: float) -> ListwiseTask:
    build_batch = partial(build_ranking_batch, RANKING_EXAMPLES, slice(TIME_FEATURES_START, None))
    return ListwiseTask(RANKING_LAYOUT, RANKING_EXAMPLES.dtype, build_batch, pass_count, converged_count=12_000)
