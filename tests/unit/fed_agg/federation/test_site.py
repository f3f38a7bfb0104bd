"""What a site discloses, and how its model follows the hub's."""

import numpy as np
import pytest

from tests.support.federation import (
    DIRECTORY,
    SimulatedFederation,
    build_change,
    create_agreement,
    create_trained_federation,
    list_public_pois,
)
from tests.support.weights import MODEL_CONFIG, create_aggregator
from trailcast.fed_agg.aggregator import MAX_STALENESS
from trailcast.fed_agg.federation.agreement import DirectoryEntry
from trailcast.fed_agg.federation.hub import HubState, HubStateHeader
from trailcast.fed_agg.federation.site_state import SiteState, SiteStateHeader
from trailcast.fed_agg.messages import Model
from trailcast.learners.catalog.statistics import PoiMetadata
from trailcast.learners.core.keys import hash_category, hash_id
from trailcast.learners.core.weights import Rows, Weights

INITIAL_VALUES = {"dense_value": 0.1, "p0": 0.1}


def test_poi_is_public_at_five_visitors_over_two_sites_and_is_then_sent_in_full():
    federation = create_trained_federation()
    site_a, site_b, site_c = federation.sites.values()
    site_a.set_visitors(p3=3, p4=90, unlisted=90)
    site_b.set_visitors(p3=1, unlisted=90)
    site_a.train_round(p3=0.4, p4=0.4, unlisted=0.4)
    for _ in range(2):
        federation.run_attempt()
        assert federation.hub.state.visitor_totals[3:].tolist() == [4, 4, 0]
        assert federation.values == INITIAL_VALUES
    site_c.set_visitors(p3=1)
    federation.run_attempt()
    assert list_public_pois(site_c.aggregator.served.weights) == ["p0", "p1", "p2", "p3"]
    federation.run_attempt()
    assert federation.values == site_c.values == INITIAL_VALUES | {"p3": 0.4}
    assert site_a.values == INITIAL_VALUES | {"p3": 0.4, "p4": 0.4, "unlisted": 0.4}


def test_local_private_and_hidden_flags_veto_rows_and_counts():
    federation = create_trained_federation()
    site = federation.sites["a"]
    site.set_visitors("Home", p1=5, p3=4)
    site.catalog.set_metadata_override(hash_id("p2"), PoiMetadata("p2", hidden=True))
    site.catalog.set_metadata_override(hash_id("p0"), PoiMetadata("p0", visibility="private"))
    site.train_round(p0=0.5, p1=0.5, p2=0.5)
    federation.run_attempt()
    assert (federation.values, federation.hub.state.visitor_totals[3]) == (INITIAL_VALUES, 0)


def test_only_categories_of_public_listed_pois_are_sent():
    federation = SimulatedFederation()
    agreement = create_agreement([*DIRECTORY, DirectoryEntry("p6", ("Clinic",)), DirectoryEntry("p7", ("Home",))])
    federation.restart_hub(agreement=agreement)
    keys = np.array(sorted(map(hash_category, ("Café", "Clinic", "Home", "Free text"))))
    rows = Rows(keys, np.full((4, int(MODEL_CONFIG["revamp_dim"])), 0.01, np.float32))
    tables = {"revamp.poi_categories": rows, "revamp.app_categories": rows}
    for site in federation.sites.values():
        site.restart_site(agreement=agreement)
        site.set_visitors(p0=2, p6=1, p7=9)
        site.apply_change(
            build_change(0.1) | Weights(tables=tables, overwrite_tables={"initiator.poi_categories": rows})
        )
    federation.run_attempt()
    federation.run_attempt()
    weights = federation.aggregator.served.weights
    assert {name: rows.keys.tolist() for name, rows in (weights.tables | weights.overwrite_tables).items()} == {
        "revamp.poi_categories": [hash_category("Café")],
        "federation.public_pois": [hash_id("p0")],
    }
    assert federation.hub.state.visitor_totals[-1] == 0


def test_one_of_two_sites_reports_only_pois_public_by_its_own_visitors():
    federation = create_trained_federation("ab")
    site_a, site_b = federation.sites.values()
    site_a.set_visitors(p3=4, p4=5)
    site_b.set_visitors(p3=4, p4=1)
    site_a.train_round(p4=0.25)
    site_b.train_round(p4=-0.5)
    federation.run_attempt()
    federation.run_attempt()
    assert federation.hub.state.visitor_totals[3:5].tolist() == [0, 5]
    assert federation.values == INITIAL_VALUES | {"p4": 0.25}


def test_joining_site_takes_hub_model_and_reports_only_later_visitors():
    federation = create_trained_federation("abcd")
    site = federation.sites["d"]
    site.restart_site(SiteState(SiteStateHeader(site="d")))
    site.set_visitors(p3=3)
    site.train_round(0.3, p0=0.3, unlisted=0.3)
    federation.run_attempt()
    assert site.values == INITIAL_VALUES | {"unlisted": 0.3}
    site.set_visitors(p3=5)
    federation.run_attempt()
    assert (federation.values, federation.hub.state.visitor_totals[3]) == (INITIAL_VALUES, 2)


@pytest.mark.parametrize("change", [{"p0": 1.5}, {"dense_value": 0.8}])
def test_site_discards_oversized_change_but_sends_counts(change):
    federation = create_trained_federation()
    site_a, site_b, _ = federation.sites.values()
    weights = site_a.aggregator.served.weights
    noise = build_change(**change)
    if "dense_value" in change:
        noise = Weights(
            {name: np.full(shape, 0.8, np.float32) for name, shape in create_agreement().dense_shapes.items()}
        )
    site_a.aggregator.serve_weights(weights | noise, noise, 100, "noise")
    site_a.set_visitors(p3=1)
    site_b.train_round(0.1)
    federation.run_attempt()
    assert federation.values == site_a.values == INITIAL_VALUES | {"dense_value": 0.2}
    assert (site_a.aggregator.outcome_counts["too-large"], federation.hub.state.visitor_totals[3]) == (1, 1)


def test_stale_site_takes_hub_weights_and_keeps_own_pois():
    federation = create_trained_federation("abcd")
    site = federation.sites["d"]
    for _ in range(MAX_STALENESS + 1):
        federation.sites["a"].train_round(0.01)
        federation.run_attempt(absent="d")
    site.train_round(-0.3, p0=0.3, p1=0.3)
    federation.run_attempt()
    assert federation.values == site.values == {"dense_value": 0.31, "p0": 0.1, "p1": 0.3}


def test_site_that_rejects_hub_model_keeps_weights_and_resends_nothing():
    federation = create_trained_federation()
    site_a, site_b, _ = federation.sites.values()
    site_a.rejects_candidates = True
    site_a.train_round(0.1)
    site_b.train_round(-0.3)
    federation.run_attempt()
    federation.run_attempt()
    assert (site_a.values["dense_value"], federation.values["dense_value"]) == (0.2, 0)
    site_a.rejects_candidates = False
    site_b.train_round(0.3)
    federation.run_attempt()
    assert site_a.values == federation.values == INITIAL_VALUES | {"dense_value": 0.3}


def test_hub_rollback_reaches_sites_and_site_rollback_stays_local():
    federation = create_trained_federation()
    site_a, site_b, _ = federation.sites.values()
    first_model = federation.aggregator.served
    site_b.train_round(0.2)
    federation.run_attempt()
    site_a.aggregator.install_model(Model(first_model.header, build_change(0.1, p0=-0.5)))
    federation.run_attempt()
    assert federation.values == INITIAL_VALUES | {"dense_value": 0.3}
    site_b.train_round(0.2)
    federation.aggregator.install_model(first_model)
    federation.run_attempt()
    assert federation.values == site_a.values == site_b.values == INITIAL_VALUES


def test_reset_hub_is_refilled_by_the_sites():
    federation = create_trained_federation()
    federation.aggregator = create_aggregator()
    federation.restart_hub(HubState(HubStateHeader(epoch=2)))
    federation.run_attempt()
    federation.run_attempt()
    assert federation.values == federation.sites["a"].values == INITIAL_VALUES
    assert federation.hub.state.visitor_totals.tolist() == [12, 12, 12, 0, 0, 0]


def test_models_and_unsent_changes_from_before_secure_aggregation_carry_over():
    federation, weights = SimulatedFederation(), build_change(0.1, p0=0.1, unlisted=0.7)
    federation.aggregator.serve_weights(weights, weights, 100, "merge")
    for name, site in federation.sites.items():
        site.train_round(0.1, p0=0.1)
        site.restart_site(
            SiteState(SiteStateHeader(name, hub_version=1, visit_count=100, installed_version=0), weights)
        )
    federation.sites["a"].train_round(0.1, p0=0.2)
    federation.run_attempt()
    assert federation.values == {"dense_value": 0.2, "p0": 0.3, "unlisted": 0.7}
    assert federation.sites["b"].values == {"dense_value": 0.2, "p0": 0.3}
