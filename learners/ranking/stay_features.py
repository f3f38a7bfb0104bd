"""Context features of the user's latest stay, which are known only after the departure."""

import numpy as np

from trailcast.learners.kernels.jit import compile_kernel
from trailcast.learners.ranking.features import (
    CONTEXT_COUNT,
    CONTEXT_SCALES,
    STAY_CONTEXT_START,
    Context,
    quantize_features,
)
from trailcast.learners.ranking.time_kernels import encode_time_of_day

_MINUTES_UNIT_SECONDS = 16 * 60  # With the default scale of 16, the code is that of the number of minutes.


@compile_kernel
def add_stay_features(visits: np.ndarray, end_seconds: int, prediction_seconds: int, context_codes: np.ndarray) -> None:
    """Fill the stay columns of `context_codes` for a departure from the last of `visits` at the UTC `end_seconds`.

    `prediction_seconds` is the time of the next visit, or 0. Call it after `add_time_features`, which clears them.
    """
    context, visit = np.zeros((1, CONTEXT_COUNT), np.float32), visits[-1]
    context[0, Context.HAS_LEFT] = 1
    context[0, Context.STAY_MINUTES] = max(end_seconds - visit.seconds, 0) / _MINUTES_UNIT_SECONDS
    context[0, Context.DEPARTURE_HOUR_SINE], context[0, Context.DEPARTURE_HOUR_COSINE] = encode_time_of_day(
        end_seconds + visit.local - visit.seconds
    )
    context[0, Context.AT_MINUTES_SINCE_DEPARTURE] = max(prediction_seconds - end_seconds, 0) / _MINUTES_UNIT_SECONDS
    quantize_features(context[:, STAY_CONTEXT_START:].copy(), CONTEXT_SCALES, context_codes, STAY_CONTEXT_START)
