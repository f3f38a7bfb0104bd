import numpy as np
import pytest

from trailcast.learners.catalog.catalog import Catalog
from trailcast.learners.catalog.statistics import PoiMetadata
from trailcast.learners.core.table_changes import TableChange
from trailcast.learners.core.weights import Rows, Weights
from trailcast.learners.location_trails.tables import POI_VECTORS
from trailcast.learners.revamp.parameters import POI_EMBEDDINGS, get_trail_vectors
from trailcast.learners.revamp.poi_vectors import CACHE_ROW_COUNT, PRECISE_ROW_COUNT, find_vector_row
from trailcast.learners.serving.poi_vector_table import PoiVectorTable
from trailcast.learners.serving.similarity import find_similar_pois
from trailcast.learners.settings import EmbeddingSettings, PrivacySettings, ScorerSettings

EMBEDDING_SETTINGS, SCORER_SETTINGS = EmbeddingSettings(dimension=24), ScorerSettings(revamp_dim=16)
KEYS = np.arange(1, PRECISE_ROW_COUNT + 5000)


@pytest.fixture
def weights():
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((1000, 24), np.float32)[KEYS % 1000] + rng.random((len(KEYS), 24), np.float32)
    embeddings = rng.standard_normal((len(KEYS), 16), np.float32)
    return Weights(tables={POI_VECTORS: Rows(KEYS, vectors), POI_EMBEDDINGS: Rows(KEYS, embeddings)})


@pytest.fixture
def table(weights):
    table = PoiVectorTable(SCORER_SETTINGS, EMBEDDING_SETTINGS, seed=0)
    table.load_weights(weights)
    return table


def test_cached_rows_follow_the_projection_and_outlast_half_the_cache(weights, table):
    trails = get_trail_vectors(weights, KEYS, EMBEDDING_SETTINGS, 0)
    for scale in (0.1, 0.2):
        table.set_projection(projection := np.full((24, 16), scale, np.float32))
        expected = weights.tables[POI_EMBEDDINGS].values + trails @ projection
        for keys in np.array_split(KEYS, len(KEYS) // (CACHE_ROW_COUNT // 2) + 1):
            rows = [find_vector_row(table.vectors, key) for key in keys.tolist()]
            errors = np.abs(table.vectors.revamp[rows] - expected[keys - 1]).max(axis=1)
            assert (errors < np.where(keys <= PRECISE_ROW_COUNT, 2e-4, 0.04)).all()
    assert not table.vectors.revamp[find_vector_row(table.vectors, 10**9)].any()


def test_index_finds_the_nearest_public_pois_and_follows_changes(weights, table):
    catalog = Catalog(PrivacySettings())
    for key in KEYS.tolist():
        catalog.set_metadata_override(key, PoiMetadata(str(key), visibility="public" if key % 3 else "private"))
    trails = get_trail_vectors(weights, KEYS, EMBEDDING_SETTINGS, 0)
    table.update_index()
    hits = []
    for key in range(1, 3000, 150):
        cosines = trails @ trails[key - 1] * (KEYS % 3 != 0) * (key != KEYS)
        actual_keys = [int(poi) for poi, _ in find_similar_pois(catalog, table, key, 10)]
        assert len(actual_keys) == 10 and all(actual_key % 3 for actual_key in actual_keys)
        hits += np.isin(KEYS[np.argsort(-cosines)[:10]], actual_keys).tolist()
    assert table.index and np.mean(hits) > 0.9

    (removed_poi, _), *_ = find_similar_pois(catalog, table, 1, 10)
    moved_row = Rows(np.array([500]), weights.tables[POI_VECTORS].values[:1])
    change = TableChange(moved_row, np.array([[int(removed_poi)] * 2]))
    table.apply_changes(table.encode_changes({POI_VECTORS: change}))
    table.update_index()
    actual_pois = [poi for poi, _ in find_similar_pois(catalog, table, 1, 10)]
    assert actual_pois[0] == "500" and removed_poi not in actual_pois
    assert find_similar_pois(catalog, table, int(removed_poi), 10) == find_similar_pois(catalog, table, 3, 10) == []
