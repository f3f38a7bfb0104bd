"""A simulated catalog of any size, with a model that has a row for each POI, and users who visit it."""

from collections import Counter
from collections.abc import Iterator
from random import Random

import numpy as np

from trailcast.fed_agg.eviction import compute_last_updated_versions
from trailcast.fed_agg.messages import Model, ModelHeader
from trailcast.fed_agg.validation import compute_dense_shapes, compute_table_widths
from trailcast.learners.catalog.statistics import (
    MAX_SUCCESSOR_COUNT,
    CategoryStatistics,
    PoiMetadata,
    PoiStatistics,
    increment_count,
)
from trailcast.learners.core.keys import hash_category, hash_id
from trailcast.learners.core.local_time import SECONDS_PER_DAY
from trailcast.learners.core.visit_records import TrainingTrail, encode_visit
from trailcast.learners.core.weights import POI_TABLE_PREFIX, Rows, Weights
from trailcast.stream.schema.codec import VersionedCodec
from trailcast.stream.settings import Settings
from trailcast.stream.state.pois import poi_statistics
from trailcast.stream.state.storage.rows import ROW_HEADER

CITY_POI_COUNT, BLOCK_POI_COUNT, AREA_POI_COUNT = 100_000, 50, 2500
CATEGORY_NAMES = [f"Category {index}" for index in range(300)]
TAG_NAMES = [f"tag {index}" for index in range(20)]
FIRST_DAY, DAY_COUNT = 19_700, 60
_HOME_FRACTION = 0.1
_MAX_COUNTED_VISITS = 40
_CHUNK_ROW_COUNT = 32_768
_VERSION_1, _VERSION_2 = (VersionedCodec[object]("a row", version, object) for version in (1, 2))


class LargeCatalog:
    """Cities of up to 100,000 POIs, in blocks of 50 with consecutive indices.

    Visitor counts have a heavy tail, with a mean of about 3. A tenth of the POIs are homes. Every other POI has a `poi`
    event that gives it a name, a category, a tag and a position, and declares it public.
    """

    def __init__(self, poi_count: int, settings: Settings) -> None:
        self.settings, self.rng = settings, (rng := np.random.default_rng(0))
        self.ids = [f"poi-{index:012}" for index in range(poi_count)]
        self.keys = np.fromiter(map(hash_id, self.ids), np.int64)
        self.blocks = np.arange(poi_count) // BLOCK_POI_COUNT
        areas, cities = np.arange(poi_count) // AREA_POI_COUNT, np.arange(poi_count) // CITY_POI_COUNT
        self.positions = rng.uniform((30, -120), (50, -70), (cities[-1] + 1, 2))[cities]
        for groups, degrees in ((areas, 0.06), (self.blocks, 0.02), (np.arange(poi_count), 0.002)):
            self.positions += rng.normal(0, degrees, (groups[-1] + 1, 2))[groups]
        weights = 1 / np.arange(1, len(CATEGORY_NAMES) + 1)
        self.categories = rng.choice(len(CATEGORY_NAMES), poi_count, p=weights / weights.sum())
        self.is_home = rng.random(poi_count) < _HOME_FRACTION
        self.visitor_counts = np.where(self.is_home, 1, np.minimum(1 + 1.3 * rng.pareto(1.5, poi_count), 1e4)).astype(
            int
        )
        self._cumulative_visitors = np.cumsum(self.visitor_counts)

    def iterate_rows(self) -> Iterator[tuple[int, bytes, bytes]]:
        """Yield the partition index, key and value of each record of the `places` topic."""
        partition_count, header, keys = self.settings.windows.partitions, ROW_HEADER.pack(0, 0), self.keys.tolist()
        random = Random(0).random
        for partition in range(partition_count):
            day_counts = dict.fromkeys(range(FIRST_DAY, FIRST_DAY + DAY_COUNT), 1000)
            yield partition, poi_statistics.DAILY_USERS_KEY, header + _VERSION_1.encode(day_counts)
            for name in CATEGORY_NAMES:
                key = poi_statistics.CATEGORY_TAG + poi_statistics.encode_poi_key(hash_category(name))
                yield partition, key, header + _VERSION_1.encode(CategoryStatistics(name, 100))
        columns = (
            self.positions.round(6).tolist(),
            self.categories.tolist(),
            self.visitor_counts.tolist(),
            self.is_home.tolist(),
        )
        for index, (poi, (lat, lon), category, visitor_count, is_home) in enumerate(
            zip(self.ids, *columns, strict=True)
        ):
            key, name = poi_statistics.encode_poi_key(keys[index]), "Home" if is_home else CATEGORY_NAMES[category]
            if not is_home:
                tags = (TAG_NAMES[index % len(TAG_NAMES)],)
                metadata = PoiMetadata(poi, f"Place {index}", (name,), lat, lon, visibility="public", tags=tags)
                value = header + _VERSION_2.encode(metadata)
                yield index % partition_count, poi_statistics.METADATA_TAG + key, value
            for partition, count in Counter(int(random() * partition_count) for _ in range(visitor_count)).items():
                statistics = PoiStatistics(poi, count, category_votes={name: count}, position_votes={(lat, lon): count})
                for _ in range(min(count, _MAX_COUNTED_VISITS)):
                    statistics.add_visit(int((FIRST_DAY + random() * DAY_COUNT) * SECONDS_PER_DAY), 0)
                    increment_count(
                        statistics.successor_counts, keys[index - 1 - int(random() * 99)], MAX_SUCCESSOR_COUNT
                    )
                yield partition, poi_statistics.STATISTICS_TAG + key, header + _VERSION_2.encode(statistics)

    def build_model(self) -> Model:
        """A POI's row is the sum of equally long random vectors for its area, its block, its category and itself."""
        config, order, tables = self.settings.get_model_config(), np.argsort(self.keys), {}
        groups = (order // AREA_POI_COUNT, self.blocks[order], self.categories[order], np.arange(len(order)) % 65_521)
        for name, width in compute_table_widths(config).items():
            if name.startswith(POI_TABLE_PREFIX):
                # Multiples of 2**-12 are exact in float16, as the rows of a merged model are.
                terms = [
                    np.rint(200 * self.rng.standard_normal((g.max() + 1, width), np.float32)) / 4096 for g in groups
                ]
                values = np.zeros((len(order), width), np.float32)
                for start in range(0, len(order), _CHUNK_ROW_COUNT):
                    chunk = slice(start, start + _CHUNK_ROW_COUNT)
                    for term, group in zip(terms, groups, strict=True):
                        values[chunk] += term[group[chunk]]
                tables[name] = Rows(self.keys[order], values.clip(-0.5, 0.5, out=values))
        weights = Weights(dense=self.draw_dense_weights(), tables=tables)
        versions = compute_last_updated_versions(weights, Model().last_updated_versions, (), 1)
        return Model(
            ModelHeader(version=1, model_config=config, weights_version=1, visit_count=10**7), weights, versions
        )

    def draw_dense_weights(self) -> dict[str, np.ndarray]:
        shapes = compute_dense_shapes(self.settings.get_model_config())
        return {name: 0.01 * self.rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}

    def draw_visits(self, count: int) -> np.ndarray:
        """Return the POI indices of one user's visits: in one area, and in proportion to the visitor counts."""
        start = self.rng.integers(len(self.ids) // AREA_POI_COUNT) * AREA_POI_COUNT
        low, high = self._cumulative_visitors[[start, start + AREA_POI_COUNT - 1]]
        return np.searchsorted(self._cumulative_visitors, self.rng.integers(low, high, count), "right")

    def encode_history(self, indices: np.ndarray) -> bytes:
        start_ms = (FIRST_DAY + DAY_COUNT - 5) * SECONDS_PER_DAY * 1000
        return b"".join(
            encode_visit(key, start_ms + i * 7_200_000, 0) for i, key in enumerate(self.keys[indices].tolist())
        )

    def draw_trail(self, visit_count: int) -> TrainingTrail:
        """Return a trail of a new user, so that few POIs repeat between trails."""
        indices, (trail_id, user) = self.draw_visits(visit_count), self.rng.integers(1, 2**62, 2).tolist()
        categories: list[tuple[str, ...]] = [(CATEGORY_NAMES[category],) for category in self.categories[indices]]
        return TrainingTrail(trail_id, user, False, self.encode_history(indices), categories, [()] * visit_count)
