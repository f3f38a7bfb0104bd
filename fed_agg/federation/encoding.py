"""The fixed-point vector that sites upload, and the decoding of a sum of such vectors.

The 16-bit words are one visitor count per listed POI, and then each table's rows. The 32-bit words are each row's
squared norm, the dense changes times the capped visit count, that count, the uncapped count, and the check words.
"""

from math import prod
from typing import NamedTuple

import numpy as np

from trailcast.errors import TrailcastError
from trailcast.fed_agg.federation.agreement import WEEK_TABLES, Agreement
from trailcast.fed_agg.federation.identity import MAX_SITE_COUNT
from trailcast.fed_agg.federation.masking import WordVector
from trailcast.fed_agg.federation.protocol import Announcement
from trailcast.fed_agg.merge import bound_row_sums
from trailcast.fed_agg.validation import MAX_WEIGHT_CHANGE
from trailcast.learners.core.weights import Rows, Weights
from trailcast.learners.location_trails.corpus import WEEK_KEYS
from trailcast.learners.revamp.parameters import CATEGORY_OFFSETS

MAX_ROUND_POI_COUNT = 50_000
"""With more public POIs, successive rounds take successive ranges of them."""
MAX_ROW_NORM = 1.0
_CHECK_WORD_COUNT = 16
_MAX_VISIT_COUNT = (2**32 - 1) // MAX_SITE_COUNT


class Contribution(NamedTuple):
    """One site's input to a round, or the merged result of all.

    Attributes:
        change: The change of the weights.
        visit_count: The number of visits that `change` was trained on.
        visitor_counts: For each listed POI, the number of visitors who had not been reported before.
    """

    change: Weights
    visit_count: int
    visitor_counts: np.ndarray


class InvalidSumError(TrailcastError):
    """The masks did not cancel, or a site's vector was not a valid encoding."""


class _Sections(NamedTuple):
    """Views of the parts of a `WordVector`."""

    visitor_counts: np.ndarray
    rows: dict[str, np.ndarray]
    squared_norms: dict[str, np.ndarray]
    dense: dict[str, np.ndarray]
    visit_counts: np.ndarray
    check_words: np.ndarray


class VectorLayout:
    """The layout of the attempt that `announcement` opened, for a roster of `site_count` sites.

    `poi_indices` are those of the directory indices `public_indices` whose rows are in the vector.
    """

    def __init__(
        self, agreement: Agreement, public_indices: np.ndarray, announcement: Announcement, site_count: int
    ) -> None:
        self._agreement, self._site_count, self._directory_size = agreement, site_count, announcement.directory_size
        start = announcement.sum_count * MAX_ROUND_POI_COUNT % max(len(public_indices), 1)
        self.poi_indices = np.roll(public_indices, -start)[:MAX_ROUND_POI_COUNT]
        other_keys = dict.fromkeys(WEEK_TABLES, WEEK_KEYS)
        other_keys[CATEGORY_OFFSETS] = agreement.get_category_keys(self.poi_indices)
        poi_keys = np.sort(agreement.poi_keys[self.poi_indices])
        self._table_keys = {name: other_keys.get(name, poi_keys) for name in agreement.table_widths}
        self._visit_cap = min(announcement.round_size, _MAX_VISIT_COUNT)
        self._max_row_value = (2**15 - 1) // site_count
        self._row_scale = self._max_row_value / MAX_ROW_NORM
        self._dense_scale = ((2**31 - 1) // site_count - 1) / (MAX_WEIGHT_CHANGE * self._visit_cap)

    def create_vector(self) -> WordVector:
        """Return a vector of zeros."""
        return WordVector.create_zeros(*map(sum, self._list_section_sizes()))

    def encode_contribution(self, contribution: Contribution, rng: np.random.Generator) -> WordVector:
        """Clip each row to `MAX_ROW_NORM`, and round all values stochastically.

        The change must have passed `find_weights_error`, and may have only rows that are in the layout.
        """
        vector = self.create_vector()
        sections, change = self._split_sections(vector), contribution.change
        sections.visitor_counts[:] = contribution.visitor_counts
        for name, (keys, values) in change.tables.items():
            norms = np.linalg.norm(values, axis=1, keepdims=True)
            scaled = values * (self._max_row_value / np.maximum(norms, MAX_ROW_NORM))
            integers = _round_stochastically(scaled, rng).clip(-self._max_row_value, self._max_row_value)
            indices = np.searchsorted(self._table_keys[name], keys)
            sections.rows[name][indices], sections.squared_norms[name][indices] = integers, _sum_squares(integers)
        capped_count = min(contribution.visit_count, self._visit_cap) if change.dense else 0
        for name, array in change.dense.items():
            scaled = array.astype(np.float64) * (capped_count * self._dense_scale)
            sections.dense[name][...] = _round_stochastically(scaled, rng)
        sections.visit_counts[:] = capped_count, min(contribution.visit_count, _MAX_VISIT_COUNT)
        return vector

    def decode_sum(self, vector: WordVector) -> Contribution:
        """Merge the sum of the roster's vectors: rows by `bounded-sum`, dense arrays by the visit-weighted mean.

        Raises `InvalidSumError` if `vector` cannot be such a sum.
        """
        sections, tables = self._split_sections(vector), {}
        if sections.check_words.any():
            raise InvalidSumError("the check words are not zero")
        for name, integers in sections.rows.items():
            square_of_sum, sum_of_squares = _sum_squares(integers), sections.squared_norms[name].astype(np.int64)
            if np.any(square_of_sum > self._site_count * sum_of_squares):  # The Cauchy-Schwarz inequality.
                raise InvalidSumError(f"a row of {name} is longer than its summed squared norms allow")
            if (is_changed := square_of_sum > 0).any():
                total = integers[is_changed].astype(np.float32)
                bound_row_sums(total, sum_of_squares[is_changed].astype(np.float32))
                tables[name] = Rows(self._table_keys[name][is_changed], total / np.float32(self._row_scale))
        capped_count, visit_count = sections.visit_counts.tolist()
        dense = {
            name: np.asarray(integers / (capped_count * self._dense_scale), np.float32)
            for name, integers in sections.dense.items()
            if capped_count and integers.any()
        }
        return Contribution(Weights(dense, tables), visit_count, sections.visitor_counts.astype(np.int64))

    def _list_section_sizes(self) -> tuple[list[int], list[int]]:
        """Return the lengths of the consecutive sections of the 16-bit and of the 32-bit words."""
        agreement, row_counts = self._agreement, [len(keys) for keys in self._table_keys.values()]
        table_sizes = [count * width for count, width in zip(row_counts, agreement.table_widths.values(), strict=True)]
        dense_sizes = map(prod, agreement.dense_shapes.values())
        return [self._directory_size, *table_sizes], [*row_counts, *dense_sizes, 2, _CHECK_WORD_COUNT]

    def _split_sections(self, vector: WordVector) -> _Sections:
        parts16, parts32 = (
            iter(np.split(words, np.cumsum(sizes)[:-1]))
            for words, sizes in zip(vector, self._list_section_sizes(), strict=True)
        )
        widths, shapes = self._agreement.table_widths, self._agreement.dense_shapes
        return _Sections(
            visitor_counts=next(parts16),
            rows={name: next(parts16).view("<i2").reshape(-1, width) for name, width in widths.items()},
            squared_norms={name: next(parts32) for name in widths},
            dense={name: next(parts32).view("<i4").reshape(shape) for name, shape in shapes.items()},
            visit_counts=next(parts32),
            check_words=next(parts32),
        )


def _round_stochastically(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Round to a neighboring integer, so that the expected result equals the value."""
    floor = np.floor(values)
    return (floor + (rng.random(values.shape, np.float32) < values - floor)).astype(np.int32)


def _sum_squares(integers: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("ij,ij->i", integers, integers, dtype=np.int64))
