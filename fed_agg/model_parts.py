"""A model as a small base and a list of parts with its POI rows, so that a round stores only the rows that it changed.

The base has the header, the dense arrays, the category tables and the list of parts. Versions share parts.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, Self

import msgspec
import numpy as np

from trailcast.fed_agg.messages import Model, ModelHeader
from trailcast.fed_agg.serialization import MalformedDataError, deserialize_arrays, extract_section, serialize_arrays
from trailcast.learners.core.table_changes import TableChange, TableChanges, compute_table_change
from trailcast.learners.core.weights import POI_TABLE_PREFIX, Rows

FORMAT_VERSION = 2
SNAPSHOT_PART_ROW_COUNT = 16_384
MAX_DELTA_ROW_COUNT = 131_072
"""A larger change is stored as a snapshot, which a worker loads beside its model instead of into it."""
MAX_DELTA_COUNT = 256
RETAINED_DELTA_COUNT = 4
"""A snapshot keeps this many earlier deltas, so that a reader that follows the versions need not read it."""
_VERSIONS_TABLE = "touched"
_PARTS_TENSOR = "parts"

PoiTables = dict[str, Rows]
"""A model's POI tables by name, and its `last_updated_versions`."""


class PartList(msgspec.Struct, frozen=True):
    """The names of a model's parts.

    Attributes:
        included_count: The number of leading `deltas` that `snapshot` includes.
        delta_row_count: The number of rows in the other deltas.
    """

    snapshot: tuple[str, ...] = ()
    deltas: tuple[str, ...] = ()
    included_count: int = 0
    delta_row_count: int = 0

    @property
    def last_part(self) -> str | None:
        """The name that identifies the rows that these parts add up to."""
        return next(reversed(self.snapshot + self.deltas), None)

    def list_all_parts(self) -> tuple[str, ...]:
        """Return the parts that a reader with no rows must apply."""
        return self.snapshot + self.deltas[self.included_count :]

    def list_parts_after(self, last_part: str | None) -> tuple[str, ...] | None:
        """Return the parts that a reader at `last_part` must apply, or None if it must start again.

        >>> parts = PartList(snapshot=("s",), deltas=("a", "b", "c"), included_count=2)
        >>> parts.list_parts_after("a"), parts.list_parts_after("s"), parts.list_parts_after("x")
        (('b', 'c'), ('c',), None)
        """
        if last_part in self.deltas:
            return self.deltas[self.deltas.index(last_part) + 1 :]
        return self.deltas[self.included_count :] if (last_part,) == self.snapshot[-1:] else None

    def append_delta(self, name: str, row_count: int) -> Self:
        deltas, delta_row_count = (*self.deltas, name), self.delta_row_count + row_count
        return msgspec.structs.replace(self, deltas=deltas, delta_row_count=delta_row_count)


class ModelBase(NamedTuple):
    """`parts` is None if `model` has its own POI rows, as in format version 1 and after a restore."""

    model: Model
    parts: PartList | None

    @property
    def stored_model(self) -> Model:
        """`model` without the rows that are in parts."""
        empty_tables = {name: rows.select_rows(slice(0)) for name, rows in get_poi_tables(self.model).items()}
        return self.model if self.parts is None else replace_poi_tables(self.model, empty_tables)

    def to_bytes(self) -> bytes:
        if self.parts is None:
            return self.model.to_bytes()
        arrays = self.stored_model.to_arrays()
        arrays[_PARTS_TENSOR] = np.frombuffer(msgspec.json.encode(self.parts), np.uint8)
        return serialize_arrays(self.model.header, arrays, FORMAT_VERSION)

    @classmethod
    def from_bytes(cls, data: bytes) -> "ModelBase":
        header, arrays = deserialize_arrays(data, "a model", ModelHeader, FORMAT_VERSION)
        parts = msgspec.json.decode(arrays[_PARTS_TENSOR].tobytes(), type=PartList) if _PARTS_TENSOR in arrays else None
        return cls(Model.from_arrays(header, arrays), parts)


class _PartHeader(msgspec.Struct):
    table_names: list[str]


def get_poi_tables(model: Model) -> PoiTables:
    tables = {name: rows for name, rows in model.weights.tables.items() if name.startswith(POI_TABLE_PREFIX)}
    return tables | {_VERSIONS_TABLE: model.last_updated_versions}


def replace_poi_tables(model: Model, tables: PoiTables) -> Model:
    """Return `model` with the rows of `tables` in each POI table that both have."""
    weight_tables = {name: tables.get(name, rows) for name, rows in model.weights.tables.items()}
    versions = tables.get(_VERSIONS_TABLE, model.last_updated_versions)
    return Model(model.header, replace(model.weights, tables=weight_tables), versions)


def compute_model_changes(previous: Model, current: Model) -> TableChanges:
    """Return the changes to the POI tables from `previous` to `current`. Unchanged tables are omitted."""
    old_tables, new_tables, changes = get_poi_tables(previous), get_poi_tables(current), {}
    for name, rows in (old_tables | new_tables).items():
        no_rows = rows.select_rows(slice(0))
        if (old_rows := old_tables.get(name, no_rows)) is not (new_rows := new_tables.get(name, no_rows)):
            change = compute_table_change(old_rows, new_rows)
            if len(change.rows.keys) or len(change.removed_ranges):
                changes[name] = change
    return changes


def count_changed_rows(changes: TableChanges) -> int:
    """Return the number of rows and ranges in the largest of `changes`."""
    return max((len(rows.keys) + len(ranges) for rows, ranges in changes.values()), default=0)


def count_model_rows(model: Model) -> int:
    return max(len(rows.keys) for rows in get_poi_tables(model).values())


def split_snapshot(model: Model) -> Iterator[TableChanges]:
    """Yield parts that add up to the POI tables of `model`."""
    for start in range(0, count_model_rows(model), SNAPSHOT_PART_ROW_COUNT):
        selection = slice(start, start + SNAPSHOT_PART_ROW_COUNT)
        yield {name: TableChange(rows.select_rows(selection)) for name, rows in get_poi_tables(model).items()}


def encode_part(changes: TableChanges) -> bytes:
    """Serialize `changes` without loss. Rows are stored as float16 if that represents them exactly."""
    arrays: dict[str, np.ndarray] = {}
    for name, (rows, removed_ranges) in changes.items():
        keys, values = rows
        if values.dtype == np.float32:
            with np.errstate(over="ignore"):
                half_values = values.astype(np.float16)
            values = half_values if np.array_equal(half_values, values) else values
        arrays |= {f"{name}/keys": keys, f"{name}/values": values, f"{name}/removed": removed_ranges}
    return serialize_arrays(_PartHeader(list(changes)), arrays, FORMAT_VERSION)


def decode_part(data: bytes) -> TableChanges:
    header, arrays = deserialize_arrays(data, "a part of a model", _PartHeader, FORMAT_VERSION)
    changes = {}
    for name in header.table_names:
        section = extract_section(arrays, name)
        if section.keys() != {"keys", "values", "removed"} or len(section["keys"]) != len(section["values"]):
            raise MalformedDataError(f"a part of a model cannot be read: table {name!r} is incomplete")
        values = section["values"].astype(np.float32) if section["values"].dtype == np.float16 else section["values"]
        changes[name] = TableChange(Rows(section["keys"], values), section["removed"])
    return changes
