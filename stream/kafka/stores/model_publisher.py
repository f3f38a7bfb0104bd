"""The blobs that store new models on the `models` topic, delete old ones, and remove erased rows from all."""

import secrets
from collections.abc import Callable, Iterable

import numpy as np

from trailcast.fed_agg import model_parts
from trailcast.fed_agg.erasure import NO_KEYS, collect_row_keys, erase_rows
from trailcast.fed_agg.messages import Model
from trailcast.fed_agg.model_parts import ModelBase, PartList
from trailcast.learners.core.keys import merge_sorted_keys
from trailcast.learners.core.table_changes import TableChanges
from trailcast.learners.serving.poi_vector_table import SERVING_TABLES
from trailcast.stream.kafka.stores.blob_store import Blob
from trailcast.stream.kafka.stores.federation_store import Transaction
from trailcast.stream.kafka.stores.model_store import (
    PART_BLOB_PREFIX,
    TRAINING_BLOB_SUFFIX,
    ModelStore,
    get_model_blob_name,
)


class ModelPublisher:
    """Tracks what the topic holds. The caller must commit each returned transaction, or else create a new publisher."""

    def __init__(self, store: ModelStore, models: Iterable[Model]) -> None:
        """`models` are the served model and the candidate, as read from `store`."""
        self._store = store
        self._models = {model.version: model for model in models}
        self._parts_by_version: dict[int, PartList | None] = {}
        self._keys_by_blob: dict[str, np.ndarray] = {}
        for version in store.versions:
            if base := store.read_base(version):
                self._record_base(base)
        self._part_blobs = {name for name in store.manifests if name.startswith(PART_BLOB_PREFIX)}

    def add_model(self, model: Model, served_version: int) -> Transaction:
        """Store `model` as a delta from the stored model `served_version`, and as a snapshot if one is due."""
        transaction: Transaction = {}
        parts, row_count = self._parts_by_version.get(served_version), model_parts.count_model_rows(model)
        changes = model_parts.compute_model_changes(self._models[served_version], model) if parts else {}
        changed_count = model_parts.count_changed_rows(changes)
        if not parts or not parts.snapshot or changed_count > min(row_count - 1, model_parts.MAX_DELTA_ROW_COUNT):
            parts = PartList(snapshot=self._add_snapshot(model, transaction))
        elif changes:
            parts = parts.append_delta(self._add_part(model.version, changes, transaction), changed_count)
            if parts.delta_row_count > row_count or len(parts.deltas) > model_parts.MAX_DELTA_COUNT:
                deltas = parts.deltas[-model_parts.RETAINED_DELTA_COUNT :]
                parts = PartList(self._add_snapshot(model, transaction), deltas, included_count=len(deltas))
        self._models[model.version] = model
        return transaction | self._build_base_blob(ModelBase(model, parts))

    def delete_models(self, versions: Iterable[int], served_version: int) -> Transaction:
        """Delete `versions`, and the parts that no other version needs."""
        names = list(map(get_model_blob_name, versions))
        self._parts_by_version = {
            version: parts
            for version, parts in self._parts_by_version.items()
            if get_model_blob_name(version) not in names
        }
        self._models = {version: model for version, model in self._models.items() if version >= served_version}
        used_parts = {
            name for parts in self._parts_by_version.values() if parts for name in parts.snapshot + parts.deltas
        }
        names += sorted(name for name in self._part_blobs if name.removesuffix(TRAINING_BLOB_SUFFIX) not in used_parts)
        self._part_blobs.difference_update(names)
        for name in names:
            self._keys_by_blob.pop(name, None)
        return dict.fromkeys(names)

    def erase_rows(
        self, rewritten_models: Iterable[Model], select_erased_keys: Callable[[np.ndarray], np.ndarray]
    ) -> Transaction:
        """Rewrite every blob that has a row for which `select_erased_keys` returns the key.

        `rewritten_models` are those of the served model and the candidate that have lost rows. Each gets a delta,
        from which readers that hold the rows learn of their removal.
        """
        transaction: Transaction = {}
        for name in sorted(self._part_blobs):
            changes = None if name in self._keys_by_blob else self._read_part(name)
            if len(erased_keys := select_erased_keys(self._keys_by_blob[name])):
                transaction |= self._build_part_blob(
                    name, _erase_part_rows(changes or self._read_part(name), erased_keys)
                )
        for model in rewritten_models:
            parts = self._parts_by_version[model.version]
            if parts and (changes := model_parts.compute_model_changes(self._models[model.version], model)):
                parts = parts.append_delta(self._add_part(model.version, changes, transaction), 0)
            self._models[model.version] = model
            transaction |= self._build_base_blob(ModelBase(model, parts))
        for version in list(self._parts_by_version):
            erased_keys = select_erased_keys(self._keys_by_blob[get_model_blob_name(version)])
            if len(erased_keys) and (base := self._store.read_base(version)):
                transaction |= self._build_base_blob(ModelBase(erase_rows(base.model, erased_keys), base.parts))
        return transaction

    def _add_snapshot(self, model: Model, transaction: Transaction) -> tuple[str, ...]:
        return tuple(self._add_part(model.version, part, transaction) for part in model_parts.split_snapshot(model))

    def _add_part(self, version: int, changes: TableChanges, transaction: Transaction) -> str:
        """Add one blob with the tables that workers read and one with the rest, and return the part's name."""
        part = f"{PART_BLOB_PREFIX}{version}.{secrets.token_hex(6)}"
        for name, is_served in ((part, True), (part + TRAINING_BLOB_SUFFIX, False)):
            selected = {table: change for table, change in changes.items() if (table in SERVING_TABLES) == is_served}
            transaction |= self._build_part_blob(name, selected)
        return part

    def _build_part_blob(self, name: str, changes: TableChanges) -> Transaction:
        self._record_part(name, changes)
        return {name: Blob(None, model_parts.encode_part(changes))}

    def _build_base_blob(self, base: ModelBase) -> Transaction:
        self._record_base(base)
        return {get_model_blob_name(base.model.version): Blob(base.model.header, base.to_bytes())}

    def _read_part(self, name: str) -> TableChanges:
        changes = model_parts.decode_part(self._store.read_required_blob(name) or b"")
        self._record_part(name, changes)
        return changes

    def _record_part(self, name: str, changes: TableChanges) -> None:
        self._part_blobs.add(name)
        self._keys_by_blob[name] = merge_sorted_keys([NO_KEYS, *(change.rows.keys for change in changes.values())])

    def _record_base(self, base: ModelBase) -> None:
        self._parts_by_version[base.model.version] = base.parts
        self._keys_by_blob[get_model_blob_name(base.model.version)] = collect_row_keys(base.stored_model.weights)


def _erase_part_rows(changes: TableChanges, erased_keys: np.ndarray) -> TableChanges:
    return {
        name: change._replace(rows=change.rows.select_rows(~np.isin(change.rows.keys, erased_keys)))
        for name, change in changes.items()
    }
