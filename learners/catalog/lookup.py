"""Kernels that read the catalog's decisions about POIs by key, without following merges."""

import numpy as np

from trailcast.learners.catalog.columns import ACTIVE, CATEGORY_NAME, FLAG_BIT_COUNT, CatalogColumns
from trailcast.learners.kernels.casts import to_int
from trailcast.learners.kernels.hash_index import find_key_index
from trailcast.learners.kernels.jit import compile_kernel, compile_kernel_without_refcount


@compile_kernel_without_refcount
def find_described_row(hash_index: np.ndarray, keys: np.ndarray, summaries: np.ndarray, key: int) -> int:
    """Return the row of the POI `key`, or -1 if it is unknown or no input has its id."""
    row = to_int(find_key_index(hash_index, keys, key))
    return row if row >= 0 and summaries[row].rule_code else -1


@compile_kernel
def find_rule_codes(columns: CatalogColumns, keys: np.ndarray) -> np.ndarray:
    codes, table, summaries = np.empty(len(keys), np.uint8), columns.poi_table, columns.summaries
    for index, key in enumerate(keys):
        row = find_key_index(table.hash_index, table.keys, key)
        codes[index] = summaries[row].rule_code if row >= 0 else 0
    return codes


@compile_kernel
def list_shared_categories(columns: CatalogColumns, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return where each POI's declared or agreed categories end, and the name rows of those categories."""
    stops, table, summaries, name_rows = np.empty(len(keys), np.int64), columns.poi_table, columns.summaries, [0][:0]
    for index, key in enumerate(keys):
        row = find_described_row(table.hash_index, table.keys, summaries, key)
        if row >= 0 and summaries[row].is_categorized:
            for offset in range(summaries[row].reference_count):
                reference = to_int(columns.references[summaries[row].reference_start + offset])
                if reference & ACTIVE and columns.names[reference >> FLAG_BIT_COUNT].kind == CATEGORY_NAME:
                    name_rows.append(reference >> FLAG_BIT_COUNT)
        stops[index] = len(name_rows)
    return stops, np.array(name_rows)
