"""What the hub and all sites must agree on: the POI directory, the visitor threshold and the model's shape."""

from collections.abc import Iterable
from hashlib import sha256
from typing import NamedTuple

import msgspec
import numpy as np

from trailcast.errors import UsageError
from trailcast.fed_agg.merge import collect_poi_keys, select_rows
from trailcast.fed_agg.validation import compute_dense_shapes, compute_table_widths
from trailcast.learners.catalog.private_categories import PrivateCategories
from trailcast.learners.catalog.visibility import FEDERATED_POIS
from trailcast.learners.core.keys import hash_category, hash_id
from trailcast.learners.core.parameters import get_table_keys
from trailcast.learners.core.weights import POI_TABLE_PREFIX, Rows, Weights
from trailcast.learners.location_trails.tables import WEEK_CONTEXTS, WEEK_VECTORS
from trailcast.learners.revamp.parameters import CATEGORY_OFFSETS
from trailcast.learners.settings import PrivacySettings

WEEK_TABLES = (WEEK_VECTORS, WEEK_CONTEXTS)


class DirectoryEntry(NamedTuple):
    poi: str
    categories: tuple[str, ...]


class Agreement:
    """One party's copy of the agreed values. The directory is append-only, so its version is its length.

    Attributes:
        poi_keys: The keys of the listed POIs, in directory order.
        is_private: For each listed POI, whether the directory gives it a category that this party treats as private.
        dense_shapes: The shape of each dense array, by name.
        table_widths: The row width of each table that sites train jointly. App categories are site-local.
    """

    def __init__(
        self, entries: Iterable[DirectoryEntry], model_config: dict[str, str], privacy: PrivacySettings
    ) -> None:
        self._entries = list(entries)
        self._directory_hashes: dict[int, bytes] = {}
        self.model_config, self.min_visitor_count = model_config, privacy.min_visitors
        self.poi_keys = np.array([hash_id(entry.poi) for entry in self._entries], np.int64)
        if repeated_count := len(self.poi_keys) - len(np.unique(self.poi_keys)):
            raise UsageError(f"--poi-directory has {repeated_count} rows that repeat a POI id; list each POI once")
        has_private_name = PrivateCategories(privacy.private_categories).has_private_name
        self.is_private = np.array([has_private_name(entry.categories) for entry in self._entries], bool)
        pairs = [(index, hash_category(name)) for index, entry in enumerate(self._entries) for name in entry.categories]
        self._category_poi_indices, self._category_keys = np.array(pairs, np.int64).reshape(-1, 2).T
        self.dense_shapes = dict(sorted(compute_dense_shapes(model_config).items()))
        self.table_widths = {
            name: width
            for name, width in sorted(compute_table_widths(model_config).items())
            if name.startswith(POI_TABLE_PREFIX) or name in (CATEGORY_OFFSETS, *WEEK_TABLES)
        }

    def hash_directory(self, directory_size: int) -> bytes:
        """Return the SHA-256 hash of the first `directory_size` entries."""
        if directory_size not in self._directory_hashes:
            digest = sha256(msgspec.msgpack.encode(self._entries[:directory_size])).digest()
            self._directory_hashes = {directory_size: digest}
        return self._directory_hashes[directory_size]

    def compute_hash(self, directory_size: int) -> bytes:
        """Return the SHA-256 hash of all agreed values, with the first `directory_size` entries of the directory."""
        settings = sorted(self.model_config.items()), self.min_visitor_count, self.dense_shapes, self.table_widths
        return sha256(msgspec.msgpack.encode((settings, self.hash_directory(directory_size)))).digest()

    def get_category_keys(self, poi_indices: np.ndarray) -> np.ndarray:
        """Return the sorted keys of the categories of the POIs at `poi_indices` in the directory."""
        return np.unique(self._category_keys[np.isin(self._category_poi_indices, poi_indices)])

    def find_public_indices(self, hub_weights: Weights, directory_size: int) -> np.ndarray:
        """Return the directory indices of the POIs that the hub's model marks as public, or has a row of."""
        marked_keys = get_table_keys(hub_weights.overwrite_tables, FEDERATED_POIS)
        public_keys = np.concatenate([marked_keys, collect_poi_keys([hub_weights])])
        return np.flatnonzero(np.isin(self.poi_keys[:directory_size], public_keys))

    def select_shared_weights(self, weights: Weights, poi_indices: np.ndarray) -> Weights:
        """Return the jointly trained arrays, with rows only of the POIs at `poi_indices` and of their categories."""
        poi_keys, category_keys = self.poi_keys[poi_indices], self.get_category_keys(poi_indices)
        tables = {}
        for name, rows in weights.tables.items():
            if name in WEEK_TABLES:
                tables[name] = rows
            elif name in self.table_widths:
                allowed_keys = category_keys if name == CATEGORY_OFFSETS else poi_keys
                tables[name] = select_rows(rows, np.isin(rows.keys, allowed_keys))
        dense = {name: array for name, array in weights.dense.items() if name in self.dense_shapes}
        return Weights(dense=dense, tables=tables)

    def mark_public_pois(self, weights: Weights, poi_indices: np.ndarray) -> Weights:
        """Return `weights` with the POIs at `poi_indices` as its list of public POIs."""
        keys = np.sort(self.poi_keys[poi_indices])
        return weights | Weights(overwrite_tables={FEDERATED_POIS: Rows(keys, np.ones((len(keys), 1), np.float32))})
