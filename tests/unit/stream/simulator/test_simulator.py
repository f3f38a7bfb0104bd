from collections import Counter
from dataclasses import replace
from datetime import date

import pytest

from trailcast.errors import UsageError
from trailcast.stream.schema.events import AppUse, Departure, Visit, encode_event
from trailcast.stream.schema.validation import parse_event
from trailcast.stream.simulator import City, generator, get_closed_pois, simulate_events
from trailcast.stream.simulator.city import POI_CATEGORIES

CITY = City(users=60, days=14, places=200)


def generate_events(city):
    return [event for batch in simulate_events(city) for event in batch]


def generate_visits(city):
    return [event for event in generate_events(city) if isinstance(event, Visit)]


def generate_transitions(city):
    previous_visit_by_user = {}
    for visit in generate_visits(city):
        if visit.user in previous_visit_by_user:
            yield previous_visit_by_user[visit.user], visit
        previous_visit_by_user[visit.user] = visit


@pytest.mark.parametrize("rows_per_interval", [100, 200_000])
def test_events_are_valid_ordered_and_app_uses_follow_visits(monkeypatch, rows_per_interval):
    monkeypatch.setattr(generator, "ROWS_PER_INTERVAL", rows_per_interval)
    events, latest_visit_by_user = generate_events(CITY), {}
    assert [event.timestamp_ms for event in events] == sorted(event.timestamp_ms for event in events)
    assert len({event.id for event in events}) == len(events)
    assert Counter(map(type, events))[Visit] == Counter(map(type, events))[AppUse]
    for event in events:
        assert parse_event(encode_event(event)) == event
        if isinstance(event, Visit):
            latest_visit_by_user[event.user] = event
        assert event.timestamp_ms - latest_visit_by_user[event.user].timestamp_ms < 3_600_000


def test_output_is_deterministic_and_more_days_append():
    prefix_events = generate_events(replace(CITY, days=5))
    assert generate_events(CITY)[: len(prefix_events)] == prefix_events
    assert generate_events(replace(CITY, days=5, seed=1)) != prefix_events


@pytest.mark.parametrize("overrides", [{"app_link": False}, {"app_events": False}, {"apps_per_visit": 0}])
def test_app_parameters_do_not_change_visits(overrides):
    def summarize_visits(city):
        return [(visit.id, visit.user, visit.poi, visit.timestamp_ms) for visit in generate_visits(city)]

    assert summarize_visits(replace(CITY, **overrides)) == summarize_visits(CITY)


@pytest.mark.parametrize(("app_link", "min_hit_rate", "max_hit_rate"), [(True, 0.68, 0.76), (False, 0.05, 0.11)])
def test_apps_predict_next_category_only_with_app_link(app_link, min_hit_rate, max_hit_rate):
    app_by_poi_category = {category.name: category.app_category for category in POI_CATEGORIES}
    hits = [
        visit.app_categories == (app_by_poi_category[next_visit.poi_categories[0]],)
        for visit, next_visit in generate_transitions(replace(CITY, app_link=app_link))
    ]
    assert min_hit_rate < sum(hits) / len(hits) < max_hit_rate


def test_shift_closes_third_of_pois_and_preserves_earlier_visits():
    city = replace(CITY, shift_day=7)
    closed_pois = get_closed_pois(city)
    visits_before_shift = [visit for visit in generate_visits(city) if visit.time < "2024-01-08"]
    assert len(closed_pois) == CITY.places // 3 and not get_closed_pois(CITY)
    assert {visit.poi for visit in visits_before_shift} & closed_pois
    pois_after_shift = {visit.poi for visit in generate_visits(city)[len(visits_before_shift) :]}
    assert len(pois_after_shift) > city.users
    assert pois_after_shift.isdisjoint(closed_pois)
    assert [visit.poi for visit in generate_visits(CITY)[: len(visits_before_shift)]] == [
        visit.poi for visit in visits_before_shift
    ]


def test_homes_are_per_user_and_office_visits_drop_on_weekends():
    visits = generate_visits(CITY)
    home_visits = [visit for visit in visits if visit.poi_categories == ("Home (private)",)]
    assert home_visits
    assert all(visit.poi == f"h{visit.user[1:]}" for visit in home_visits)
    office_visits_by_weekday = Counter(
        date.fromisoformat(visit.time[:10]).weekday() for visit in visits if visit.poi_categories == ("Office",)
    )
    assert office_visits_by_weekday[2] > 5 * office_visits_by_weekday[6]


@pytest.mark.parametrize("seed", range(5))
def test_smallest_city_visits_only_open_pois_after_shift(seed):
    city = City(users=1, days=9, places=12, shift_day=0, seed=seed)
    visited_pois = {visit.poi for visit in generate_visits(city)}
    closed_pois = get_closed_pois(city)
    assert len(closed_pois) == 4
    assert len(generate_visits(city)) >= city.days
    assert any(poi.startswith("p") for poi in visited_pois)
    assert visited_pois.isdisjoint(closed_pois)


def test_poi_count_below_minimum_is_usage_error():
    with pytest.raises(UsageError, match="places must be from 12"):
        City(places=11)


def test_departures_alternate_with_unchanged_visits():
    events = generate_events(replace(CITY, departures=True))
    assert [event for event in events if not isinstance(event, Departure)] == generate_events(CITY)
    present_users = set()
    for event in events:
        assert (event.user in present_users) != isinstance(event, Visit)
        if not isinstance(event, AppUse):
            present_users ^= {event.user}
