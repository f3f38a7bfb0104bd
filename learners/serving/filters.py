"""Selection of the catalog rows that pass a query's filters, through the catalog's indexes."""

import math

import numpy as np

from trailcast.learners.catalog.arrays import EARTH_RADIUS_KM, find_poi_rows, select_popular_rows, to_cartesian_km
from trailcast.learners.catalog.catalog import Catalog
from trailcast.learners.catalog.columns import CATEGORY_NAME, TAG_NAME
from trailcast.learners.catalog.search_tree import OPENING_HOURS_LABEL
from trailcast.learners.catalog.statistics import Coordinates
from trailcast.learners.serving.position import select_nearby_rows
from trailcast.learners.serving.query import PoiFilter
from trailcast.learners.serving.row_search import Conditions, build_row_mask, search_rows

_SEARCH_GROWTH_FACTOR = 4


class RowFilter:
    """The conditions of one query. A hidden POI, or one among `excluded_keys`, never passes."""

    def __init__(self, catalog: Catalog, poi_filter: PoiFilter, excluded_keys: np.ndarray) -> None:
        storage, self._catalog, self._open_at = catalog.storage, catalog, poi_filter.open_at
        excluded_keys = np.concatenate([np.fromiter(poi_filter.exclude, np.int64), excluded_keys], dtype=np.int64)
        any_labels = {storage.names.find_label(CATEGORY_NAME, name) for name in poi_filter.categories}
        all_labels = [storage.names.find_label(TAG_NAME, name) for name in poi_filter.tags]
        circle: tuple[float, ...] = ()
        if poi_filter.near is not None:
            chord_km = 2 * EARTH_RADIUS_KM * math.sin(min(poi_filter.radius / 2000 / EARTH_RADIUS_KM, math.pi / 2))
            circle = *to_cartesian_km(*poi_filter.near), chord_km
        self._conditions = Conditions(
            pois=storage.arrays.pois,
            summaries=storage.columns.summaries,
            references=storage.columns.references,
            names=storage.columns.names,
            any_labels=np.array(sorted(any_labels), np.int64),
            all_labels=np.array(all_labels + [OPENING_HOURS_LABEL] * (self._open_at is not None), np.int64),
            excluded_rows=np.sort(find_poi_rows(storage.arrays, excluded_keys)),
            circle=np.array(circle, np.float32),
        )

    def test_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return for each of the catalog `rows` whether it passes. It may be private."""
        mask = build_row_mask(self._conditions, rows)
        if self._open_at is not None:
            mask[mask] = self._catalog.get_open_mask(rows[mask], *self._open_at)
        return mask

    def retrieve_rows(self, user_rows: np.ndarray, position: Coordinates | None, count: int) -> np.ndarray:
        """Return `count` of `user_rows` and `count` public rows that pass: the most popular, or near `position`."""
        rows = user_rows[self.test_rows(user_rows)]
        if position is None:
            rows = select_popular_rows(self._catalog.arrays, rows, count)
        else:
            rows = select_nearby_rows(self._catalog, rows, position, count)
        return np.concatenate([rows, self.search_public_rows(position, count)])

    def search_public_rows(self, position: Coordinates | None, count: int) -> np.ndarray:
        """Return `count` public rows that pass. The index has no opening hours, so closed POIs prolong the search."""
        point, search_count = np.array(to_cartesian_km(*position) if position else (), np.float32), count
        while True:
            rows = search_rows(self._catalog.storage.tree, self._conditions, point, search_count)
            open_rows = rows if self._open_at is None else rows[self._catalog.get_open_mask(rows, *self._open_at)]
            if len(open_rows) >= count or len(rows) < search_count:
                return open_rows[:count]
            search_count *= _SEARCH_GROWTH_FACTOR
