"""The training tasks of the time models, which maximize the likelihood of exact and of censored durations."""

from functools import partial

import numpy as np

from trailcast.learners.ranking.listwise_gradient import Batch
from trailcast.learners.ranking.listwise_training import ListwiseTask
from trailcast.learners.timing.examples import EXAMPLE_DTYPE
from trailcast.learners.timing.features import BIN_COUNT, GAP, STAY, TRAVEL
from trailcast.learners.timing.model import TIMING_LAYOUTS


def _build_batch(examples: np.ndarray) -> Batch:
    bins = np.arange(BIN_COUNT)
    is_target = (bins >= examples["first_bin"][:, None]) & (bins <= examples["last_bin"][:, None])
    return Batch(examples["codes"].copy(), examples["context"].copy(), np.zeros(is_target.shape, np.float32), is_target)


_create_task = partial(ListwiseTask, example_dtype=EXAMPLE_DTYPE, build_batch=_build_batch, buffer_capacity=6000)
TIMING_TASKS = (
    _create_task(TIMING_LAYOUTS[GAP], pass_count=1.5, weight_decay=0.05),
    _create_task(TIMING_LAYOUTS[STAY], pass_count=8, learning_rate=0.012, weight_decay=0.3),
    _create_task(TIMING_LAYOUTS[TRAVEL], pass_count=1.5, weight_decay=0.05),
)
"""One task for each of the targets GAP, STAY and TRAVEL."""
