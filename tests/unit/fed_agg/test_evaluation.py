import numpy as np

from tests.support.weights import (
    build_evaluation,
)
from trailcast.fed_agg.evaluation import is_significantly_worse


def test_sampling_noise_is_accepted_and_higher_or_nan_loss_is_rejected():
    noise = np.random.default_rng(0).normal(0, 1, (200, 100))
    assert not any(is_significantly_worse([build_evaluation("a", 1, row)]) for row in noise)
    assert all(is_significantly_worse([build_evaluation("a", 1, row + 0.8)]) for row in noise)
    assert is_significantly_worse([build_evaluation("a", 1, np.array([np.nan]))])
