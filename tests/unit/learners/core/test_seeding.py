import numpy as np
import pytest

from trailcast.learners.core.seeding import generate_seeded_rows


def test_seeded_rows_depend_only_on_key_seed_and_salt():
    rows = generate_seeded_rows(np.arange(2000), 7, seed=1, salt=2)
    assert np.array_equal(rows[[1500, 3]], generate_seeded_rows(np.array([1500, 3]), 7, seed=1, salt=2))
    assert -0.5 <= rows.min() < rows.max() < 0.5
    assert rows.std() == pytest.approx(12**-0.5, abs=0.01)
    for seed, salt in ((2, 2), (1, 3)):
        other_rows = generate_seeded_rows(np.arange(2000), 7, seed, salt)
        assert abs(np.corrcoef(rows.ravel(), other_rows.ravel())[0, 1]) < 0.05
