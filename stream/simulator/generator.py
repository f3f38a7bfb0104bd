"""Generation of all simulated users' events, in time order."""

import math
from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache

import numpy as np

from trailcast.stream.schema.events import AppUse, Departure, Event, PoiMetadataEvent, Position, Visit
from trailcast.stream.simulator.city import APP_CATEGORIES, POI_CATEGORIES, City
from trailcast.stream.simulator.pois import PoiGrid
from trailcast.stream.simulator.stays import sample_fix_errors, sample_fix_offsets, sample_stay_durations
from trailcast.stream.simulator.users import ACTIVE_SECONDS_PER_DAY, DAY_START_SECONDS, HOME_POI, UserPopulation

MAX_BATCH_EVENTS = 10_000
ROWS_PER_INTERVAL = 200_000  # Each day is generated in intervals of about this many rows, to bound memory.
MAX_APP_DELAY_SECONDS = 3000
UTC_OFFSET_SECONDS, UTC_OFFSET_TEXT = 3600, "+01:00"

_VISIT, _APP_USE, _DEPARTURE, _FIX = range(4)  # The values of a row's `kind`.
# `time` is in simulation seconds, and bit i of `app_mask` stands for APP_CATEGORIES[i].
_ROW_DTYPE = np.dtype(
    [("time", "i8"), ("user", "i4"), ("poi", "i4"), ("category", "i4"), ("app_mask", "i4"), ("kind", "i1")]
)
_CATEGORY_TUPLES = [(category.name,) for category in POI_CATEGORIES]
_MINUTE_TEXTS = [f"T{minute // 60:02}:{minute % 60:02}:" for minute in range(1440)]
_SECOND_TEXTS = [f"{second:02}{UTC_OFFSET_TEXT}" for second in range(60)]


def simulate_events(city: City) -> Iterator[list[Event]]:
    """Yield the events of `city` in time order, in nonempty batches that never span two days."""
    grid = PoiGrid(city)
    population = UserPopulation(city, grid)
    coordinates = np.concatenate([grid.coordinates, population.home_coordinates])
    rows_per_day = city.users * city.visits_per_day * (1 + city.apps_per_visit)
    if city.fix_minutes:
        rows_per_day += city.users * ACTIVE_SECONDS_PER_DAY / (60 * city.fix_minutes)
        yield from _build_poi_events(grid)
    intervals_per_day = math.ceil(rows_per_day / ROWS_PER_INTERVAL)
    pending_rows = np.empty(0, _ROW_DTYPE)
    visit_count = app_use_count = 0
    for day_index in range(city.days):
        for interval in range(1, intervals_per_day + 1):
            end_time = day_index * ACTIVE_SECONDS_PER_DAY + interval * ACTIVE_SECONDS_PER_DAY // intervals_per_day
            rows = np.concatenate([pending_rows, *_generate_rows(end_time, city, population)])
            rows = rows[np.argsort(rows["time"], kind="stable")]
            rows, pending_rows = np.split(rows, [np.searchsorted(rows["time"], end_time)])
            for start in range(0, len(rows), MAX_BATCH_EVENTS):
                batch = rows[start : start + MAX_BATCH_EVENTS]
                is_visit, is_app_use = batch["kind"] == _VISIT, batch["kind"] == _APP_USE
                ids = np.where(is_visit, visit_count + is_visit.cumsum(), app_use_count + is_app_use.cumsum()) - 1
                visit_count += is_visit.sum()
                app_use_count += is_app_use.sum()
                coordinate_indices = np.where(batch["poi"] < 0, city.places + batch["user"], batch["poi"])
                errors = sample_fix_errors(city.seed, batch["user"], batch["time"]) if city.fix_minutes else 0
                positions = np.pad(coordinates[coordinate_indices], ((0, 0), (0, 1))) + errors
                yield _build_events(batch, ids, positions, city.start + timedelta(day_index))


def _build_poi_events(grid: PoiGrid) -> Iterator[list[Event]]:
    for start in range(0, len(grid.categories), MAX_BATCH_EVENTS):
        indices = slice(start, start + MAX_BATCH_EVENTS)
        rows = zip(grid.categories[indices].tolist(), grid.coordinates[indices].tolist(), strict=True)
        yield [
            PoiMetadataEvent(f"p{poi}", poi_categories=_CATEGORY_TUPLES[category], lat=lat, lon=lon)
            for poi, (category, (lat, lon)) in enumerate(rows, start)
        ]


def _generate_rows(end_time: int, city: City, population: UserPopulation) -> Iterator[np.ndarray]:
    """Yield unsorted rows for the visits before `end_time` and for the events of their stays, which may be later."""
    users = np.flatnonzero(population.next_times < end_time)
    while len(users):
        visits = np.zeros(len(users), _ROW_DTYPE)
        visits["user"], visits["time"] = users, population.next_times[users]
        visits["poi"], visits["category"] = population.next_pois[users], population.next_categories[users]
        population.advance_users(users)

        # The first app use of a visit is part of the visit event, if there is one.
        parent_indices, apps, time_fractions = population.sample_app_uses(users)
        is_separate = (np.diff(parent_indices, prepend=-1) == 0) & city.app_events | bool(city.fix_minutes)
        np.bitwise_or.at(visits["app_mask"], parent_indices[~is_separate], 1 << apps[~is_separate])
        app_uses = visits[parent_indices[is_separate]]
        seconds_to_next_visit = population.next_times[app_uses["user"]] - app_uses["time"]
        seconds_to_day_end = ACTIVE_SECONDS_PER_DAY - app_uses["time"] % ACTIVE_SECONDS_PER_DAY
        max_delays = np.minimum(np.minimum(seconds_to_next_visit, seconds_to_day_end), MAX_APP_DELAY_SECONDS)
        app_uses["time"] += (time_fractions[is_separate] * max_delays).astype(np.int64)
        app_uses["kind"], app_uses["app_mask"] = _APP_USE, 1 << apps[is_separate]

        intervals = population.next_times[users] - visits["time"]
        yield from _build_stay_rows(city, visits, app_uses, intervals)
        users = users[population.next_times[users] < end_time]


def _build_stay_rows(city: City, visits: np.ndarray, app_uses: np.ndarray, intervals: np.ndarray) -> list[np.ndarray]:
    """Return the rows that users send. `intervals` holds the seconds from each visit to its user's next visit."""
    if not (city.departures or city.fix_minutes):
        return [visits, app_uses]
    durations = sample_stay_durations(city.seed, visits["user"], visits["time"], intervals, MAX_APP_DELAY_SECONDS)
    if city.fix_minutes:
        visit_indices, offsets = sample_fix_offsets(durations, 60 * city.fix_minutes)
        fixes = visits[visit_indices]
        fixes["kind"], fixes["time"] = _FIX, fixes["time"] + offsets
        return [fixes, app_uses]
    departures = visits.copy()
    departures["kind"], departures["time"] = _DEPARTURE, visits["time"] + durations
    return [visits, app_uses, departures]


def _build_events(rows: np.ndarray, ids: np.ndarray, positions: np.ndarray, day: date) -> list[Event]:
    """Convert `rows` of one `day` to events. `positions` holds each row's latitude, longitude and accuracy."""
    midnight_seconds = int(datetime(day.year, day.month, day.day, tzinfo=UTC).timestamp()) - UTC_OFFSET_SECONDS
    date_text = day.isoformat()
    seconds_of_day = rows["time"] % ACTIVE_SECONDS_PER_DAY + DAY_START_SECONDS
    arrays = (
        seconds_of_day,
        *(rows[name] for name in ("kind", "user", "poi", "category", "app_mask")),
        ids,
        *positions.T,
    )
    columns = [array.tolist() for array in arrays]
    events: list[Event] = []
    for second, kind, user, poi, category, app_mask, event_id, lat, lon, accuracy in zip(*columns, strict=True):
        time = f"{date_text}{_MINUTE_TEXTS[second // 60]}{_SECOND_TEXTS[second % 60]}"
        timestamp_ms = (midnight_seconds + second) * 1000
        app_categories = _decode_app_mask(app_mask)
        event: Event
        if kind == _FIX:
            event = Position(f"u{user}", timestamp_ms, UTC_OFFSET_SECONDS, round(lat, 6), round(lon, 6), accuracy)
        elif kind == _DEPARTURE:
            event = Departure(f"u{user}", timestamp_ms)
        elif kind == _APP_USE:
            event = AppUse(
                user=f"u{user}", id=f"a{event_id}", time=time, timestamp_ms=timestamp_ms, app_categories=app_categories
            )
        else:
            event = Visit(
                user=f"u{user}",
                id=f"v{event_id}",
                poi=f"h{user}" if poi == HOME_POI else f"p{poi}",
                time=time,
                timestamp_ms=timestamp_ms,
                utc_offset_seconds=UTC_OFFSET_SECONDS,
                poi_categories=_CATEGORY_TUPLES[category],
                app_categories=app_categories,
                lat=lat,
                lon=lon,
            )
        events.append(event)
    return events


@lru_cache(maxsize=4096)
def _decode_app_mask(app_mask: int) -> tuple[str, ...]:
    return tuple(name for index, name in enumerate(APP_CATEGORIES) if app_mask >> index & 1)
