"""Two complete sites and an idle one, and a hub with its own Kafka broker."""

from collections import Counter
from contextlib import ExitStack, closing
from itertools import chain

import numpy as np
import pytest
from confluent_kafka.admin import AdminClient
from msgspec.structs import replace
from scipy.stats import chisquare

from tests.support.federation import decode_blobs, write_federation_files
from tests.support.service import create_service, publish_events, read_latest_recommendations, read_records
from trailcast.fed_agg.federation.agreement import DirectoryEntry
from trailcast.fed_agg.federation.protocol import Message, Phase, decode_value
from trailcast.fed_agg.model_parts import ModelBase, decode_part, get_poi_tables
from trailcast.learners.catalog.visibility import FEDERATED_POIS
from trailcast.learners.core.keys import find_sorted_keys, hash_category, hash_id
from trailcast.learners.core.parameters import get_table_keys
from trailcast.ops.broker import LocalBroker
from trailcast.stream.kafka.stores.model_store import ModelStore
from trailcast.stream.simulator import City, simulate_events

SITES = ("north", "south", "idle")
PRIVATE_MARKER = "UNMISTAKABLE"
HOME_CATEGORY = "Home (private)"


def simulate_site_visits():
    """Deal one city to two sites. `PRIVATE_MARKER` is in the ids of users, events, homes and a popular unlisted POI."""
    visits_by_site = {"north": [], "south": []}
    for visit in chain.from_iterable(simulate_events(City(users=40, days=8, places=40, seed=1, app_events=False))):
        if visit.poi_categories == (HOME_CATEGORY,):
            visit = replace(visit, poi=f"{PRIVATE_MARKER}-home-{visit.poi}")
        elif visit.poi_categories == ("Café",):
            visit = replace(
                visit,
                poi=f"{PRIVATE_MARKER}-unlisted",
                poi_categories=(f"{PRIVATE_MARKER} category",),
                app_categories=(f"{PRIVATE_MARKER} app category",),
            )
        visits = visits_by_site["north" if int(visit.user[1:]) % 2 else "south"]
        visits.append(replace(visit, user=f"{PRIVATE_MARKER}-{visit.user}", id=f"{PRIVATE_MARKER}-event-{visit.id}"))
    return visits_by_site


def count_visitors(visits):
    return Counter(poi for poi, _ in {(visit.poi, visit.user) for visit in visits if PRIVATE_MARKER not in visit.poi})


def find_public_pois(visits_by_site):
    counts = list(map(count_visitors, visits_by_site.values()))
    return {poi for poi in counts[0] if sum(min(site_counts[poi], 4) for site_counts in counts) >= 5}


def read_public_keys(service):
    return set(get_table_keys(read_served_model(service).weights.overwrite_tables, FEDERATED_POIS).tolist())


def read_served_model(service):
    with closing(ModelStore(service.settings.kafka)) as model_store:
        return model_store.read_served_model()


def assert_no_private_data(hub_broker, prefix, visits_by_site):
    visits = list(chain.from_iterable(visits_by_site.values()))
    topics = AdminClient({"bootstrap.servers": hub_broker.address}).list_topics(timeout=30).topics
    suffixes = ("updates", "models", *(f"site.{site}" for site in SITES))
    assert set(topics) == {"__consumer_offsets", "__transaction_state", *(prefix + suffix for suffix in suffixes)}
    records = {topic: read_records(hub_broker.address, topic) for topic in topics}
    ids = chain.from_iterable((visit.user, visit.id, visit.poi) for visit in visits)
    private_keys = np.unique([hash_id(text) for text in ids if PRIVATE_MARKER in text])
    for record in chain.from_iterable(records.values()):
        data = (record.key() or b"") + (record.value() or b"")
        assert PRIVATE_MARKER.encode() not in data
        assert not record.headers()
        for byte_offset in range(8):
            integers = np.frombuffer(data[byte_offset:], "<i8", max(len(data) - byte_offset, 0) // 8)
            assert not find_sorted_keys(private_keys, integers)[1].any()

    assert not records[prefix + "updates"]
    for site in SITES:
        for _, data in decode_blobs(records[f"{prefix}site.{site}"]):
            message = decode_value(data, Message)
            assert message.sender == site
            if message.phase == Phase.UPLOAD:  # Most words of a true update are near zero.
                assert chisquare(np.bincount(np.frombuffer(message.payload, np.uint8))).pvalue > 1e-9
            else:
                assert len(message.payload) == 32

    pois = find_public_pois(visits_by_site)
    allowed_keys = {
        "poi": set(map(hash_id, pois)),
        "revamp": {hash_category(visit.poi_categories[0]) for visit in visits if visit.poi in pois},
        "week": {0, 1},
    }
    allowed_keys["federation"] = allowed_keys["touched"] = allowed_keys["poi"]
    blobs = list(decode_blobs(records[prefix + "models"]))
    assert {name.partition("/")[0] for name, _ in blobs} == {"model", "rows", "federation", "hub-state"}
    for model in (ModelBase.from_bytes(data).model for name, data in blobs if name.startswith("model/")):
        for name, rows in (get_poi_tables(model) | model.weights.tables | model.weights.overwrite_tables).items():
            assert set(rows.keys.tolist()) <= allowed_keys[name.partition(".")[0]]
    changes = [item for name, data in blobs if name.startswith("rows/") for item in decode_part(data).items()]
    for _, (rows, removed_ranges) in changes:
        assert set(rows.keys.tolist()) <= allowed_keys["poi"]
        assert not len(removed_ranges)  # The hub removed no row, so a range could only describe another key.
    assert any(name == "poi.vectors" and rows.values.any() for name, (rows, _) in changes)


@pytest.mark.timeout(600)
def test_sites_federate_across_hub_outage_without_sending_private_data(broker, prefix, tmp_path):
    hub_broker, visits = LocalBroker(tmp_path / "hub-kafka", port=0), simulate_site_visits()
    entries = {visit.poi: DirectoryEntry(visit.poi, visit.poi_categories) for visit in chain(*visits.values())}
    listed_entries = [entry for poi, entry in entries.items() if PRIVATE_MARKER not in poi]
    options_by_name = write_federation_files(tmp_path, SITES, listed_entries)
    (tmp_path / "hub.toml").write_text(f'prefix = "{prefix}"')
    with ExitStack() as stack:
        stack.callback(hub_broker.kill)
        hub_broker.start()

        def start_service(name, address, service_prefix, roles=(), **options):
            (tmp_path / name).mkdir()
            service = create_service(address, service_prefix, tmp_path / name, roles, **options_by_name[name] | options)
            stack.callback(service.kill)
            return service.start(wait=False)

        # A void attempt would lose visitor counts, so no party may miss the hub's deadline on a busy machine.
        hub = start_service("hub", hub_broker.address, prefix, ["aggregator"], merge_deadline=8)
        options = {"hub": hub_broker.address, "hub_config": str(tmp_path / "hub.toml"), "partitions": 1, "shards": 1}
        north, south, idle = (
            start_service(site, broker.address, f"{prefix}{site}.", roles, site=site, **options)
            for site, roles in zip(SITES, ((), (), ["aggregator"]), strict=True)
        )
        for site in (north, south, idle):
            site.wait_until(lambda site=site: site.is_ready() and site.get_metric("trailcast_hub_up"), "the site", 280)

        hub_broker.kill()
        north.wait_until(lambda: not north.get_metric("trailcast_hub_up"), "detection of the outage")
        publish_events(north, visits["north"])
        publish_events(south, visits["south"])
        north.wait_until(lambda: read_served_model(north).header.visit_count > 100, "local training")
        last_visit = visits["north"][-1]
        north.wait_until(
            lambda: read_latest_recommendations(north).get(last_visit.user, {}).get("after") == last_visit.id,
            "recommendations during the outage",
        )

        hub_broker.start()
        public_pois = find_public_pois(visits)
        public_keys, north_counts = set(map(hash_id, public_pois)), count_visitors(visits["north"])
        idle.wait_until(lambda: read_public_keys(idle) == public_keys, "the list of public POIs", 280)
        idle.wait_until(lambda: len(read_served_model(idle).last_updated_versions.keys), "the other sites' rows")
        rare_poi = min(public_pois, key=north_counts.get)
        assert north_counts[rare_poi] < 5
        north.wait_until(lambda: north.get_json(f"/v1/pois/{rare_poi}")["rule"] == "federated", "the POI's visibility")
        for service in (north, south, idle, hub):
            service.kill()
        assert_no_private_data(hub_broker, prefix, visits)
