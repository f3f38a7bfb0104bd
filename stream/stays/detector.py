"""Streaming stay detection: one user's GPS fixes become visits and departures.

The result depends only on the order of the fixes and on the POI index. It reads no clock.
"""

from bisect import bisect_right
from operator import attrgetter
from statistics import median

from trailcast.stream.schema.events import Departure, Position, Visit, format_timestamp
from trailcast.stream.stays.grid_pois import assign_grid_poi
from trailcast.stream.stays.poi_index import PoiIndex, compute_distance, subtract_longitudes
from trailcast.stream.stays.poi_matching import count_stay, match_pois
from trailcast.stream.stays.state import Fix, Span, Stay, StayState, Track

_MINUTE_MS = 60_000
MAX_ACCURACY_METERS = 200
"""A fix with a larger `accuracy` is ignored."""
STAY_RADIUS_METERS = 50
"""Fixes within this distance of a center, or within their own accuracy of it, are at the same location."""
MIN_STAY_MS = 5 * _MINUTE_MS
MAX_FIX_GAP_MS = 12 * 60 * _MINUTE_MS
"""A longer time without a fix ends a stay. Many phones send no fixes while they do not move."""
MAX_PERIODIC_FIX_GAP_MS = 60 * _MINUTE_MS
"""The same limit, or three intervals if that is longer, for a phone that samples at intervals of several minutes."""
NEIGHBOR_DISTANCE_METERS = 35
"""Beyond this distance from a stay's center, a fix that belongs to another POI is outside the stay."""
MAX_GRID_FIX_DISTANCE_METERS = 90
"""A fix beyond this distance from a grid POI's center is outside a stay at it, so that the stay cannot drift away."""
MIN_POI_MARGIN_METERS = 10
"""If the two nearest POIs differ by less, a stay needs three fixes instead of two."""
DEPARTURE_DISTANCE_METERS = 250
"""Fixes beyond this distance for `MIN_STAY_MS` end a stay. Nearer fixes end it after `MAX_ABSENCE_MS`."""
MAX_ABSENCE_MS = 30 * _MINUTE_MS
MAX_JUMP_ABSENCE_MS = 45 * _MINUTE_MS
"""After this long away, even one outside fix ends a stay, unless the phone corrects it within `MIN_STAY_MS`."""
MAX_COVERED_GAP_MS = 30 * _MINUTE_MS
"""A late fix is ignored if it falls between two fixes that are at most this far apart."""

_MIN_STORED_FIX_INTERVAL_MS = 30_000
_MAX_PERIODIC_INTERVAL_MS = MAX_FIX_GAP_MS // 3
_MAX_SPANS = 8
_LATE_TRACK_TIMEOUT_MS = 60 * _MINUTE_MS

StayEvent = Visit | Departure


def detect_stays(state: StayState, position: Position, poi_index: PoiIndex) -> list[StayEvent]:
    """Add `position` to `state`, and return the departures and visits that it establishes, in order."""
    if (position.accuracy or 0) > MAX_ACCURACY_METERS:
        return []
    state.user, timestamp_ms, spans = position.user, position.timestamp_ms, state.spans
    is_live = not spans or timestamp_ms > spans[-1].start_ms
    span_index = len(spans) if is_live else bisect_right(spans, timestamp_ms, key=attrgetter("start_ms"))
    span = spans[span_index - 1] if span_index else None
    if span and timestamp_ms <= span.end_ms:
        return []
    is_adjacent = span is not None and timestamp_ms - span.end_ms <= MAX_COVERED_GAP_MS

    events: list[StayEvent] = []
    if state.late and (timestamp_ms > state.late_timeout_ms if is_live else not _ends_at_span(state.late, span)):
        events += _close_track(state, state.late)
        state.late = None
    if is_live:
        track = state.live
    else:
        track = state.late = state.late or Track(continued_poi=span.last_poi if span and is_adjacent else None)
        state.late_timeout_ms = spans[-1].end_ms + _LATE_TRACK_TIMEOUT_MS
    events += _advance_track(state, track, position, poi_index)

    if span is None or not is_adjacent:
        spans.insert(span_index, span := Span(timestamp_ms, timestamp_ms))
        if len(spans) > _MAX_SPANS:
            del spans[1 if span_index == 0 else 0]
    span.end_ms = timestamp_ms
    span.last_poi = track.stay.poi if track.stay and track.stay.last_inside_ms == timestamp_ms else None
    return events


def close_stays(state: StayState) -> list[StayEvent]:
    """End the open stays at their last fixes, and discard all undecided fixes."""
    events = _close_track(state, state.late) if state.late else []
    state.late = None
    return events + _close_track(state, state.live)


def _ends_at_span(track: Track, span: Span | None) -> bool:
    return span is not None and track.last_fix_ms == span.end_ms


def _advance_track(state: StayState, track: Track, position: Position, poi_index: PoiIndex) -> list[StayEvent]:
    timestamp_ms = position.timestamp_ms
    interval_ms = 0 if track.last_fix_ms is None else timestamp_ms - track.last_fix_ms
    events = _close_track(state, track) if interval_ms > track.max_gap_ms else []
    track.last_fix_ms = timestamp_ms
    if MIN_STAY_MS < interval_ms < _MAX_PERIODIC_INTERVAL_MS:
        track.max_gap_ms = 3 * interval_ms if 3 * interval_ms > MAX_PERIODIC_FIX_GAP_MS else MAX_PERIODIC_FIX_GAP_MS
    else:
        track.max_gap_ms = MAX_FIX_GAP_MS
    if stay := track.stay:
        if track.cluster and interval_ms >= MIN_STAY_MS and timestamp_ms - stay.last_inside_ms >= MAX_JUMP_ABSENCE_MS:
            events += _end_stay(state, track)
        elif _update_stay(state, stay, position, poi_index):
            _extend_stay(track, stay, timestamp_ms)
            return events
    is_first_outside = not track.cluster
    _add_to_cluster(state, track, position, poi_index)
    if track.cluster[-1].timestamp_ms - track.cluster[0].timestamp_ms >= MIN_STAY_MS:
        return events + _start_stay(state, track, position.accuracy or 0, poi_index)
    if stay and not is_first_outside:
        is_far = stay.first_far_ms is not None and timestamp_ms - stay.first_far_ms >= MIN_STAY_MS
        if is_far or timestamp_ms - stay.last_inside_ms >= MAX_ABSENCE_MS:
            events += _end_stay(state, track)
    return events


def _find_poi(state: StayState, lat: float, lon: float, accuracy: float, poi_index: PoiIndex) -> str | None:
    matches = match_pois(poi_index, state.stay_counts, lat, lon, accuracy)
    return matches[0][1] if matches else None


def _update_stay(state: StayState, stay: Stay, position: Position, poi_index: PoiIndex) -> bool:
    """Update the center or `first_far_ms` of `stay` with `position`, and return whether it is inside the stay."""
    lat, lon, accuracy = position.lat, position.lon, position.accuracy or 0
    distance = compute_distance(lat, lon, stay.lat, stay.lon)
    if stay.grid_center and compute_distance(lat, lon, *stay.grid_center) > MAX_GRID_FIX_DISTANCE_METERS:
        poi, is_near = None, False
    else:
        poi = stay.poi if distance <= NEIGHBOR_DISTANCE_METERS else _find_poi(state, lat, lon, accuracy, poi_index)
        is_near = distance <= STAY_RADIUS_METERS or distance <= accuracy
    if is_near and (poi == stay.poi or poi is None):
        stay.fix_count += 1
        stay.lat += (lat - stay.lat) / stay.fix_count
        stay.lon += subtract_longitudes(lon, stay.lon) / stay.fix_count
        return True
    if distance <= DEPARTURE_DISTANCE_METERS:
        stay.first_far_ms = None
    elif stay.first_far_ms is None:
        stay.first_far_ms = position.timestamp_ms
    return poi == stay.poi


def _add_to_cluster(state: StayState, track: Track, position: Position, poi_index: PoiIndex) -> None:
    """Add `position` to the cluster, or start another cluster if it is the second consecutive fix outside it."""
    fix = Fix(position.timestamp_ms, position.utc_offset_seconds, position.lat, position.lon)
    accuracy = position.accuracy or 0

    def is_same_location(lat: float, lon: float) -> bool:
        if compute_distance(fix.lat, fix.lon, lat, lon) <= max(accuracy, STAY_RADIUS_METERS):
            return True
        poi = _find_poi(state, lat, lon, accuracy, poi_index)
        return poi is not None and poi == _find_poi(state, fix.lat, fix.lon, accuracy, poi_index)

    cluster, outlier = track.cluster, track.outlier
    track.outlier = None
    if not cluster:
        cluster.append(fix)
    elif is_same_location(*_compute_center(cluster)):
        if fix.timestamp_ms - cluster[-1].timestamp_ms >= _MIN_STORED_FIX_INTERVAL_MS:
            cluster.append(fix)
    elif outlier and is_same_location(outlier.lat, outlier.lon):
        track.cluster, track.continued_poi = [outlier, fix], None
    else:
        track.outlier = fix
        if outlier:
            track.cluster, track.continued_poi = [outlier], None


def _start_stay(state: StayState, track: Track, accuracy: float, poi_index: PoiIndex) -> list[StayEvent]:
    """Replace the cluster with a stay. A cluster at the POI of the open stay extends that stay."""
    first, last = track.cluster[0], track.cluster[-1]
    lat, lon = _compute_center(track.cluster)
    matches = match_pois(poi_index, state.stay_counts, lat, lon, accuracy)
    if len(track.cluster) == 2 <= len(matches) and matches[1][0] - matches[0][0] < MIN_POI_MARGIN_METERS:
        return []
    if matches:
        poi, grid_center = matches[0][1], None  # The operator's POIs have their own coordinates.
    else:
        poi, grid_center = assign_grid_poi(state.known_cells, lat, lon)
    if track.stay and track.stay.poi == poi:
        _extend_stay(track, track.stay, last.timestamp_ms)
        return []
    if matches:
        count_stay(state.stay_counts, poi)
    events, visit_id = _end_stay(state, track), None
    if poi != track.continued_poi:
        visit_id, time = f"stay-{first.timestamp_ms}", format_timestamp(first.timestamp_ms, first.utc_offset_seconds)
        poi_lat, poi_lon = grid_center or (None, None)
        events.append(
            Visit(
                state.user, visit_id, poi, time, first.timestamp_ms, first.utc_offset_seconds, lat=poi_lat, lon=poi_lon
            )
        )
    track.stay = Stay(poi, visit_id, lat, lon, last.timestamp_ms, len(track.cluster), grid_center)
    track.cluster, track.outlier, track.continued_poi = [], None, None
    return events


def _extend_stay(track: Track, stay: Stay, timestamp_ms: int) -> None:
    stay.last_inside_ms, stay.first_far_ms = timestamp_ms, None
    if track.cluster:
        track.cluster, track.outlier = [], None


def _end_stay(state: StayState, track: Track) -> list[StayEvent]:
    stay, track.stay = track.stay, None
    return [Departure(state.user, stay.last_inside_ms, stay.visit_id)] if stay and stay.visit_id else []


def _close_track(state: StayState, track: Track) -> list[StayEvent]:
    track.cluster, track.outlier, track.continued_poi = [], None, None
    return _end_stay(state, track)


def _compute_center(fixes: list[Fix]) -> tuple[float, float]:
    """Return the median position. Longitudes are unwrapped around the first, for clusters on the antimeridian."""
    first = fixes[0]
    if len(fixes) == 1:
        return first.lat, first.lon
    lon_offset = median([subtract_longitudes(fix.lon, first.lon) for fix in fixes])
    return median([fix.lat for fix in fixes]), first.lon + lon_offset
