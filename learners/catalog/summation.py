"""Summation of each changed POI's inputs into its counts, its summary and its references to names."""

import numpy as np

from trailcast.learners.catalog.arrays import CatalogArrays
from trailcast.learners.catalog.columns import (
    ACTIVE,
    AUTO_VISIBILITY,
    CATEGORY_NAME,
    DECISIVE,
    DECLARED,
    ENDORSED,
    FLAG_BIT_COUNT,
    HOURS_NAME,
    NO_POSITION,
    PRIVATE_VISIBILITY,
    PUBLIC_VISIBILITY,
    SHARED_POSITION,
    TAG_NAME,
    CatalogColumns,
)
from trailcast.learners.catalog.counts import sum_counts
from trailcast.learners.catalog.input_store import (
    DECLARED_PARTITION_INDEX,
    NEXT_WORD,
    PARTITION_WORD,
    get_data_start,
)
from trailcast.learners.catalog.votes import add_category_references, get_input_data, read_name, set_voted_position
from trailcast.learners.catalog.workspace import Workspace
from trailcast.learners.kernels.casts import to_int
from trailcast.learners.kernels.gil import release_gil
from trailcast.learners.kernels.jit import compile_kernel_without_refcount
from trailcast.learners.kernels.key_table import count_free_rows
from trailcast.learners.kernels.message_pack import NIL, read_byte, read_float, read_integer, read_length, skip_value

# The fields of `PoiMetadata`, by their first two letters.
_POI, _CATEGORIES, _LAT, _LON, _HIDDEN, _VISIBILITY, _TAGS, _OPENING_HOURS, _HAD_PRIVATE_CATEGORY, _MERGED_INTO = (
    int.from_bytes(prefix) for prefix in (b"po", b"ca", b"la", b"lo", b"hi", b"vi", b"ta", b"op", b"ha", b"me")
)
_PUBLIC, _PRIVATE = int.from_bytes(b"pu"), int.from_bytes(b"pr")
MIN_RESERVED_COUNT = 64
"""`sum_changed_rows` needs room for this many items, plus two for each byte of the inputs of the next POI."""


@compile_kernel_without_refcount
def _read_prefix(data: np.ndarray, position: int) -> tuple[int, int]:
    """Read a string, and return its first two bytes."""
    length, start = read_length(data, position)
    return read_byte(data, start) << 8 | read_byte(data, start + 1), start + length


@compile_kernel_without_refcount
def _read_declared_fields(columns: CatalogColumns, workspace: Workspace, block: int, summary: np.void) -> int:
    """Copy the `PoiMetadata` in `block` to `summary`, and return the number of `workspace.references` that it has."""
    data, reference_count, coordinate_count = get_input_data(columns, block), 0, 0
    field_count, position = read_length(data, to_int(0))
    for _ in range(field_count):
        field, start = _read_prefix(data, position)
        position = skip_value(data, start)
        length, first_item = read_length(data, start)
        if field == _POI and length:
            summary["id_start"], summary["id_length"] = get_data_start(block) + first_item, length
        elif field in (_LAT, _LON) and read_byte(data, start) != NIL:
            coordinate_count += 1
            if field == _LAT:
                summary["lat"] = read_float(data, start)[0]
            else:
                summary["lon"] = read_float(data, start)[0]
        elif field == _HIDDEN:
            summary["is_hidden"] = read_integer(data, start)[0] != 0
        elif field == _HAD_PRIVATE_CATEGORY:
            summary["is_private"] |= read_integer(data, start)[0] != 0
        elif field == _MERGED_INTO:
            summary["is_merged"] = length > 0
        elif field == _VISIBILITY:
            value = _read_prefix(data, start)[0]
            summary["visibility"] = PUBLIC_VISIBILITY * (value == _PUBLIC) + PRIVATE_VISIBILITY * (value == _PRIVATE)
        elif field in (_CATEGORIES, _TAGS, _OPENING_HOURS):
            kind = CATEGORY_NAME if field == _CATEGORIES else TAG_NAME if field == _TAGS else HOURS_NAME
            if kind == HOURS_NAME:
                length, first_item = min(length, 1), start
            for _ in range(min(length, len(data) - reference_count)):
                name_row, first_item = read_name(columns, block, first_item, kind)
                flags = DECLARED + ENDORSED + DECISIVE if kind == CATEGORY_NAME else ACTIVE
                workspace.references[reference_count] = (name_row << FLAG_BIT_COUNT) + flags
                reference_count += 1
    summary["position_source"] = SHARED_POSITION if coordinate_count == 2 else NO_POSITION
    return reference_count


@compile_kernel_without_refcount
def _count_reference(columns: CatalogColumns, reference: int, change: int) -> None:
    """Add `change` to the counts of a name, and note the name if one of them leaves or reaches zero."""
    totals, name, is_endorsed = columns.totals[0], columns.names[reference >> FLAG_BIT_COUNT], reference & ENDORSED > 0
    name.reference_count += change
    name.endorsement_count += change * is_endorsed
    totals.reference_count += change
    boundary = max(change, 0)
    if not name.is_changed and (
        name.reference_count == boundary or (is_endorsed and name.endorsement_count == boundary)
    ):
        name.is_changed, columns.changed_names[totals.changed_name_count] = True, reference >> FLAG_BIT_COUNT
        totals.changed_name_count += 1


@compile_kernel_without_refcount
def _replace_references(columns: CatalogColumns, summary: np.void, references: np.ndarray) -> None:
    totals, start = columns.totals[0], summary["reference_start"]
    for reference in references:
        _count_reference(columns, reference, to_int(1))
    for reference in columns.references[start : start + summary["reference_count"]]:
        _count_reference(columns, reference, to_int(-1))
    if len(references) > summary["reference_capacity"]:
        summary["reference_capacity"] = max(len(references), 2 * summary["reference_capacity"])
        summary["reference_start"] = totals.allocated_reference_count
        totals.allocated_reference_count += summary["reference_capacity"]
    summary["reference_count"] = len(references)
    for index in range(len(references)):
        columns.references[summary["reference_start"] + index] = references[index]


@compile_kernel_without_refcount
def _sum_row(
    catalog: CatalogArrays, columns: CatalogColumns, workspace: Workspace, legacy_day_counts: np.ndarray, row: int
) -> None:
    summary, words, reference_count = columns.summaries[row], columns.inputs.words, 0
    summary.id_length, summary.position_source, summary.visibility = 0, NO_POSITION, AUTO_VISIBILITY
    summary.is_hidden = summary.is_merged = summary.is_private = summary.is_vacated = False
    summary.schedule_index, block = 0, to_int(summary.first_block)
    if block and words[block + PARTITION_WORD] == DECLARED_PARTITION_INDEX:
        reference_count = _read_declared_fields(columns, workspace, block, summary)
        block = to_int(words[block + NEXT_WORD])
    partition_count = sum_counts(catalog, columns, workspace, legacy_day_counts, row, block)
    visitor_count = np.float64(catalog.pois[row].visitor_count)
    reference_count = add_category_references(columns, workspace, partition_count, visitor_count, reference_count)
    _replace_references(columns, summary, workspace.references[:reference_count])
    if summary.position_source == NO_POSITION:
        set_voted_position(columns, workspace, partition_count, summary)


@release_gil
@compile_kernel_without_refcount
def sum_changed_rows(
    catalog: CatalogArrays, columns: CatalogColumns, workspace: Workspace, legacy_day_counts: np.ndarray, start: int
) -> tuple[int, int]:
    """Sum `changed_rows` from the index `start` on, until an array lacks room.

    Returns the index at which it stopped, and the number of free items that each array needs, or 0 if it finished.
    """
    totals = columns.totals[0]
    for index in range(start, totals.changed_row_count):
        row = to_int(columns.changed_rows[index])
        required_count, block = MIN_RESERVED_COUNT, to_int(columns.summaries[row].first_block)
        while block:
            required_count += 2 * len(get_input_data(columns, block))
            block = to_int(columns.inputs.words[block + NEXT_WORD])
        free_count = min(
            len(workspace.items),
            count_free_rows(columns.name_table),
            len(columns.references) - totals.allocated_reference_count,
            len(catalog.successors) - totals.allocated_successor_count,
        )
        if free_count < required_count:
            return index, required_count
        _sum_row(catalog, columns, workspace, legacy_day_counts, row)
        columns.summaries[row].is_summed = True
    return totals.changed_row_count, 0
