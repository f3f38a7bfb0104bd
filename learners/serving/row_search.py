"""Best-first search of the catalog's spatial index for the public POIs that pass a query's conditions."""

import heapq
from typing import NamedTuple

import numpy as np

from trailcast.learners.catalog.columns import ACTIVE, FLAG_BIT_COUNT
from trailcast.learners.catalog.search_tree import ALL_POIS_LABEL, ROW_MASK, SearchTree, compute_entry_key
from trailcast.learners.kernels.casts import to_int
from trailcast.learners.kernels.jit import compile_kernel, compile_kernel_without_refcount
from trailcast.learners.serving.position import compute_nearby_weight

_UNKNOWN_DISTANCE_KM = 1e9


class Conditions(NamedTuple):
    """A query's conditions, with the catalog's arrays that they are tested on.

    Attributes:
        any_labels: A POI needs one of these, if there are any. The label -1 matches no POI.
        all_labels: A POI needs all of these.
        excluded_rows: Sorted.
        circle: Empty, or the Earth-centered coordinates of a center and the maximum chord length from it, in km.
    """

    pois: np.ndarray
    summaries: np.ndarray
    references: np.ndarray
    names: np.ndarray
    any_labels: np.ndarray
    all_labels: np.ndarray
    excluded_rows: np.ndarray
    circle: np.ndarray


@compile_kernel_without_refcount
def _measure_distance_km(low: np.ndarray, high: np.ndarray, point: np.ndarray) -> float:
    """Return the distance from `point` to the box from `low` to `high`."""
    squared_km = np.float32(0)
    for axis in range(3):
        squared_km += max(low[axis] - point[axis], point[axis] - high[axis], np.float32(0)) ** 2
    return np.float64(np.sqrt(squared_km))


@compile_kernel_without_refcount
def _measure_poi_distance_km(poi: np.void, point: np.ndarray) -> float:
    return _measure_distance_km(poi["xyz"], poi["xyz"], point) if poi["located"] else _UNKNOWN_DISTANCE_KM


@compile_kernel_without_refcount
def _has_label(conditions: Conditions, row: int, label: int) -> bool:
    summary = conditions.summaries[row]
    for reference in conditions.references[summary.reference_start : summary.reference_start + summary.reference_count]:
        if reference & ACTIVE and conditions.names[reference >> FLAG_BIT_COUNT].label == label:
            return True
    return False


@compile_kernel_without_refcount
def _meets_conditions(conditions: Conditions, row: int) -> bool:
    poi, circle, excluded_rows = conditions.pois[row], conditions.circle, conditions.excluded_rows
    if poi.hidden or (len(circle) and _measure_poi_distance_km(poi, circle) > circle[3]):
        return False
    index = np.searchsorted(excluded_rows, row)
    is_met = not len(conditions.any_labels)
    for label in conditions.any_labels:
        is_met = is_met or _has_label(conditions, row, label)
    for label in conditions.all_labels:
        is_met = is_met and _has_label(conditions, row, label)
    return is_met and not (index < len(excluded_rows) and excluded_rows[index] == row)


@compile_kernel
def build_row_mask(conditions: Conditions, rows: np.ndarray) -> np.ndarray:
    """Return for each of `rows` whether it meets `conditions` and is not hidden."""
    mask = np.empty(len(rows), np.bool_)
    for index, row in enumerate(rows):
        mask[index] = _meets_conditions(conditions, row)
    return mask


@compile_kernel
def _select_labels(tree: SearchTree, conditions: Conditions) -> np.ndarray:
    """Return the labels with the fewest entries whose trees hold every POI that meets `conditions`."""
    labels, entry_count = np.full(1, ALL_POIS_LABEL), to_int(tree.roots[ALL_POIS_LABEL].entry_count)
    if len(conditions.any_labels):
        labels, entry_count = conditions.any_labels, 0
        for label in labels:
            entry_count += tree.roots[label].entry_count if label >= 0 else 0
    for label in conditions.all_labels:
        label_entry_count = tree.roots[label].entry_count if label >= 0 else 0
        if label_entry_count < entry_count:
            labels, entry_count = np.full(1, label), label_entry_count
    return labels


@compile_kernel_without_refcount
def _bound_score(node: np.void, circle: np.ndarray, position: np.ndarray) -> float:
    """Return an upper bound of the scores below `node`, or -1 if no POI there is in `circle`."""
    if len(circle) and _measure_distance_km(node["low"], node["high"], circle) > circle[3]:
        return -1.0
    if not len(position):
        return np.float64(node["popularity"])
    weight = compute_nearby_weight(_measure_distance_km(node["low"], node["high"], position))
    return weight * np.sqrt(np.float64(node["visitor_count"]) + 1)


@compile_kernel_without_refcount
def _score_entry(conditions: Conditions, entry: np.void, position: np.ndarray, threshold: float) -> float:
    """Return the score of `entry`, or -1 unless it exceeds `threshold`, is current and meets `conditions`."""
    row, score = entry["key"] & ROW_MASK, np.float64(entry["popularity"])
    poi = conditions.pois[row]
    if len(position):
        score = compute_nearby_weight(_measure_poi_distance_km(poi, position))
        score *= np.sqrt(np.float64(poi.visitor_count) + 1)
    is_valid = score > threshold and poi.public and _meets_conditions(conditions, row)
    return score if is_valid and compute_entry_key(poi, row) == entry["key"] else -1.0


@compile_kernel
def search_rows(tree: SearchTree, conditions: Conditions, position: np.ndarray, count: int) -> np.ndarray:
    """Return the public rows with the `count` highest scores among those that meet `conditions`, best first.

    The score is the popularity if `position` is empty, and that of `select_nearby_rows` otherwise.
    """
    nodes, leaves, circle, labels = tree.nodes, tree.leaves, conditions.circle, _select_labels(tree, conditions)
    queue, results, threshold = [(0.0, 0)][:0], [(0.0, 0)][:0], -1.0
    for label in labels:
        if label >= 0 and tree.roots[label].node:
            heapq.heappush(queue, (-np.inf, to_int(tree.roots[label].node)))
    capacity = count * len(queue)  # A POI may have an entry under each label.
    while queue and -queue[0][0] > threshold:
        node = nodes[heapq.heappop(queue)[1]]
        for side in range(2 if node.bit >= 0 else 0):
            bound = _bound_score(nodes[node.children[side]], circle, position)
            if bound > threshold:
                heapq.heappush(queue, (-bound, to_int(node.children[side])))
        for index in range(node.children[1] if node.bit < 0 else 0):
            entry = leaves[node.children[0], index]
            score = _score_entry(conditions, entry, position, threshold)
            if score >= 0:
                heapq.heappush(results, (score, entry.key & ROW_MASK))
                if len(results) > capacity:
                    heapq.heappop(results)
                if len(results) == capacity:
                    threshold = results[0][0]
    rows, seen_rows, row_count = np.empty(count, np.int64), {-1}, 0
    results = [(-score, row) for score, row in results]
    heapq.heapify(results)
    while results and row_count < count:
        row = heapq.heappop(results)[1]
        if row not in seen_rows:
            seen_rows.add(row)
            rows[row_count], row_count = row, row_count + 1
    return rows[:row_count]
