import math
import random
from collections import defaultdict
from itertools import chain, combinations

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trailcast.stream.files import read_visits
from trailcast.stream.files.writer import write_events
from trailcast.stream.schema.events import AppUse, Departure, PoiMetadataEvent, Position, Visit
from trailcast.stream.settings.input import InputSettings
from trailcast.stream.simulator import City, simulate_events
from trailcast.stream.stays import PoiIndex, StayState, close_stays, detect_stays, split_departures
from trailcast.stream.stays.poi_index import MAX_MATCH_COUNT, compute_distance

START_MS = 1_700_000_000_000
CAFE, GYM, OFFICE, FIELD = 0, 1000, 2000, 5000  # Meters north of the origin.
deterministic = settings(derandomize=True, deadline=None, max_examples=60)


def get_latitude(meters):
    return 48 + meters / 111_195


def build_fixes(meters, start_minute, end_minute=None, interval=1, accuracy=10):
    minutes = range(start_minute, (start_minute if end_minute is None else end_minute) + 1, interval)
    return [Position("u", START_MS + minute * 60_000, 3600, get_latitude(meters), 11, accuracy) for minute in minutes]


def build_index(**circles):
    index = PoiIndex()
    for poi, (meters, radius) in (
        {"cafe": (CAFE, None), "gym": (GYM, None), "office": (OFFICE, None)} | circles
    ).items():
        index.set_poi(poi, get_latitude(meters), 11, radius)
    return index


def detect_all(fixes, index=None, state=None):
    state, index = state or StayState(), index or build_index()
    return [event for fix in fixes for event in detect_stays(state, fix, index)] + close_stays(state)


def summarize_stays(fixes, index=None):
    """Return (POI, arrival minute, departure minute) for each stay."""
    events = detect_all(fixes, index)
    end_by_id = {event.visit_id: event.timestamp_ms for event in events if isinstance(event, Departure)}
    return [
        (visit.poi, (visit.timestamp_ms - START_MS) // 60_000, (end_by_id[visit.id] - START_MS) // 60_000)
        for visit in events
        if isinstance(visit, Visit)
    ]


def test_visit_is_emitted_when_established_and_departure_after_leaving():
    state, index = StayState(), build_index()
    fixes = build_fixes(CAFE, 0, 30) + [
        fix for minute in range(31, 40) for fix in build_fixes(-400 * (minute - 30), minute)
    ]
    events_by_minute = {
        minute: events for minute, fix in enumerate(fixes) if (events := detect_stays(state, fix, index))
    }
    visit = Visit("u", f"stay-{START_MS}", "cafe", "2023-11-14T23:13:20+01:00", START_MS, 3600)
    assert events_by_minute == {5: [visit], 36: [Departure("u", START_MS + 30 * 60_000, visit.id)]}


@pytest.mark.parametrize(
    ("segments", "expected"),
    [
        pytest.param([(CAFE, 0, 60, 20), (GYM, 80, 100, 20)], [("cafe", 0, 60), ("gym", 80, 100)], id="sparse"),
        pytest.param([(CAFE, 0, 2), (GYM, 3, 5), (OFFICE, 6, 8)], [], id="driving past"),
        pytest.param([(CAFE, 0, 2), (GYM, 3), (CAFE, 4, 20), (GYM, 21), (CAFE, 22, 30)], [("cafe", 0, 30)], id="jumps"),
        pytest.param([(CAFE, 0, 40, 20), (GYM, 60), (CAFE, 80, 100, 20)], [("cafe", 0, 100)], id="sparse jump"),
        pytest.param([(CAFE, 0, 9), (GYM, 200), (CAFE, 201, 210)], [("cafe", 0, 210)], id="jump after silence"),
        pytest.param(
            [(CAFE, 0, 30), (GYM, 55), (CAFE, 80, 90)], [("cafe", 0, 30), ("cafe", 80, 90)], id="one fix in an absence"
        ),
        pytest.param([(CAFE, 0, 9), (GYM, 10, 19, 1, 900), (CAFE, 20, 30)], [("cafe", 0, 30)], id="poor accuracy"),
        pytest.param([(CAFE, 0, 10), (CAFE, 480, 490)], [("cafe", 0, 490)], id="silent while stationary"),
        pytest.param([(CAFE, 0, 10), (CAFE, 900, 910)], [("cafe", 0, 10), ("cafe", 900, 910)], id="long gap"),
        pytest.param([(CAFE, 0, 40, 20), (CAFE, 200, 220, 20)], [("cafe", 0, 40), ("cafe", 200, 220)], id="outage"),
        pytest.param([(CAFE, 0), (CAFE, 3000)], [], id="two fixes days apart"),
        pytest.param([(CAFE, 0, 30), (GYM, 40, 50)] * 2, [("cafe", 0, 30), ("gym", 40, 50)], id="sent twice"),
        pytest.param(
            [(CAFE, 0, 30), (OFFICE, 200, 210), (CAFE, 31, 50), (GYM, 60, 120), (OFFICE, 211, 300)],
            [("cafe", 0, 30), ("office", 200, 300), ("gym", 60, 120)],
            id="late batch",
        ),
    ],
)
def test_fix_patterns_give_expected_stays(segments, expected):
    assert summarize_stays([fix for segment in segments for fix in build_fixes(*segment)]) == expected


def test_radius_decides_whether_stay_snaps():
    fixes = build_fixes(FIELD + 300, 0, 10) + build_fixes(FIELD - 300, 11, 20)
    assert summarize_stays(fixes, build_index(park=(FIELD, 400))) == [("park", 0, 20)]
    [(poi, _, _)] = summarize_stays(build_fixes(FIELD + 30, 0, 10), build_index(kiosk=(FIELD, 20)))
    assert poi.startswith("h3:")


@pytest.mark.parametrize(("accuracy", "expected"), [(40, "cafe"), (5, "kiosk"), (None, "kiosk")])
def test_imprecise_fixes_between_two_pois_go_to_the_usual_one(accuracy, expected):
    index, state = build_index(kiosk=(CAFE + 40, None)), StayState()
    for day in range(5):
        detect_all(build_fixes(CAFE, day * 1440, day * 1440 + 10), index, state)
    fixes = build_fixes(CAFE + 25, 9000, 9010, accuracy=accuracy)
    assert detect_all(fixes, index, state)[0].poi == expected
    assert detect_all(fixes, index)[0].poi == "kiosk"


@deterministic
@given(st.floats(-80, 80), st.floats(-180, 180), st.sampled_from([30, 140, 1000, 5000]), st.floats(0, 2 * math.pi))
def test_index_finds_poi_up_to_its_radius(lat, lon, radius, angle):
    index = PoiIndex()
    index.set_poi("p", lat, lon, radius)
    north, east = radius / 111_195 * math.cos(angle), radius / 111_195 * math.sin(angle) / math.cos(math.radians(lat))
    assert [poi for _, poi in index.find_nearest_pois(lat + 0.99 * north, lon + 0.99 * east)] == ["p"]
    assert not index.find_nearest_pois(lat + 1.01 * north, lon + 1.01 * east)
    index.remove_poi("p")
    assert not index.find_nearest_pois(lat, lon)


def test_index_finds_poi_across_antimeridian():
    index = PoiIndex()
    index.set_poi("p", 60, 179.9995)
    assert index.find_nearest_pois(60, -179.9995) == [(pytest.approx(55.6, abs=0.1), "p")]


def test_index_matches_exhaustive_search():
    rng, index = random.Random(0), PoiIndex()
    circles = {f"p{n}": (rng.uniform(0, 0.005), rng.uniform(0, 0.005), rng.choice([15, 130, 300])) for n in range(60)}
    for poi, circle in circles.items():
        index.set_poi(poi, *circle)
    for _ in range(300):
        point = rng.uniform(-0.002, 0.007), rng.uniform(-0.002, 0.007)
        distances = sorted((compute_distance(*point, lat, lon), poi) for poi, (lat, lon, _) in circles.items())
        expected = [(distance, poi) for distance, poi in distances if distance <= circles[poi][2]][:MAX_MATCH_COUNT]
        assert index.find_nearest_pois(*point) == expected


def test_grid_pois_are_shared_and_do_not_chain():
    state, meters_by_poi = StayState(), defaultdict(list)
    for day, meters in enumerate(range(FIELD, FIELD + 2000, 20)):
        visit, _ = detect_all(build_fixes(meters, day * 1440, day * 1440 + 10), state=state)
        meters_by_poi[visit.poi].append(meters)
        assert compute_distance(visit.lat, visit.lon, get_latitude(meters), 11) < 100
    assert max(abs(a - b) for values in meters_by_poi.values() for a, b in combinations(values, 2)) <= 200
    assert summarize_stays(build_fixes(FIELD, 0, 10))[0][0] == next(iter(meters_by_poi))


def test_stay_at_grid_poi_does_not_follow_drifting_fixes():
    fixes = [fix for step in range(30) for fix in build_fixes(FIELD + 10 * step, step * 20, accuracy=190)]
    events = detect_all(fixes)
    for visit, departure in zip(events[::2], events[1::2], strict=True):
        last_fix = next(fix for fix in fixes if fix.timestamp_ms == departure.timestamp_ms)
        assert compute_distance(visit.lat, visit.lon, last_fix.lat, last_fix.lon) <= 90
    assert len(events) >= 4


def test_noise_does_not_split_home_on_cell_border():
    def detect_poi(meters, day, state):
        return detect_all(build_fixes(meters, day * 1440, day * 1440 + 10), state=state)[0].poi

    border = next(m for m in range(FIELD, FIELD + 200, 5) if detect_poi(m, 0, None) != detect_poi(FIELD, 0, None))
    state = StayState()
    assert len({detect_poi(border + noise, day, state) for day, noise in enumerate([0, -10, 5, -5, 10])}) == 1


@deterministic
@given(st.integers(0, 2**32))
def test_state_is_small_and_serializable_after_any_fixes(seed):
    rng, minute, meters, fixes = random.Random(seed), 0, 0, []
    for _ in range(200):
        minute += rng.choice([1, 1, 1, 1, 2, 20, 100, -150])
        meters = rng.choice([meters] * 5 + [CAFE, GYM, FIELD, rng.randrange(9000)])
        fixes += build_fixes(meters + rng.gauss(0, 15), minute)
    state, index, events = StayState(), build_index(), []
    for fix in fixes:
        events += detect_stays(state, fix, index)
        state = msgspec.msgpack.decode(encoded := msgspec.msgpack.encode(state), type=StayState)
        assert len(encoded) < 1500
    assert events + close_stays(state) == detect_all(fixes)
    assert not state.live.cluster and not state.live.outlier and not state.late
    arrivals = {}
    for event in events:
        if isinstance(event, Visit):
            arrivals[event.id] = event.timestamp_ms
        else:
            assert event.timestamp_ms >= arrivals.pop(event.visit_id) + 5 * 60_000


def test_read_visits_recovers_simulated_visits_from_fixes(tmp_path):
    parameters = {"users": 10, "days": 3, "apps_per_visit": 0}
    write_events(path := tmp_path / "fixes.jsonl", simulate_events(City(**parameters, fix_minutes=5)))
    detected = read_visits([path], InputSettings())
    actual = {
        (detected.users[user], detected.pois[poi])
        for user, poi in zip(detected.user_indices, detected.poi_indices, strict=True)
    }
    visits = chain.from_iterable(simulate_events(City(**parameters)))
    expected = {(visit.user, visit.poi) for visit in visits if visit.poi.startswith("p")}
    assert len(expected & actual) > 0.85 * len(expected)


def test_split_departures_hides_each_end_until_its_time():
    first, second = Visit("u", "a", "p", "", 10, 0), Visit("u", "b", "q", "", 30, 0)
    metadata, app_use = PoiMetadataEvent("p"), AppUse("u", "c", "", 20, ("Music",))
    events = [msgspec.structs.replace(first, end_ms=30), metadata, app_use, msgspec.structs.replace(second, end_ms=40)]
    expected = [first, metadata, app_use, Departure("u", 30, "a"), second, Departure("u", 40, "b")]
    assert list(split_departures(events)) == expected
