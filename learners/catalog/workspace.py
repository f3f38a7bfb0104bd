"""Scratch arrays for summing one POI's inputs, so that the kernels allocate nothing."""

from typing import NamedTuple

import numpy as np

from trailcast.learners.kernels.jit import compile_kernel_without_refcount

ITEM_DTYPE = np.dtype([("primary", "f8"), ("secondary", "f8"), ("value", "i8")])


class Workspace(NamedTuple):
    """Each array has room for one item per byte of a POI's inputs."""

    partitions: np.ndarray
    items: np.ndarray
    days: np.ndarray
    day_counts: np.ndarray
    keys: np.ndarray
    hash_index: np.ndarray
    references: np.ndarray


def allocate_workspace(byte_count: int) -> Workspace:
    return Workspace(
        partitions=np.zeros(byte_count, ITEM_DTYPE),
        items=np.zeros(byte_count, ITEM_DTYPE),
        days=np.zeros(byte_count, np.int32),
        day_counts=np.zeros(byte_count, np.int32),
        keys=np.zeros(byte_count, np.int64),
        hash_index=np.zeros(2 * byte_count + 1, np.int32),
        references=np.zeros(byte_count, np.int32),
    )


@compile_kernel_without_refcount
def set_item(item: np.void, primary: float, secondary: float, value: int) -> None:
    item["primary"], item["secondary"], item["value"] = primary, secondary, value


@compile_kernel_without_refcount
def sort_items(items: np.ndarray) -> None:
    """Sort `items` in place by ascending `primary`, then `secondary`, with Shellsort."""
    gap = len(items)
    while gap > 1:
        gap = max(gap // 3, 1)
        for start in range(gap, len(items)):
            primary, secondary, value, index = items[start].primary, items[start].secondary, items[start].value, start
            while index >= gap and (items[index - gap].primary, items[index - gap].secondary) > (primary, secondary):
                items[index] = items[index - gap]
                index -= gap
            set_item(items[index], primary, secondary, value)
