"""The catalog's indexes against a scan of all POIs, after random changes."""

import numpy as np
import pytest

from trailcast.learners.catalog.arrays import compute_popularity
from trailcast.learners.catalog.catalog import Catalog
from trailcast.learners.catalog.statistics import PoiMetadata, PoiStatistics
from trailcast.learners.serving.filters import RowFilter
from trailcast.learners.serving.position import compute_distances_km, compute_nearby_weight
from trailcast.learners.serving.query import PoiFilter
from trailcast.learners.settings import PrivacySettings

CATEGORIES, TAGS = ("Café", "CAFÉ", "Bar", "Park", "Zoo"), ("wifi", "terrace", "cash")
HOURS_BY_OPEN = {True: "24/7", False: "off", None: None}
CENTERS = ((40.7, -74.0), (-16.8, 179.99), (-16.8, -179.99), (89.99, 0.0))
NO_KEYS = np.zeros(0, np.int64)


def draw_position(rng):
    return tuple((CENTERS[rng.integers(len(CENTERS))] + rng.uniform(-0.01, 0.01, 2)).round(3).tolist())


def draw_names(rng, names):
    return tuple(rng.choice(names, rng.integers(3), replace=False).tolist())


@pytest.fixture(scope="module")
def site():
    """A catalog, and the last metadata of each POI."""
    rng, catalog, metadata_by_key = np.random.default_rng(0), Catalog(PrivacySettings()), {}
    for step, key in enumerate(rng.integers(1, 1500, 6000).tolist()):
        position = draw_position(rng) if rng.random() < 0.9 else (None, None)
        metadata = PoiMetadata(f"p{key}", None, draw_names(rng, CATEGORIES), *position, tags=draw_names(rng, TAGS))
        metadata.visibility, metadata.hidden = "public" if rng.random() < 0.8 else "private", rng.random() < 0.05
        metadata.opening_hours = list(HOURS_BY_OPEN.values())[rng.integers(3)]
        statistics = PoiStatistics(f"p{key}", int(rng.integers(1, 50)))
        for _ in range(statistics.visitor_count):
            statistics.add_visit(0, 0)
        metadata_by_key[key] = metadata if rng.random() < 0.9 else None
        catalog.set_metadata_override(key, metadata_by_key[key])
        catalog.set_statistics(0, key, metadata_by_key[key] and statistics)
        if not step % 40:
            catalog.refresh_decayed_counts()
    return catalog, {key: metadata for key, metadata in metadata_by_key.items() if metadata}


def passes_filter(metadata, distance_km, poi_filter):
    categories = {name.casefold() for name in poi_filter.categories}
    return (
        not metadata.hidden
        and (not categories or bool(categories & {name.casefold() for name in metadata.categories}))
        and set(poi_filter.tags) <= set(metadata.tags)
        and (poi_filter.near is None or distance_km <= poi_filter.radius / 1000)
        and (poi_filter.open_at is None or metadata.opening_hours == HOURS_BY_OPEN[True])
    )


@pytest.mark.parametrize("seed", range(40))
def test_search_returns_the_best_rows_of_a_scan(site, seed):
    (catalog, metadata_by_key), rng = site, np.random.default_rng(seed)
    keys, rows = list(metadata_by_key), catalog.find_rows(metadata_by_key)
    poi_filter = PoiFilter(
        categories=draw_names(rng, (*CATEGORIES, "Unknown")),
        tags=draw_names(rng, TAGS),
        exclude=keys[::7],
        near=draw_position(rng) if seed % 2 else None,
        radius=rng.uniform(100, 3000),
        open_at=None if seed % 5 else (10**9, 0),
    )
    position = draw_position(rng) if seed % 3 == 0 else None
    distances_km = compute_distances_km(catalog, rows, poi_filter.near or (0, 0))
    expected_mask = [
        key not in poi_filter.exclude and passes_filter(metadata_by_key[key], distance_km, poi_filter)
        for key, distance_km in zip(keys, distances_km, strict=True)
    ]
    row_filter, pois = RowFilter(catalog, poi_filter, NO_KEYS), catalog.arrays.pois
    assert row_filter.test_rows(rows).tolist() == expected_mask

    def compute_scores(selected_rows):
        if position is None:
            return np.array([compute_popularity(catalog.arrays, row) for row in selected_rows])
        weights = compute_nearby_weight(compute_distances_km(catalog, selected_rows, position).astype(float))
        return weights * np.sqrt(pois["visitor_count"][selected_rows] + 1)

    allowed_rows, actual_rows = rows[expected_mask & pois["public"][rows]], row_filter.search_public_rows(position, 20)
    assert set(actual_rows) <= set(allowed_rows) and len(set(actual_rows)) == len(actual_rows)
    assert compute_scores(actual_rows) == pytest.approx(-np.sort(-compute_scores(allowed_rows))[:20], rel=1e-4)


def test_catalog_returns_the_last_metadata(site):
    catalog, metadata_by_key = site
    assert len(catalog) == len(metadata_by_key)
    assert {key: catalog.get_metadata(key) for key in metadata_by_key} == metadata_by_key
