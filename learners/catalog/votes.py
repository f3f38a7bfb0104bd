"""What the visitors of a POI say about it, summed over partitions, and what they agree on.

`workspace.partitions` has an item for each partition's statistics, in order of creation. Its value holds the block, and
in the low 32 bits the position of the category votes.
"""

import numpy as np
from numba import njit

from trailcast.learners.catalog.arrays import to_cartesian_km
from trailcast.learners.catalog.columns import (
    AGREED,
    CATEGORY_NAME,
    DECISIVE,
    ENDORSED,
    FIRST_VISITOR_POSITION,
    FLAG_BIT_COUNT,
    LEADING,
    SHARED_POSITION,
    CatalogColumns,
)
from trailcast.learners.catalog.input_store import get_data_start, get_data_stop
from trailcast.learners.catalog.workspace import Workspace, set_item, sort_items
from trailcast.learners.kernels.casts import to_int
from trailcast.learners.kernels.jit import compile_kernel_without_refcount
from trailcast.learners.kernels.key_table import add_key
from trailcast.learners.kernels.message_pack import read_float, read_integer, read_length, skip_value

AGREEING_VISITOR_COUNT = 2
"""The visitors who must give a POI the same category or position before it is shown to anyone else."""
AGREEMENT_RADIUS_KM = 1.0
"""A visitor agrees with the median position if their own is within this distance."""
VISITORS_PER_PRIVATE_VOTE = 10
_MAX_LEADING_RATIO = 10
_HASH_MULTIPLIER = 0x2545F4914F6CDD1D


@njit(inline="always")  # Only an inlined function can return a view without reference counting.
def get_input_data(columns: CatalogColumns, block: int) -> np.ndarray:
    words = columns.inputs.words
    return words.view(np.uint8)[get_data_start(block) : get_data_stop(words, block)]


@compile_kernel_without_refcount
def read_name(columns: CatalogColumns, block: int, position: int, kind: int) -> tuple[int, int]:
    """Read a string of the input in `block`, and return its row in `names` and the next position."""
    data = get_input_data(columns, block)
    length, start = read_length(data, position)
    key = columns.totals[0].hash_seed + kind * _HASH_MULTIPLIER
    for index in range(start, start + length):
        key = (key ^ (key >> 29) ^ data[index]) * _HASH_MULTIPLIER + columns.totals[0].hash_seed
    name_row = add_key(columns.name_table, key or 1)
    name = columns.names[name_row]
    name.kind, name.text_start, name.text_length = kind, get_data_start(block) + start, length
    return name_row, start + length


@compile_kernel_without_refcount
def is_decisive(vote_count: float, visitor_count: float) -> bool:
    """Return whether `vote_count` private votes make a POI private."""
    return vote_count > 0 and vote_count * VISITORS_PER_PRIVATE_VOTE >= visitor_count


@compile_kernel_without_refcount
def add_category_references(
    columns: CatalogColumns, workspace: Workspace, partition_count: int, visitor_count: float, reference_count: int
) -> int:
    """Append the voted categories to `workspace.references` by descending votes, and return its new length."""
    items, item_count, min_visitor_count = workspace.items, 0, columns.totals[0].min_visitor_count
    for partition in workspace.partitions[:partition_count]:
        block = partition.value >> 32
        data = get_input_data(columns, block)
        name_count, position = read_length(data, partition.value & 0xFFFFFFFF)
        for _ in range(name_count):
            name_row, position = read_name(columns, block, position, to_int(CATEGORY_NAME))
            vote_count, position = read_integer(data, position)
            name = columns.names[name_row]
            if not name.vote_index:
                set_item(items[item_count], 0.0, np.float64(item_count), name_row)
                name.vote_index = item_count = item_count + 1
            items[name.vote_index - 1].primary -= vote_count
    sort_items(items[:item_count])
    for item in items[:item_count]:
        count, columns.names[item.value].vote_index = -item.primary, 0
        flags = ENDORSED * (count >= min_visitor_count) + DECISIVE * is_decisive(count, visitor_count)
        if count >= 1 and count * _MAX_LEADING_RATIO >= -items[0].primary:
            flags += LEADING + AGREED * (count >= min(AGREEING_VISITOR_COUNT, min_visitor_count))
        workspace.references[reference_count] = (item.value << FLAG_BIT_COUNT) + flags
        reference_count += 1
    return reference_count


@compile_kernel_without_refcount
def _take_weighted_median(items: np.ndarray, vote_count: int) -> float:
    """Return the median of `primary`, weighted by `value`. Then swap `primary` and `secondary`."""
    sort_items(items)
    remaining_count, index = vote_count - 2 * items[0].value, 0
    while remaining_count > 0 and index + 1 < len(items):
        index += 1
        remaining_count -= 2 * items[index].value
    next_index = min(index + (remaining_count == 0), len(items) - 1)
    median = (items[index].primary + items[next_index].primary) / 2
    for item in items:
        item.primary, item.secondary = item.secondary, item.primary
    return median


@compile_kernel_without_refcount
def set_voted_position(columns: CatalogColumns, workspace: Workspace, partition_count: int, summary: np.void) -> None:
    """Set the median position if enough visitors agree with it, or else the first visitor's."""
    items, item_count, total_count = workspace.items, 0, 0
    for partition in workspace.partitions[:partition_count]:
        data = get_input_data(columns, partition.value >> 32)
        position_count, position = read_length(data, skip_value(data, partition.value & 0xFFFFFFFF))
        for _ in range(position_count):
            lat, position = read_float(data, position + 1)
            lon, position = read_float(data, position)
            vote_count, position = read_integer(data, position)
            set_item(items[item_count], lat, lon, vote_count)
            item_count, total_count = item_count + 1, total_count + vote_count
    if not item_count:
        return
    summary["lat"], summary["lon"] = items[0].primary, items[0].secondary
    summary["position_source"] = FIRST_VISITOR_POSITION
    missing_count = min(AGREEING_VISITOR_COUNT, columns.totals[0].min_visitor_count)
    if total_count < missing_count:
        return
    lat = _take_weighted_median(items[:item_count], total_count)
    lon = _take_weighted_median(items[:item_count], total_count)
    center = to_cartesian_km(lat, lon)
    for item in items[:item_count]:
        x, y, z = to_cartesian_km(item.primary, item.secondary)
        if (x - center[0]) ** 2 + (y - center[1]) ** 2 + (z - center[2]) ** 2 <= AGREEMENT_RADIUS_KM**2:
            missing_count -= item.value
        if missing_count <= 0:
            summary["lat"], summary["lon"], summary["position_source"] = lat, lon, SHARED_POSITION
            return
