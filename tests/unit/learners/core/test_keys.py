import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from trailcast.learners.core.keys import find_sorted_keys


@given(st.sets(st.integers(0, 20)), st.lists(st.integers(-1, 21)))
def test_sorted_key_lookup_matches_set_membership(keys, query_keys):
    sorted_keys = np.array(sorted(keys), np.int64)
    indices, is_present = find_sorted_keys(sorted_keys, np.array(query_keys, np.int64))
    assert is_present.tolist() == [key in keys for key in query_keys]
    assert sorted_keys[indices[is_present]].tolist() == [key for key in query_keys if key in keys]
