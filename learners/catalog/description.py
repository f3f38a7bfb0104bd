"""The categories, position and visibility of each changed POI, derived from its summary and its names."""

import numpy as np
from numba import njit

from trailcast.learners.catalog.arrays import (
    CATEGORY_SLOTS,
    CELL_DEGREES,
    CatalogArrays,
    compute_popularity,
    to_cartesian_km,
    update_popularity_lists,
)
from trailcast.learners.catalog.columns import (
    ACTIVE,
    AGREED,
    CATEGORY_NAME,
    DECISIVE,
    DECLARED,
    FLAG_BIT_COUNT,
    LEADING,
    NO_POSITION,
    SHARED_POSITION,
    CatalogColumns,
)
from trailcast.learners.catalog.search_tree import (
    ALL_POIS_LABEL,
    LEAVES_PER_INSERTION,
    NODES_PER_INSERTION,
    SearchTree,
    compute_entry_key,
    insert_entry,
)
from trailcast.learners.catalog.visibility import HIDDEN_CODE, PUBLIC_CODES, decide_visibility, may_identify_visitor
from trailcast.learners.kernels.casts import to_int
from trailcast.learners.kernels.gil import release_gil
from trailcast.learners.kernels.jit import compile_kernel_without_refcount
from trailcast.learners.kernels.key_table import remove_row

# The changes to a POI that the caller of `describe_changed_rows` must apply to its own objects.
ID_CHANGED = 1
WITHDRAWN = 2  # It has been hidden, or has stopped being public.
MERGED = 4
VACANCY_CHANGED = 8
VACATED = 16
MAY_IDENTIFY_VISITOR = 32
NOTICE_COLUMN_COUNT = 5
"""A notice holds the flags above, the row, the key, and the byte range of the id in the input store."""


@njit(inline="always")  # Only an inlined function can return a view without reference counting.
def get_references(columns: CatalogColumns, row: int) -> np.ndarray:
    summary = columns.summaries[row]
    return columns.references[summary.reference_start : summary.reference_start + summary.reference_count]


@compile_kernel_without_refcount
def _activate_categories(columns: CatalogColumns, row: int, poi: np.void, flag: int) -> bool:
    """Make the categories with `flag` the active ones, and return whether there are any. Agreed ones must be public."""
    references, slot, has_category = get_references(columns, row), 0, False
    poi["categories"][:] = 0
    for index in range(len(references)):
        name = columns.names[references[index] >> FLAG_BIT_COUNT]
        if name.kind == CATEGORY_NAME:
            references[index] &= ~ACTIVE
            if references[index] & flag and (flag != AGREED or name.is_public):
                references[index] |= ACTIVE
                has_category = True
                if name.vocabulary_index and slot < CATEGORY_SLOTS:
                    poi["categories"][slot] = name.vocabulary_index
                    slot += 1
    return has_category


@compile_kernel_without_refcount
def _contains_key(sorted_keys: np.ndarray, key: int) -> bool:
    index = to_int(np.searchsorted(sorted_keys, key))
    return index < len(sorted_keys) and sorted_keys[index] == key


@compile_kernel_without_refcount
def _describe_row(catalog: CatalogArrays, columns: CatalogColumns, federated_keys: np.ndarray, row: int) -> int:
    """Set the visibility, categories and position of `row`, and return the flags of its notice.

    A private POI without agreed values falls back to what its first visitor said, for features and filters.
    """
    poi, summary, totals = catalog.pois[row], columns.summaries[row], columns.totals[0]
    is_private, previous_code, code = summary.is_private, to_int(summary.rule_code), 0
    for reference in get_references(columns, row):
        is_private |= reference & DECISIVE != 0 and columns.names[reference >> FLAG_BIT_COUNT].is_private
    has_declared_category = _activate_categories(columns, row, poi, to_int(DECLARED))
    summary.is_categorized = has_declared_category or _activate_categories(columns, row, poi, to_int(AGREED))
    if summary.id_length:
        is_federated = _contains_key(federated_keys, catalog.keys[row])
        code = decide_visibility(summary, poi.visitor_count, totals.min_visitor_count, is_private, is_federated)
    is_withdrawn = poi.public and code not in PUBLIC_CODES
    is_withdrawn |= code == HIDDEN_CODE and previous_code != 0 and previous_code != HIDDEN_CODE
    poi.public, poi.hidden, poi.merged_key, summary.rule_code = code in PUBLIC_CODES, code <= HIDDEN_CODE, 0, code
    totals.rule_counts[previous_code] -= 1
    totals.rule_counts[code] += 1
    if not code or not (poi.public or summary.is_categorized):
        _activate_categories(columns, row, poi, to_int(LEADING if code else 0))
    source = summary.position_source
    poi.located = code != 0 and (source == SHARED_POSITION or (source != NO_POSITION and not poi.public))
    poi.lat, poi.lon = (summary.lat, summary.lon) if poi.located else (0.0, 0.0)
    poi.xyz[0], poi.xyz[1], poi.xyz[2] = to_cartesian_km(summary.lat, summary.lon) if poi.located else (0.0, 0.0, 0.0)

    flags = ID_CHANGED * ((code == 0) != (previous_code == 0)) + WITHDRAWN * is_withdrawn + MERGED * summary.is_merged
    if summary.is_vacated or summary.was_vacated:
        flags += VACANCY_CHANGED + VACATED * summary.is_vacated
        flags += MAY_IDENTIFY_VISITOR * may_identify_visitor(summary, has_declared_category, is_private)
    summary.was_vacated = summary.is_vacated
    return flags


@compile_kernel_without_refcount
def _index_row(catalog: CatalogArrays, columns: CatalogColumns, tree: SearchTree, row: int) -> None:
    popularity, key = compute_popularity(catalog, row), compute_entry_key(catalog.pois[row], row)
    update_popularity_lists(catalog, row, popularity)
    insert_entry(tree, catalog.pois, to_int(ALL_POIS_LABEL), key, popularity)
    for reference in get_references(columns, row):
        if reference & ACTIVE:
            insert_entry(tree, catalog.pois, to_int(columns.names[reference >> FLAG_BIT_COUNT].label), key, popularity)


@release_gil
@compile_kernel_without_refcount
def describe_changed_rows(
    catalog: CatalogArrays,
    columns: CatalogColumns,
    tree: SearchTree,
    federated_keys: np.ndarray,
    notices: np.ndarray,
    start: int,
) -> tuple[int, int, int]:
    """Describe and index `changed_rows` from the index `start` on, and free the rows that have no input.

    Returns the index at which it stopped, the number of `notices`, and the insertions that the indexes lack room for.
    """
    notice_count, row_count = 0, columns.totals[0].changed_row_count
    for index in range(start, row_count):
        row = to_int(columns.changed_rows[index])
        summary = columns.summaries[row]
        insertion_count = summary.reference_count + 1
        if (
            tree.counts[0] + NODES_PER_INSERTION * insertion_count > len(tree.nodes)
            or tree.counts[1] + LEAVES_PER_INSERTION * insertion_count > len(tree.leaves)
            or catalog.cell_keys[0] + len(CELL_DEGREES) >= len(catalog.cell_keys)
        ):
            return index, notice_count, insertion_count
        if notice_count == len(notices):
            return index, notice_count, 0
        summary.is_changed, notice = False, notices[notice_count]
        notice[0], notice[1], notice[2] = _describe_row(catalog, columns, federated_keys, row), row, catalog.keys[row]
        notice[3], notice[4] = summary.id_start, summary.id_start + summary.id_length
        notice_count += notice[0] != 0
        if catalog.pois[row].public:
            _index_row(catalog, columns, tree, row)
        elif not summary.first_block:
            summary.is_summed, summary.has_counted_days, summary.lat, summary.lon = False, False, 0.0, 0.0
            if catalog.keys[row]:
                remove_row(columns.poi_table, row)
    return row_count, notice_count, 0
