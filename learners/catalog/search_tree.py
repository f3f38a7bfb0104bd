"""A spatial index of the public POIs for each label: a crit-bit tree on Morton codes, with buckets as leaves.

Each node bounds the positions, popularity and visitor counts below it, so a best-first search visits few nodes. Entries
are never removed, and bounds never shrink: a search checks each entry against its POI, and the catalog rebuilds the
index once most entries are outdated.
"""

from typing import NamedTuple

import numpy as np

from trailcast.learners.kernels.casts import to_int
from trailcast.learners.kernels.jit import compile_kernel_without_refcount

ALL_POIS_LABEL, OPENING_HOURS_LABEL = 0, 1
LEAF_CAPACITY = 16
NODES_PER_INSERTION, LEAVES_PER_INSERTION = 4, 2
ROW_MASK = 2**27 - 1
_COORDINATE_BIT_COUNT = 18
_EMPTY_BOUND_KM = 1e9

NODE_DTYPE = np.dtype(
    [
        ("prefix", "i8"),  # An inner node's keys share its bits above `bit`.
        ("bit", "i4"),  # The bit that selects a child, or -1 for a leaf.
        ("children", "i4", 2),  # For a leaf, its row in `leaves` and its number of entries.
        ("low", "f4", 3),
        ("high", "f4", 3),
        ("popularity", "f4"),
        ("visitor_count", "f4"),
    ]
)
ENTRY_DTYPE = np.dtype([("key", "i8"), ("popularity", "f4")])
ROOT_DTYPE = np.dtype([("node", "i4"), ("entry_count", "i4")])


class SearchTree(NamedTuple):
    """`roots` is indexed by label. `counts` has the numbers of nodes, leaves and entries. Node 0 means none."""

    roots: np.ndarray
    nodes: np.ndarray
    leaves: np.ndarray
    counts: np.ndarray


def create_search_tree() -> SearchTree:
    leaves = np.zeros((0, LEAF_CAPACITY), ENTRY_DTYPE)
    return SearchTree(np.zeros(2, ROOT_DTYPE), np.zeros(0, NODE_DTYPE), leaves, np.array([1, 0, 0], np.int64))


@compile_kernel_without_refcount
def compute_entry_key(poi: np.void, row: int) -> int:
    """Return the interleaved bits of latitude and longitude, followed by `row`."""
    code, max_coordinate = 0, 2**_COORDINATE_BIT_COUNT - 1
    if poi["located"]:
        lat = to_int((np.float64(poi["lat"]) + 180) * (max_coordinate / 360))
        lon = to_int((np.float64(poi["lon"]) + 180) * (max_coordinate / 360))
        for bit in range(_COORDINATE_BIT_COUNT):
            code |= (lat >> bit & 1) << 2 * bit + 1 | (lon >> bit & 1) << 2 * bit
    return code * (ROW_MASK + 1) + row


@compile_kernel_without_refcount
def _extend_bounds(node: np.void, poi: np.void, popularity: np.floating) -> None:
    node["popularity"] = max(node["popularity"], popularity)
    node["visitor_count"] = max(node["visitor_count"], poi["visitor_count"])
    for axis in range(3 if poi["located"] else 0):
        node["low"][axis] = min(node["low"][axis], poi["xyz"][axis])
        node["high"][axis] = max(node["high"][axis], poi["xyz"][axis])


@compile_kernel_without_refcount
def _add_leaf_node(tree: SearchTree, leaf_row: int) -> int:
    """Return a new empty node, whose entries are in `leaves[leaf_row]`, or in a new row if `leaf_row` is negative."""
    if leaf_row < 0:
        leaf_row = tree.counts[1]
        tree.counts[1] += 1
    node = tree.nodes[tree.counts[0]]
    node.bit, node.children[0] = -1, leaf_row
    node.low[:], node.high[:] = _EMPTY_BOUND_KM, -_EMPTY_BOUND_KM
    tree.counts[0] += 1
    return tree.counts[0] - 1


@compile_kernel_without_refcount
def _append_entry(tree: SearchTree, node: np.void, key: int, popularity: np.floating) -> None:
    entry = tree.leaves[node["children"][0], node["children"][1]]
    entry.key, entry.popularity = key, popularity
    node["children"][1] += 1


@compile_kernel_without_refcount
def _find_highest_bit(value: int) -> int:
    bit = 0
    while value >> bit > 1:
        bit += 1
    return bit


@compile_kernel_without_refcount
def _split_leaf(tree: SearchTree, pois: np.ndarray, node: np.void) -> None:
    """Turn the full leaf `node` into an inner node, at the highest bit in which its keys differ."""
    entries, differing_bits = tree.leaves[node["children"][0]], 0
    for entry in entries:
        differing_bits |= entry.key ^ entries[0].key
    node["prefix"], node["bit"] = entries[0].key, _find_highest_bit(differing_bits)
    node["children"][0] = _add_leaf_node(tree, to_int(node["children"][0]))
    node["children"][1] = _add_leaf_node(tree, to_int(-1))
    for entry in entries:
        key, popularity = entry.key, entry.popularity
        child = tree.nodes[node["children"][key >> node["bit"] & 1]]
        _extend_bounds(child, pois[key & ROW_MASK], popularity)
        _append_entry(tree, child, key, popularity)


@compile_kernel_without_refcount
def insert_entry(tree: SearchTree, pois: np.ndarray, label: int, key: int, popularity: np.floating) -> None:
    """Add the entry `key` under `label`, or update its popularity. The arrays must have room for one insertion."""
    root, poi = tree.roots[label], pois[key & ROW_MASK]
    if not root.node:
        root.node = _add_leaf_node(tree, to_int(-1))
    node_index = to_int(root.node)
    while True:
        node = tree.nodes[node_index]
        if node.bit >= 0 and (key ^ node.prefix) >> node.bit > 1:  # The key branches off above this node.
            moved_index = tree.counts[0]
            tree.nodes[moved_index] = node
            tree.counts[0] += 1
            node.bit = _find_highest_bit(key ^ node.prefix)
            node.children[:] = moved_index
            node.children[key >> node.bit & 1] = _add_leaf_node(tree, to_int(-1))
        _extend_bounds(node, poi, popularity)
        if node.bit >= 0:
            node_index = to_int(node.children[key >> node.bit & 1])
            continue
        for entry in tree.leaves[node.children[0], : node.children[1]]:
            if entry.key == key:
                entry.popularity = popularity
                return
        if node.children[1] < LEAF_CAPACITY:
            _append_entry(tree, node, key, popularity)
            root.entry_count += 1
            tree.counts[2] += 1
            return
        _split_leaf(tree, pois, node)
