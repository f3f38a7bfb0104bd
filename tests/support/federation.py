"""A small federation for tests. Weights and visitor counts are supplied by the test instead of being learned."""

import json

import numpy as np

from benchmarks.sites import create_identities
from tests.support.weights import MODEL_CONFIG, build_evaluation, build_update, complete_round, create_aggregator
from trailcast.fed_agg.federation.agreement import Agreement, DirectoryEntry
from trailcast.fed_agg.federation.hub import Hub, HubState, HubStateHeader
from trailcast.fed_agg.federation.identity import write_key_pair
from trailcast.fed_agg.federation.protocol import Phase
from trailcast.fed_agg.federation.site import Site
from trailcast.fed_agg.federation.site_state import SiteState, SiteStateHeader
from trailcast.fed_agg.settings import RoundSettings
from trailcast.fed_agg.validation import compute_dense_shapes
from trailcast.learners.catalog.catalog import Catalog
from trailcast.learners.catalog.statistics import PoiStatistics
from trailcast.learners.catalog.visibility import FEDERATED_POIS
from trailcast.learners.core.keys import hash_id
from trailcast.learners.core.parameters import get_table_keys
from trailcast.learners.core.weights import Rows, Weights
from trailcast.learners.settings import PrivacySettings

DIRECTORY = [DirectoryEntry(f"p{index}", ("Café",)) for index in range(6)]
DENSE_ARRAY = "revamp.inner_bias"
POI_TABLE = "poi.vectors"
_POI_IDS = {hash_id(poi): poi for poi in (*(f"p{index}" for index in range(10)), "unlisted")}


def build_change(dense_value=0.0, **rows_by_poi):
    """Return weights with one dense array, and for each POI a row (value, 0)."""
    pois = sorted(rows_by_poi, key=hash_id)
    values = np.array([[rows_by_poi[poi], 0] for poi in pois], np.float32).reshape(-1, 2)
    return Weights(
        dense={DENSE_ARRAY: np.full(compute_dense_shapes(MODEL_CONFIG)[DENSE_ARRAY], dense_value, np.float32)},
        tables={POI_TABLE: Rows(np.array(list(map(hash_id, pois)), np.int64), values)} if pois else {},
    )


def get_values(weights):
    """Return the arguments of `build_change` that give `weights`, rounded to remove the quantization error."""
    keys, values = weights.tables.get(POI_TABLE, (np.zeros(0), []))
    rows = {_POI_IDS[key]: round(float(row[0]), 3) for key, row in zip(keys.tolist(), values, strict=True)}
    return {"dense_value": round(float(np.mean(weights.dense.get(DENSE_ARRAY, 0))), 3), **rows}


def list_public_pois(weights):
    return sorted(_POI_IDS[key] for key in get_table_keys(weights.overwrite_tables, FEDERATED_POIS).tolist())


def create_agreement(directory=DIRECTORY, model_config=MODEL_CONFIG, **privacy):
    return Agreement(directory, model_config, PrivacySettings(**privacy))


class SimulatedSite:
    def __init__(self, identity):
        self.identity, self.catalog, self.aggregator = identity, Catalog(PrivacySettings()), create_aggregator()
        self.rejects_candidates = False
        self.restart_site(SiteState(SiteStateHeader(site=identity.name)))

    @property
    def values(self):
        return get_values(self.aggregator.served.weights)

    def restart_site(self, state=None, agreement=None):
        """Replace the state machine with one that has only the stored state."""
        state = SiteState.from_bytes((state or self.site.state).to_bytes())
        self.site = Site(self.identity, agreement or create_agreement(), self.aggregator, state, lambda: self.catalog)

    def set_visitors(self, category="Café", **counts_by_poi):
        for poi, count in counts_by_poi.items():
            statistics = PoiStatistics(poi, visitor_count=count, category_votes={category: count})
            self.catalog.set_statistics(0, hash_id(poi), statistics)

    def train_round(self, dense_value=0.0, visit_count=100, **rows_by_poi):
        self.apply_change(build_change(dense_value, **rows_by_poi), visit_count)

    def apply_change(self, change, visit_count=100):
        complete_round(self.aggregator, build_update(self.aggregator, "shard-0", change, visit_count=visit_count))

    def receive_message(self, message, hub_model):
        response = self.site.receive_message(message.to_bytes(), hub_model, 0)
        while candidate := self.site.advance_rebase(0):
            loss_differences = np.full(100, self.rejects_candidates, float)
            self.aggregator.record_evaluation(build_evaluation("shard-0", candidate.version, loss_differences))
            self.aggregator.advance_round(0, force=True)
        return response or self.site.join_attempt(0, force=True)


class SimulatedFederation:
    """`messages` has everything that the hub and the sites have sent."""

    def __init__(self, site_names="abc"):
        self.identities = create_identities(list(site_names))
        self.sites = {name: SimulatedSite(self.identities[name]) for name in site_names}
        self.aggregator, self.messages, self.now = create_aggregator(), [], 0
        self.restart_hub(HubState(HubStateHeader(epoch=1)))

    @property
    def values(self):
        return get_values(self.aggregator.served.weights)

    def restart_hub(self, state=None, agreement=None):
        state = HubState.from_bytes((state or self.hub.state).to_bytes())
        self.hub = Hub(self.identities["hub"], agreement or create_agreement(), RoundSettings(), self.aggregator, state)

    def advance_hub(self):
        """Return the hub's next message, after all deadlines have passed."""
        self.now += 10_000
        self.messages.append(self.hub.advance_attempt(self.now))
        return self.messages[-1]

    def deliver_message(self, message, site_names=None):
        """Return the sites' responses by name, without passing them to the hub."""
        names = self.sites if site_names is None else site_names
        responses = {name: self.sites[name].receive_message(message, self.aggregator.served) for name in names}
        self.messages += filter(None, responses.values())
        return {name: response for name, response in responses.items() if response}

    def submit_responses(self, responses):
        for name, response in responses.items():
            self.hub.receive_message(name, response.to_bytes())

    def run_until(self, phase, absent=""):
        """Run until the hub sends `phase`, and return that message undelivered. `absent` sites receive nothing."""
        while (message := self.advance_hub()).phase != phase:
            self.submit_responses(self.deliver_message(message, [name for name in self.sites if name not in absent]))
        return message

    def run_attempt(self, absent=""):
        """Run until an attempt has ended, and return its outcome."""
        result_count = len(self.hub.results)
        while len(self.hub.results) == result_count:
            message = self.run_until(Phase.CLOSE, absent)
            self.deliver_message(message, [name for name in self.sites if name not in absent])
        return self.hub.results[-1].outcome


def create_trained_federation(site_names="abc"):
    """Return a federation in which p0 to p2 are public, and all parties have a dense value and a p0 row of 0.1."""
    federation = SimulatedFederation(site_names)
    for site in federation.sites.values():
        site.set_visitors(p0=5, p1=5, p2=5)
        site.train_round(0.1, p0=0.1)
    assert [federation.run_attempt(), federation.run_attempt()] == ["summed", "summed"]
    for party in (federation, *federation.sites.values()):
        assert party.values == {"dense_value": 0.1, "p0": 0.1}
    return federation


def write_federation_files(directory, site_names, entries=DIRECTORY):
    """Write keys and a POI directory, and return the federation settings of the hub and of each site, by name."""
    directory_path = directory / "pois.jsonl"
    records = ({"type": "poi", "poi": entry.poi, "poi_categories": entry.categories} for entry in entries)
    directory_path.write_text("".join(json.dumps(record) + "\n" for record in records))
    shared_options = {"trusted_keys": str(directory / "keys"), "poi_directory": str(directory_path)}
    return {
        name: shared_options | {"identity_key": str(write_key_pair(directory / "keys" / name)[0])}
        for name in ("hub", *site_names)
    }


def decode_blobs(records):
    """Yield the name and data of each non-empty blob in one topic's `records`, and check that no chunk is left."""
    chunks = {record.offset(): record.value() for record in records if record.partition() == 1}
    for record in records:
        if record.partition() == 0 and record.value() and (manifest := json.loads(record.value()))["size"]:
            offsets = range(manifest["offset"], manifest["offset"] + manifest["chunks"])
            yield record.key().decode(), b"".join(map(chunks.pop, offsets))
    assert not any(chunks.values())
