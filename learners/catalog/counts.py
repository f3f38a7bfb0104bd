"""Summation of the partitions' visit counts into a POI record."""

from math import exp

import numpy as np

from trailcast.learners.catalog.arrays import SUCCESSOR_SLOTS, CatalogArrays
from trailcast.learners.catalog.columns import CatalogColumns
from trailcast.learners.catalog.input_store import NEXT_WORD, get_data_start
from trailcast.learners.catalog.statistics import (
    FAST_DECAY_SECONDS,
    MAX_VISITS_PER_VISITOR,
    QUARTER_DECAY_SECONDS,
    SLOW_DECAY_SECONDS,
    WEEK_DECAY_SECONDS,
)
from trailcast.learners.catalog.traffic_clock import get_traffic_seconds, has_traffic
from trailcast.learners.catalog.votes import get_input_data, is_decisive
from trailcast.learners.catalog.workspace import Workspace, set_item, sort_items
from trailcast.learners.core.local_time import SECONDS_PER_DAY
from trailcast.learners.kernels.casts import to_int
from trailcast.learners.kernels.hash_index import find_slot
from trailcast.learners.kernels.jit import compile_kernel_without_refcount
from trailcast.learners.kernels.message_pack import NIL, read_byte, read_integer, read_length, skip_value


@compile_kernel_without_refcount
def _find_latest_day(days: np.ndarray, counts: np.ndarray, day_starts: np.ndarray, visit_count: int) -> int:
    """Return the latest day from which on there are `visit_count` visits, counting only days with traffic, or -1."""
    stop_day = len(day_starts)
    while visit_count > 0 and stop_day >= 0:
        latest_day, latest_count = -1, 0
        for index, day in enumerate(days):
            if latest_day <= day < stop_day and has_traffic(day_starts, day):
                latest_count = counts[index] + (latest_count if day == latest_day else 0)
                latest_day = day
        stop_day, visit_count = latest_day, visit_count - latest_count
    return stop_day


@compile_kernel_without_refcount
def _set_decayed_counts(poi: np.void, days: np.ndarray, counts: np.ndarray, day_starts: np.ndarray) -> None:
    """Decay the visits on `days` to the last visit. Those on days without traffic count at most once per visitor."""
    last_day = _find_latest_day(days, counts, day_starts, 1)
    if last_day >= 0:
        poi["last_visit_seconds"] = min(poi["last_visit_seconds"], (last_day + 1) * SECONDS_PER_DAY)
    confirmed_day = _find_latest_day(days, counts, day_starts, MAX_VISITS_PER_VISITOR + 1)
    poi["confirmed_visit_seconds"] = max(confirmed_day, 0) * SECONDS_PER_DAY
    last_visit_time = get_traffic_seconds(day_starts, poi["last_visit_seconds"])
    fast_count = week_count = slow_count = quarter_count = 0.0
    remaining_count = np.float64(poi["visitor_count"])
    for index, day in enumerate(days):
        count = np.float64(counts[index])
        if not has_traffic(day_starts, day):
            count = min(count, remaining_count)
            remaining_count -= count
        age_seconds = max(last_visit_time - get_traffic_seconds(day_starts, (day + 0.5) * SECONDS_PER_DAY), 0.0)
        fast_count += count * exp(-age_seconds / FAST_DECAY_SECONDS)
        week_count += count * exp(-age_seconds / WEEK_DECAY_SECONDS)
        slow_count += count * exp(-age_seconds / SLOW_DECAY_SECONDS)
        quarter_count += count * exp(-age_seconds / QUARTER_DECAY_SECONDS)
    poi["fast_decayed_count"], poi["slow_decayed_count"] = fast_count, slow_count
    poi["week_decayed_count"], poi["quarter_decayed_count"] = week_count, quarter_count


@compile_kernel_without_refcount
def _add_visit_counts(poi: np.void, data: np.ndarray, position: int) -> int:
    """Add the fields of a `PoiStatistics` from `visitor_count` to `hourly_counts`, and return the next position."""
    visitor_count, position = read_integer(data, position)
    visit_count, position = read_integer(data, position)
    first_visit_seconds, position = read_integer(data, position)
    last_visit_seconds, position = read_integer(data, position)
    weekend_count, position = read_integer(data, position)
    poi["visitor_count"] += visitor_count
    poi["visit_count"] += visit_count
    poi["weekend_count"] += weekend_count
    if visit_count:
        poi["first_visit_seconds"] = min(poi["first_visit_seconds"], first_visit_seconds)
        poi["last_visit_seconds"] = max(poi["last_visit_seconds"], last_visit_seconds)
    position = read_length(data, position)[1]
    for hour in range(24):
        if position < len(data) and data[position] < 0x80:  # Most counts are one byte, which is not worth a call.
            count, position = to_int(data[position]), position + 1
        else:
            count, position = read_integer(data, position)
        poi["hourly_counts"][hour] += count
    return position


@compile_kernel_without_refcount
def _store_successors(
    catalog: CatalogArrays, columns: CatalogColumns, workspace: Workspace, row: int, entry_count: int
) -> None:
    """Sum the first `entry_count` of `workspace.items`, which hold a count and a key, and keep the most frequent."""
    poi, summary, totals, items = catalog.pois[row], columns.summaries[row], columns.totals[0], workspace.items
    slot_count, key_count = 1, 0
    while slot_count <= entry_count + entry_count // 2:
        slot_count *= 2
    hash_index = workspace.hash_index[:slot_count]
    hash_index[:] = -1
    for index in range(entry_count):
        count, key = items[index].primary, items[index].value
        poi.transition_count += count
        slot = find_slot(hash_index, workspace.keys, key)
        if hash_index[slot] < 0:
            hash_index[slot], workspace.keys[key_count] = key_count, key
            set_item(items[key_count], 0.0, np.float64(key_count), key)
            key_count += 1
        items[hash_index[slot]].primary -= count
    sort_items(items[:key_count])
    poi.successor_count = min(key_count, SUCCESSOR_SLOTS)
    if poi.successor_count > summary.successor_capacity:
        summary.successor_capacity = min(max(key_count, 2 * summary.successor_capacity), SUCCESSOR_SLOTS)
        poi.successor_start = totals.allocated_successor_count
        totals.allocated_successor_count += summary.successor_capacity
    for index in range(summary.successor_capacity):
        successor, is_used = catalog.successors[poi.successor_start + index], index < key_count
        successor.key, successor.count = items[index].value * is_used, -items[index].primary * is_used


@compile_kernel_without_refcount
def _add_to_totals(totals: np.void, poi: np.void, sign: float) -> None:
    totals["visitor_count"] += sign * poi["visitor_count"]
    for hour in range(24):
        totals["hourly_counts"][hour] += sign * poi["hourly_counts"][hour]


@compile_kernel_without_refcount
def sum_counts(
    catalog: CatalogArrays,
    columns: CatalogColumns,
    workspace: Workspace,
    legacy_day_counts: np.ndarray,
    row: int,
    block: int,
) -> int:
    """Set the counts of `row` from the `PoiStatistics` in `block` and the following blocks, and return their number.

    It also fills `workspace.partitions`. Version 1 stored no daily user counts, so the days of its POIs are added to
    `legacy_day_counts`, which start the traffic clock.
    """
    poi, summary, totals = catalog.pois[row], columns.summaries[row], columns.totals[0]
    _add_to_totals(totals, poi, -1.0)
    poi.visitor_count = poi.visit_count = poi.weekend_count = poi.transition_count = 0
    poi.first_visit_seconds, poi.last_visit_seconds = 2.0**32, 0.0
    poi.hourly_counts[:] = 0
    partition_count = day_count = successor_count = private_vote_count = 0
    legacy_row_count = totals.legacy_row_count
    while block:
        data, first_day_index = get_input_data(columns, block), day_count
        id_length, position = read_length(data, read_length(data, to_int(0))[1])
        if not summary.id_length:
            summary.id_start, summary.id_length = get_data_start(block) + position, id_length
        length, position = read_length(data, _add_visit_counts(poi, data, position + id_length))
        for _ in range(length):
            workspace.days[day_count], position = read_integer(data, position)
            workspace.day_counts[day_count], position = read_integer(data, position)
            day_count += 1
        length, position = read_length(data, position)
        for _ in range(length):
            key, position = read_integer(data, position)
            count, position = read_integer(data, position)
            set_item(workspace.items[successor_count], np.float64(count), 0.0, key)
            successor_count += count > 0
        votes_position = position
        vote_count, position = read_integer(data, skip_value(data, skip_value(data, position)))
        retained_vote_count, position = read_integer(data, position)
        created_time, position = read_integer(data, position)
        is_vacated, position = read_integer(data, position)
        private_vote_count += vote_count + retained_vote_count
        summary.is_vacated |= is_vacated != 0
        if read_byte(data, position) != NIL and not summary.has_counted_days:
            totals.legacy_row_count += 1
            for day in workspace.days[first_day_index:day_count]:
                if 0 <= day < len(legacy_day_counts):
                    legacy_day_counts[day] += 1
        partition = workspace.partitions[partition_count]
        set_item(partition, np.float64(created_time), np.float64(partition_count), block << 32 | votes_position)
        partition_count, block = partition_count + 1, to_int(columns.inputs.words[block + NEXT_WORD])
    sort_items(workspace.partitions[:partition_count])
    summary.has_counted_days |= totals.legacy_row_count > legacy_row_count
    summary.is_vacated &= poi.visitor_count == 0
    summary.is_private |= is_decisive(np.float64(private_vote_count), np.float64(poi.visitor_count))
    _add_to_totals(totals, poi, 1.0)
    _store_successors(catalog, columns, workspace, row, successor_count)
    _set_decayed_counts(poi, workspace.days[:day_count], workspace.day_counts[:day_count], catalog.day_starts)
    return partition_count
