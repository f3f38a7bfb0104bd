"""The aggregator roles of a hub and three sites on real Kafka, stepped by the test, which sets the hub's clock.

Killing a role discards its memory and its connections at an exact phase. Its successor has only what Kafka stored.
"""

import time
from collections import defaultdict
from contextlib import ExitStack, closing
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace
from prometheus_client import REGISTRY

from tests.support.federation import DIRECTORY, build_change, decode_blobs, get_values, write_federation_files
from tests.support.service import read_records
from trailcast.fed_agg.federation.agreement import DirectoryEntry
from trailcast.fed_agg.federation.encoding import VectorLayout
from trailcast.fed_agg.federation.masking import apply_mask
from trailcast.fed_agg.federation.protocol import Announcement, Message, Phase, decode_value, hash_transcript
from trailcast.fed_agg.messages import Model, Update, UpdateHeader
from trailcast.learners.core.weights import Weights
from trailcast.ops.settings import build_settings
from trailcast.stream.kafka.admin import topics
from trailcast.stream.kafka.aggregator import hub_link
from trailcast.stream.kafka.aggregator.hub_client import HubClient
from trailcast.stream.kafka.aggregator.membership import load_membership
from trailcast.stream.kafka.aggregator.process import AggregatorRole
from trailcast.stream.kafka.stores import update_store
from trailcast.stream.kafka.stores.blob_store import Blob, BlobStore, BlobWriter
from trailcast.stream.kafka.stores.federation_store import HUB_MESSAGE_BLOB, SITE_MESSAGE_BLOB
from trailcast.stream.kafka.stores.model_store import ModelStore

SITES = ("a", "b", "c")
ENTRIES = [*DIRECTORY, *(DirectoryEntry(f"p{index}", ()) for index in range(6, 10))]
RESPONSE_PHASES = {Phase.OPEN: Phase.JOIN, Phase.ROSTER: Phase.UPLOAD, Phase.COMMIT: Phase.REVEAL}


class KafkaFederation:
    """The hub starts with a stored model, as after an upgrade, that has a row for every listed POI."""

    def __init__(self, stack, address, prefix, directory):
        self._stack, self.now, self.settings, self.roles = stack, 0, {}, {}
        (directory / "hub.toml").write_text(f'prefix = "{prefix}hub."')
        for name, options in write_federation_files(directory, SITES, ENTRIES).items():
            options = options | {
                "broker": address,
                "prefix": f"{prefix}{name}.",
                "dimension": 2,
                "merge_deadline": 0.01,
            }
            if name in SITES:
                options |= {"site": name, "hub": address, "hub_config": str(directory / "hub.toml"), "partitions": 1}
            self.settings[name] = build_settings(options)
            topics.ensure_topics(self.settings[name], ["aggregator"])
        self.models = {
            name: self._close_on_exit(ModelStore(settings.kafka)) for name, settings in self.settings.items()
        }
        self.site_topics = {
            name: self._close_on_exit(BlobStore(self.settings["hub"].kafka, f"site.{name}")) for name in SITES
        }
        header = replace(Model().header, version=1, model_config=self.settings["hub"].get_model_config())
        model = Model(header, build_change(0.1, **{entry.poi: 0 for entry in ENTRIES}))
        write_blobs(self.models["hub"], {"model/1": Blob(header, model.to_bytes()), "served": Blob(1)})
        self._updates = self._close_on_exit(BlobStore(self.settings["a"].kafka, "updates"))
        stack.callback(lambda: [role.close() for role in self.roles.values()])
        for name in self.settings:
            self.restart_role(name)

    def restart_role(self, name):
        if name in self.roles:
            self.roles.pop(name).close()
        self.roles[name] = AggregatorRole(self.settings[name], load_membership(self.settings[name]))

    def read_model(self, name):
        self.models[name].refresh_manifests()
        return self.models[name].read_served_model()

    def read_message(self, name):
        store = self.models["hub"] if name == "hub" else self.site_topics[name]
        store.refresh_manifests()
        data = store.read_blob(HUB_MESSAGE_BLOB if name == "hub" else SITE_MESSAGE_BLOB)
        return decode_value(data, Message) if data else SimpleNamespace(phase=None, attempt_id=None)

    def run_until(self, condition, names=(*SITES, "hub")):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, f"timed out in phase {self.read_message('hub').phase}"
            for name in names:
                self.roles[name].run_iteration()

    def run_until_phase(self, phase):
        """Run until the hub has sent `phase`, which no site has processed yet. A closed hub opens an attempt."""

        def is_reached():
            current_phase = self.read_message("hub").phase
            self.now += 1000 * (current_phase == Phase.CLOSE != phase)
            return current_phase == phase

        self.run_until(is_reached)

    def wait_for_responses(self, names):
        message = self.read_message("hub")
        expected = message.attempt_id, RESPONSE_PHASES[message.phase]
        self.run_until(lambda: all((m.attempt_id, m.phase) == expected for m in map(self.read_message, names)), names)

    def complete_attempt(self):
        """Run until a sum has been merged, and every site serves the result."""
        self.run_until_phase(Phase.OPEN)
        self.run_until_phase(Phase.CLOSE)
        expected = get_values(self.read_model("hub").weights)
        self.run_until(lambda: all(get_values(self.read_model(name).weights) == expected for name in SITES), SITES)

    def train_site(self, dense=None, **rows_by_poi):
        """Merge a shard's update into the model of site a."""
        served, model_config = self.read_model("a").header, self.settings["a"].get_model_config()
        sequence = served.get_last_sequence("shard-0") + 1
        header = UpdateHeader("shard-0", sequence, served.version, 100, model_config, is_evaluator=False)
        update = Update(header, build_change(**rows_by_poi) | Weights(dense=dense or {}))
        write_blobs(self._updates, {"update/shard-0": Blob(header, update.to_bytes())})
        self.run_until(lambda: self.read_model("a").header.get_last_sequence("shard-0") == sequence, ["a"])

    def iterate_attempts(self):
        """Yield the messages, by phase and sender, of every attempt on the hub's topics that has a roster."""
        attempts, kafka = defaultdict(dict), self.settings["hub"].kafka
        for topic in (kafka.topic_names.models, *map(kafka.topic_names.get_site_topic, SITES)):
            for name, data in decode_blobs(read_records(kafka.broker, topic)):
                if name in (HUB_MESSAGE_BLOB, SITE_MESSAGE_BLOB):
                    message = decode_value(data, Message)
                    attempts[message.attempt_id].setdefault((message.phase, message.sender), message)
        yield from (messages for messages in attempts.values() if (Phase.ROSTER, "hub") in messages)

    def _close_on_exit(self, resource):
        return self._stack.enter_context(closing(resource))


def write_blobs(store, blobs):
    with closing(BlobWriter(store, "test")) as writer:
        writer.write_blobs(blobs)


def unmask_uploads(federation, messages, names):
    """Return the layout, and the sum of the uploads of `names` minus their self masks: all that the hub can compute."""
    opening, agreement = messages[Phase.OPEN, "hub"], load_membership(federation.settings["hub"]).agreement
    layout = VectorLayout(agreement, np.arange(len(ENTRIES)), decode_value(opening.payload, Announcement), len(SITES))
    vector, salt = layout.create_vector(), hash_transcript(opening, messages[Phase.ROSTER, "hub"])
    for name in names:
        vector.add_bytes(messages[Phase.UPLOAD, name].payload)
        apply_mask(vector, messages[Phase.REVEAL, name].payload, salt, is_subtracted=True)
    return layout, vector


def count_rejected_messages():
    return REGISTRY.get_sample_value("trailcast_federation_rejected_messages_total")


@pytest.fixture(scope="module")
def federation(broker, tmp_path_factory):
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setattr(update_store, "_POLL_TIMEOUT_SECONDS", 0.005)
        federation = KafkaFederation(stack, broker.address, "masked.", tmp_path_factory.mktemp("federation"))
        patch.setattr(hub_link, "time", SimpleNamespace(monotonic=lambda: federation.now, time_ns=time.time_ns))
        federation.complete_attempt()
        yield federation


@pytest.mark.parametrize(
    ("poi", "victim", "phase", "expected_merged", "expected_decodable"),
    [
        ("p0", "a", Phase.OPEN, 0.5, [0.5]),
        ("p1", "a", Phase.ROSTER, 0.5, [0.5]),
        ("p2", "a", Phase.COMMIT, 0, []),
        ("p3", "a, once it has spent", Phase.COMMIT, 0, []),
        ("p4", "hub", Phase.OPEN, 0.5, [0.5]),
        ("p5", "hub", Phase.ROSTER, 0.5, [0.5]),
        ("p6", "hub", Phase.COMMIT, 0, [0.5]),
    ],
)
def test_kill_gives_exact_sum_or_none(federation, monkeypatch, poi, victim, phase, expected_merged, expected_decodable):
    federation.train_site(**{poi: 0.5})
    federation.run_until_phase(phase)
    if victim == "hub":
        federation.wait_for_responses(SITES)
        federation.restart_role("hub")
        federation.run_until(lambda: federation.read_message("hub").phase == Phase.CLOSE, ["hub"])
    else:
        federation.wait_for_responses(SITES if phase == Phase.OPEN else SITES[1:])
        if victim != "a":
            unsent_messages = []
            with monkeypatch.context() as patch:
                patch.setattr(
                    HubClient, "_send_message", lambda _client, _writer, message: unsent_messages.append(message)
                )
                federation.run_until(lambda: unsent_messages, ["a"])
                federation.roles.pop("a").close()
                time.sleep(0.5)  # The client's thread ends after its current poll.
            assert unsent_messages[0].phase == Phase.REVEAL
        federation.restart_role("a")
        if phase == Phase.OPEN:  # The roster has a key that the restarted site no longer knows.
            federation.run_until(lambda: federation.read_message("hub").phase == Phase.ROSTER, ["hub"])
        federation.now += 1000
        federation.run_until(lambda: federation.read_message("hub").phase == Phase.CLOSE, ["hub"])
    if phase == Phase.COMMIT:  # A site discards all unsent changes when it learns of a commit that it missed.
        federation.run_until_phase(Phase.OPEN)
        federation.run_until_phase(Phase.CLOSE)
    federation.train_site(p9=0.01)  # A new hub model makes the sites drop what was void.
    federation.complete_attempt()

    assert get_values(federation.read_model("hub").weights)[poi] == expected_merged
    decodable_values = []
    for messages in federation.iterate_attempts():
        if all((Phase.REVEAL, name) in messages for name in SITES):
            layout, vector = unmask_uploads(federation, messages, SITES)
            decodable_values.append(get_values(layout.decode_sum(vector).change).get(poi))
    assert list(filter(None, decodable_values)) == expected_decodable


def test_replayed_and_wrongly_signed_messages_are_rejected(federation):
    old_messages = next(m for m in federation.iterate_attempts() if (Phase.UPLOAD, "a") in m)
    federation.train_site(p7=0.5)
    rejected_count, hub_version = count_rejected_messages(), federation.read_model("hub").version
    old_opening = old_messages[Phase.OPEN, "hub"]
    for message in (old_opening, replace(old_opening, attempt_id=bytes(16))):
        rejected_count += len(SITES)
        write_blobs(federation.models["hub"], {HUB_MESSAGE_BLOB: Blob(hub_version, message.to_bytes())})
        federation.run_until(lambda count=rejected_count: count_rejected_messages() == count, SITES)
    federation.now += 1000
    federation.roles["hub"].run_iteration()
    federation.run_until_phase(Phase.ROSTER)
    old_upload = old_messages[Phase.UPLOAD, "a"]
    for message in (old_upload, replace(old_upload, attempt_id=federation.read_message("hub").attempt_id)):
        rejected_count += 1
        write_blobs(federation.site_topics["a"], {SITE_MESSAGE_BLOB: Blob(None, message.to_bytes())})
        federation.run_until(lambda count=rejected_count: count_rejected_messages() == count, ["hub"])
    federation.run_until_phase(Phase.CLOSE)
    assert get_values(federation.read_model("hub").weights)["p7"] == 0.5


def test_upload_is_uncorrelated_with_true_change_even_after_its_reveal(federation):
    federation.complete_attempt()
    agreement, rng = load_membership(federation.settings["a"]).agreement, np.random.default_rng(0)
    federation.train_site(dense={name: rng.normal(0, 0.1, shape) for name, shape in agreement.dense_shapes.items()})
    federation.complete_attempt()
    messages = list(federation.iterate_attempts())[-1]
    true_values = unmask_uploads(federation, messages, SITES)[1].words32.view("<i4")  # The other sites sent zeros.
    assert np.count_nonzero(true_values) > 0.99 * len(true_values)
    raw_upload = np.frombuffer(messages[Phase.UPLOAD, "a"].payload, "<i4", len(true_values))
    for observed in (raw_upload, unmask_uploads(federation, messages, ["a"])[1].words32.view("<i4")):
        assert abs(np.corrcoef(observed, true_values)[0, 1]) < 6 / np.sqrt(len(true_values))
