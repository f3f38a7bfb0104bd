import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trailcast.learners.catalog.catalog import Catalog
from trailcast.learners.catalog.statistics import CategoryStatistics, PoiMetadata, PoiStatistics
from trailcast.learners.catalog.vocabulary import MAX_PRIVATE_NAME_COUNT, MAX_VOCABULARY_SIZE, Vocabulary
from trailcast.learners.core.keys import hash_id
from trailcast.learners.core.local_time import SECONDS_PER_DAY
from trailcast.learners.kernels.hash_index import find_key_index
from trailcast.learners.settings import PrivacySettings

PUBLIC_RULES = ("enough_visitors", "declared_public")
POSITION, DISTANT_POSITION = (40.7, -74.0), (51.5, 0.1)


def build_statistics(visitor_count=5, times=(0,), **fields):
    statistics = PoiStatistics("p", visitor_count, **{"category_votes": {"Café": visitor_count}} | fields)
    for seconds in times:
        statistics.add_visit(seconds, 0)
    return statistics


def build_catalog(*partitions, declared=None, **privacy):
    catalog = Catalog(PrivacySettings(**privacy))
    catalog.set_daily_user_counts(0, dict.fromkeys(range(120), 10))
    for partition_index, statistics in enumerate(partitions):
        catalog.set_statistics(partition_index, 1, statistics)
    if declared:
        catalog.set_metadata_override(1, PoiMetadata("p", **declared))
    return catalog


def is_public(catalog, key=1):
    return catalog.get_public_mask(np.array([key]))[0]


def get_poi_record(catalog, key=1):
    return catalog.arrays.pois[catalog.find_rows([key])[0]]


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 10**7)), min_size=1, max_size=20))
def test_partition_counts_sum_in_any_order(visits):
    expected = get_poi_record(build_catalog(build_statistics(times=sorted(seconds for _, seconds in visits))))
    partitions = [build_statistics(times=[seconds for i, seconds in visits if i == index]) for index in range(3)]
    actual = get_poi_record(build_catalog(*partitions))
    assert actual["visit_count"] == len(visits)
    for name in (
        "first_visit_seconds",
        "last_visit_seconds",
        "confirmed_visit_seconds",
        "fast_decayed_count",
        "slow_decayed_count",
        "weekend_count",
        "hourly_counts",
    ):
        assert actual[name] == pytest.approx(expected[name], rel=1e-4)


def test_visit_on_day_without_traffic_does_not_age_other_visits():
    times = [day * SECONDS_PER_DAY + 50_000 for day in range(90, 120)]
    before = get_poi_record(build_catalog(build_statistics(times=times)))
    after = get_poi_record(build_catalog(build_statistics(times=[*times, 900 * SECONDS_PER_DAY])))
    assert before["slow_decayed_count"] == pytest.approx(np.exp(-np.arange(30) / 30).sum(), rel=0.01)
    assert after["slow_decayed_count"] == pytest.approx(before["slow_decayed_count"] + 1, rel=0.02)
    assert after["last_visit_seconds"] == pytest.approx(before["last_visit_seconds"], abs=SECONDS_PER_DAY)


def test_counts_are_decayed_when_daily_user_counts_arrive_last():
    statistics = build_statistics(times=[day * SECONDS_PER_DAY for day in range(90, 120)])
    catalog = Catalog(PrivacySettings())
    catalog.set_statistics(0, 1, statistics)
    catalog.set_daily_user_counts(0, dict.fromkeys(range(120), 10))
    catalog.refresh_decayed_counts()
    assert get_poi_record(catalog) == get_poi_record(build_catalog(statistics))


def test_large_catalog_is_decayed_again_in_slices():
    statistics = build_statistics(times=[day * SECONDS_PER_DAY for day in range(90, 120)])
    catalog = Catalog(PrivacySettings())
    for key in range(1, 17_000):
        catalog.set_statistics(0, key, statistics)
    expected = get_poi_record(build_catalog(statistics))["slow_decayed_count"]
    decayed_counts = []
    for day_count in (5, *[120] * 70):
        catalog.set_daily_user_counts(0, dict.fromkeys(range(day_count), 10))
        catalog.refresh_decayed_counts()
        decayed_counts.append((catalog.arrays.pois["slow_decayed_count"] == expected).sum())
    assert decayed_counts[:2] == [0, 256] and decayed_counts[-1] == len(catalog)


def test_statistics_are_replaced_copied_and_removed():
    statistics = build_statistics(visitor_count=3)
    catalog = build_catalog(statistics)
    catalog.set_statistics(0, 1, statistics)
    statistics.visitor_count = 9
    catalog.set_statistics(1, 1, build_statistics(visitor_count=1))
    assert not is_public(catalog)
    catalog.set_statistics(1, 1, build_statistics(visitor_count=2))
    assert is_public(catalog) and catalog.take_withdrawn_names() == set()
    catalog.set_statistics(0, 1, None)
    assert not is_public(catalog) and catalog.take_withdrawn_names() == {"p", "Café"}
    catalog.set_statistics(1, 1, None)
    assert 1 not in catalog and catalog.get_metadata(1) is None and len(catalog) == 0
    assert len(catalog.get_known_category_keys()) == 0


@pytest.mark.parametrize(
    ("visitor_count", "fields", "declared", "expected_rule"),
    [
        (5, {}, None, "enough_visitors"),
        (4, {}, None, "too_few_visitors"),
        (19, {"category_votes": {}}, None, "uncategorized"),
        (19, {"category_votes": {"Café": 1}}, None, "uncategorized"),
        (20, {"category_votes": {}}, None, "enough_visitors"),
        (5, {"category_votes": {}}, {"categories": ("Café",)}, "enough_visitors"),
        (10, {"private_vote_count": 1}, None, "private_category"),
        (11, {"private_vote_count": 1}, None, "enough_visitors"),
        (5, {"retained_private_vote_count": 1}, None, "private_category"),
        (5, {"category_votes": {"Café": 5, "Zuhause": 1}}, {"categories": ("Building",)}, "private_category"),
        (50, {}, {"categories": ("Condo",)}, "private_category"),
        (50, {}, {"categories": ("Building",), "had_private_category": True}, "private_category"),
        (1, {"private_vote_count": 1}, {"visibility": "public"}, "declared_public"),
        (50, {}, {"visibility": "private"}, "declared_private"),
        (50, {}, {"visibility": "public", "hidden": True}, "hidden"),
    ],
)
def test_visibility_rule(visitor_count, fields, declared, expected_rule):
    catalog = build_catalog(build_statistics(visitor_count, **fields), declared=declared)
    assert catalog.get_description(1).rule == expected_rule
    assert {rule: count for rule, count in catalog.count_pois_by_rule().items() if count} == {expected_rule: 1}
    assert is_public(catalog) == get_poi_record(catalog)["public"] == (expected_rule in PUBLIC_RULES)


@pytest.mark.parametrize(("private_vote_count", "expected_rule"), [(0, "federated"), (1, "private_category")])
def test_federated_poi_needs_no_more_local_visitors(private_vote_count, expected_rule):
    catalog = build_catalog(build_statistics(2, private_vote_count=private_vote_count))
    catalog.set_federated_keys(np.array([1, 2]))
    assert catalog.get_description(1).rule == expected_rule and 2 not in catalog
    catalog.set_federated_keys(np.array([2]))
    assert not is_public(catalog)


def test_one_visitor_cannot_move_or_relabel_poi():
    outlier = build_statistics(1, category_votes={"My desk": 1}, position_votes={DISTANT_POSITION: 1})
    catalog = build_catalog(outlier, build_statistics(position_votes={POSITION: 2}, created_time=9))
    assert catalog.get_metadata(1) == PoiMetadata("p", None, ("Café",), *POSITION)


def test_position_of_one_visitor_is_not_shared():
    catalog = build_catalog(build_statistics(position_votes={POSITION: 1}))
    assert is_public(catalog) and catalog.get_metadata(1).lat is None and not get_poi_record(catalog)["located"]


def test_private_poi_keeps_position_of_first_visitor_for_features():
    later = build_statistics(1, position_votes={DISTANT_POSITION: 1}, created_time=9)
    catalog = build_catalog(later, build_statistics(1, position_votes={POSITION: 1}, created_time=1))
    assert catalog.get_metadata(1).lat is None and catalog.get_description(1).position == POSITION


def test_category_is_shared_while_enough_users_have_sent_its_name():
    catalog = build_catalog(build_statistics(category_votes={"Café": 2}))
    assert catalog.get_metadata(1).categories == () and not is_public(catalog)
    for partition_index, user_count in enumerate((2, 3)):
        catalog.set_category_statistics(partition_index, 7, CategoryStatistics("Café", poi_user_count=user_count))
    assert catalog.get_metadata(1).categories == ("Café",) and is_public(catalog)
    catalog.set_category_statistics(0, 7, None)
    assert catalog.get_metadata(1).categories == () and catalog.take_withdrawn_names() == {"p", "Café"}


def test_declared_metadata_replaces_only_fields_that_it_sets():
    catalog = build_catalog(build_statistics(position_votes={POSITION: 5}), declared={"categories": ("Bar",)})
    assert catalog.get_metadata(1) == PoiMetadata("p", None, ("Bar",), *POSITION)
    catalog.set_metadata_override(1, None)
    assert catalog.get_metadata(1).categories == ("Café",)


@pytest.mark.parametrize(
    ("declared", "private_vote_count", "expected_id"),
    [
        ({"name": "Kim's"}, 0, "p"),
        ({"categories": ("Home",)}, 0, "p"),
        ({"categories": ("Building",)}, 1, "p"),
        ({"categories": ("Café",)}, 0, ""),
        ({"visibility": "public"}, 1, ""),
    ],
)
def test_metadata_of_possible_home_is_erased_with_last_visitor(declared, private_vote_count, expected_id):
    vacated = PoiStatistics("", retained_private_vote_count=private_vote_count, is_vacated=True)
    catalog = build_catalog(vacated, build_statistics(1), declared=declared)
    assert catalog.get_vacated_pois() == {} and catalog.get_visited_mask(np.array([1, 2])).tolist() == [True, False]
    catalog.set_statistics(1, 1, None)
    assert catalog.get_vacated_pois() == {1: expected_id} and not catalog.get_visited_mask(np.array([1]))[0]


def test_merged_key_resolves_to_target():
    catalog = build_catalog(build_statistics(), declared={"merged_into": "q"})
    catalog.set_metadata_override(hash_id("q"), PoiMetadata("q", merged_into="r"))
    catalog.set_metadata_override(hash_id("r"), PoiMetadata("r"))
    assert catalog.resolve_key(1) == hash_id("r") and catalog.resolve_key(2) == 2 and not is_public(catalog)


def test_private_names_are_bounded_and_yield_to_public_names():
    vocabulary = Vocabulary(min_user_count=5)
    for index in range(MAX_VOCABULARY_SIZE):
        vocabulary.add_users(f"session {index}", 1)
    assert len(vocabulary.names) == 1 + MAX_PRIVATE_NAME_COUNT
    public_names = [f"public {index}" for index in range(MAX_VOCABULARY_SIZE - 1)]
    for name in public_names:
        vocabulary.add_users(name, 5)
    assert sorted(vocabulary.names[1:]) == sorted(public_names)
    vocabulary.add_users("public 7", -5)
    vocabulary.add_users("new", 5)
    assert "public 7" not in vocabulary.names and vocabulary.names[vocabulary.get_index("new")] == "new"


def test_adding_and_removing_pois_keeps_arrays_bounded():
    catalog = Catalog(PrivacySettings())
    for key in range(1, 5000):
        catalog.set_statistics(0, key, build_statistics(position_votes={(key / 100, key / 100): 5}))
        catalog.set_statistics(0, key - 300, None)
    arrays = catalog.arrays
    assert len(catalog) == 300 and len(arrays.keys) <= 512 and len(arrays.cells) < 3000
    assert [key for key in range(1, 5000) if find_key_index(arrays.hash_index, arrays.keys, key) >= 0] == list(
        range(4700, 5000)
    )
