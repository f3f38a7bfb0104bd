import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.federation import DENSE_ARRAY, POI_TABLE, create_agreement
from trailcast.fed_agg.federation.agreement import DirectoryEntry
from trailcast.fed_agg.federation.encoding import MAX_ROUND_POI_COUNT, Contribution, InvalidSumError, VectorLayout
from trailcast.fed_agg.federation.protocol import Announcement
from trailcast.fed_agg.merge import merge_updates
from trailcast.learners.core.weights import Rows, Weights
from trailcast.ops.settings import build_settings

AGREEMENT = create_agreement()


def create_layout(site_count, agreement=AGREEMENT, poi_count=6, sum_count=0):
    announcement = Announcement(1, 1, sum_count, {}, 0, b"", poi_count, b"", round_size=2000, timeout_seconds=30)
    return VectorLayout(agreement, np.arange(poi_count), announcement, site_count)


@settings(derandomize=True, deadline=None, max_examples=15)
@given(st.integers(2, 20), st.sampled_from([0.01, 0.3, 20]), st.integers(0, 99))
def test_decoded_sum_equals_plain_merge_of_clipped_changes(site_count, scale, seed):
    rng, layout, updates = np.random.default_rng(seed), create_layout(site_count), []
    total, keys = layout.create_vector(), np.sort(AGREEMENT.poi_keys)
    for _ in range(site_count):
        rows = rng.normal(scale, scale, (6, 2)).astype(np.float32)
        dense = {DENSE_ARRAY: rng.uniform(-5, 5, AGREEMENT.dense_shapes[DENSE_ARRAY]).astype(np.float32) * scale}
        visit_count = int(rng.integers(100, 4000))
        contribution = Contribution(Weights(dense, {POI_TABLE: Rows(keys, rows)}), visit_count, np.arange(6))
        total.add_bytes(layout.encode_contribution(contribution, rng).to_bytes())
        clipped = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1)
        updates.append((Weights(dense, {POI_TABLE: Rows(keys, clipped)}), min(visit_count, 2000)))
    actual, expected = layout.decode_sum(total), merge_updates(Weights(), updates, "bounded-sum")
    assert actual.visitor_counts.tolist() == [site_count * index for index in range(6)]
    assert actual.change.dense[DENSE_ARRAY] == pytest.approx(expected.dense[DENSE_ARRAY], abs=1e-4)
    assert actual.change.tables[POI_TABLE].values == pytest.approx(expected.tables[POI_TABLE].values, abs=3e-3)


def test_row_longer_than_its_reported_norms_is_rejected():
    layout = create_layout(3)
    vector = layout.create_vector()
    vector.words16[6] = 100
    with pytest.raises(InvalidSumError, match="longer than"):
        layout.decode_sum(vector)


@pytest.mark.parametrize(("poi_count", "max_bytes"), [(5000, 3_500_000), (500_000, 35_000_000)])
def test_upload_size_is_bounded_and_rotation_covers_every_poi(poi_count, max_bytes):
    directory = (DirectoryEntry(f"p{index}", (f"category {index % 400}",)) for index in range(poi_count))
    agreement = create_agreement(directory, build_settings({}).get_model_config())
    envelope_bytes = 200
    assert create_layout(20, agreement, poi_count).create_vector().byte_count + envelope_bytes <= max_bytes
    round_count = -(-poi_count // MAX_ROUND_POI_COUNT)
    indices = [create_layout(20, agreement, poi_count, sum_count).poi_indices for sum_count in range(round_count)]
    assert np.array_equal(np.sort(np.concatenate(indices)), np.arange(poi_count))
