"""Models as deltas and snapshots on real Kafka, with readers that follow, lag behind or start anew."""

import asyncio
from contextlib import ExitStack, closing

import numpy as np
import pytest
from aiokafka import TopicPartition
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic

from tests.support.weights import MODEL_CONFIG, POI_TABLE, build_table, build_update, run_round
from trailcast.fed_agg.aggregator import Aggregator
from trailcast.fed_agg.erasure import erase_rows
from trailcast.learners.core.weights import Weights
from trailcast.learners.location_trails.tables import POI_CONTEXTS
from trailcast.learners.revamp.parameters import get_trail_vectors
from trailcast.learners.revamp.poi_vectors import find_vector_row
from trailcast.ops.settings import build_settings
from trailcast.stream.kafka.aggregator.process import find_obsolete_versions
from trailcast.stream.kafka.compat.raw_records import enable_raw_records
from trailcast.stream.kafka.stores.blob_store import Blob, BlobWriter
from trailcast.stream.kafka.stores.model_publisher import ModelPublisher
from trailcast.stream.kafka.stores.model_store import PART_BLOB_PREFIX, SERVED_BLOB, ModelStore, get_model_blob_name
from trailcast.stream.kafka.worker.model_loader import ModelLoader
from trailcast.stream.kafka.worker.subscriptions import open_consumer
from trailcast.stream.serving.recommender import Recommender

KEYS = np.sort(np.random.default_rng(0).integers(1, 2**63, 1000))


class Deployment:
    """An aggregator's publisher, a learner's store and a worker's loader on one `models` topic."""

    def __init__(self, settings, stack):
        self.settings, self._stack = settings, stack
        self.store, self.learner_store, self._worker_store = (self.open_store() for _ in range(3))
        self.writer = stack.enter_context(closing(BlobWriter(self.store, "aggregator")))
        self.recommender = Recommender(settings)
        self._loader = ModelLoader(settings, self._worker_store, self.recommender, lambda function: function())
        self.restart_aggregator()

    def open_store(self):
        return self._stack.enter_context(closing(ModelStore(self.settings.kafka)))

    def restart_aggregator(self):
        served = self.open_store().read_served_model()
        self.aggregator = Aggregator(self.settings.rounds, MODEL_CONFIG, served)
        self.publisher = ModelPublisher(self.store, [served])

    def publish_model(self, model):
        """Store `model`, and return the size of its parts. The served model replaces all but two earlier ones."""
        version = self.store.served_version
        blobs = {} if model.version in self.store.versions else self.publisher.add_model(model, version)
        if model is self.aggregator.served:
            header = self.store.read_base(version).model.header
            obsolete_versions = find_obsolete_versions(self.store.versions, header, model.version, keep_models=3)
            blobs[SERVED_BLOB] = Blob(model.version)
            blobs |= self.publisher.delete_models(obsolete_versions, model.version)
        self.writer.write_blobs(blobs)
        return sum(len(blob.data) for name, blob in blobs.items() if blob and name.startswith(PART_BLOB_PREFIX))

    def run_round(self, keys):
        return self.publish_model(run_round(self.aggregator, shard=build_change(keys)))

    def erase_keys(self, erased_keys):
        models = self.aggregator.rewrite_models(lambda model: erase_rows(model, erased_keys))
        self.writer.write_blobs(self.publisher.erase_rows(models, lambda keys: np.intersect1d(keys, erased_keys)))

    def assert_readers_agree(self):
        served = self.aggregator.served
        for store in (self.learner_store, self._worker_store):
            store.refresh_manifests()
        for store in (self.learner_store, self.open_store()):
            assert store.read_served_model().to_bytes() == served.to_bytes()
        assert self._loader.activate_served_model() == self.recommender.model_version == served.version
        vectors = self.recommender.scorer.model.poi_vectors
        actual = vectors.trails[[find_vector_row(vectors, key) for key in KEYS.tolist()], :2]
        assert actual == pytest.approx(get_trail_vectors(served.weights, KEYS, self.settings.embedding, 0), abs=1e-4)


def build_change(keys):
    return Weights(tables=dict.fromkeys((POI_TABLE, POI_CONTEXTS), build_table(dict.fromkeys(keys.tolist(), 0.3))))


@pytest.fixture
def deployment(broker, prefix):
    admin = AdminClient({"bootstrap.servers": broker.address})
    admin.create_topics([NewTopic(prefix + "models", 2)])[prefix + "models"].result()
    settings = build_settings({"broker": broker.address, "prefix": prefix, "dimension": 2, "max_places": 900})
    with ExitStack() as stack:
        yield Deployment(settings, stack)


def test_rounds_store_changed_rows_and_occasional_snapshots(deployment):
    snapshot_bytes = deployment.run_round(KEYS[:800])
    deployment.assert_readers_agree()
    table = deployment.recommender.scorer.model.poi_table
    assert deployment.run_round(KEYS[:10]) < snapshot_bytes / 10
    sizes = []
    for start in range(0, 1000, 200):  # These also exceed `max_places`.
        sizes.append(deployment.run_round(KEYS[start : start + 200]))
        if start % 400 == 0:
            deployment.assert_readers_agree()
    assert sum(size > snapshot_bytes for size in sizes) == 1
    assert deployment.recommender.scorer.model.poi_table is table
    for _ in range(9):  # The readers fall behind the retained deltas.
        deployment.run_round(KEYS[300:600])
    deployment.assert_readers_agree()
    assert deployment.recommender.scorer.model.poi_table is not table
    assert sum(name.startswith(PART_BLOB_PREFIX) for name in deployment.store.manifests) <= 20


def test_erasure_rejection_and_rollback_reach_every_reader_across_restarts(deployment):
    aggregator, store = deployment.aggregator, deployment.store
    first_model = run_round(aggregator, shard=build_change(KEYS[:500]))  # Stored whole, as in format version 1.
    blobs = {get_model_blob_name(1): Blob(first_model.header, first_model.to_bytes()), SERVED_BLOB: Blob(1)}
    deployment.writer.write_blobs(blobs)
    deployment.restart_aggregator()
    deployment.assert_readers_agree()
    for keys in (KEYS[:20], KEYS[490:510]):
        deployment.run_round(keys)
    deployment.assert_readers_agree()

    deployment.restart_aggregator()
    aggregator, erased_keys = deployment.aggregator, KEYS[[3, 300, 505]]
    aggregator.submit_update(build_update(aggregator, "shard", build_change(KEYS[:5])), 0)
    deployment.publish_model(aggregator.advance_round(0, force=True))
    deployment.learner_store.refresh_manifests()
    assert deployment.learner_store.read_model(4).version == 4
    deployment.erase_keys(erased_keys)
    stored_bytes = b"".join(store.read_blob(name) for name in store.manifests)
    assert [key.tobytes() in stored_bytes for key in (*erased_keys, KEYS[4])] == [False, False, False, True]
    deployment.publish_model(aggregator.reject_candidate())
    deployment.restart_aggregator()
    deployment.run_round(KEYS[600:610])
    deployment.assert_readers_agree()

    deployment.publish_model(deployment.aggregator.install_model(store.read_model(2)))
    deployment.assert_readers_agree()
    assert len(deployment.aggregator.served.last_updated_versions.keys) == 498


def test_raw_records_have_the_fields_that_the_catalog_reads(broker, prefix):
    settings, topic = build_settings({"broker": broker.address}).kafka, prefix + "raw"
    admin = AdminClient({"bootstrap.servers": broker.address})
    admin.create_topics([NewTopic(topic, 1)])[topic].result()
    producer = Producer({"bootstrap.servers": broker.address})
    producer.produce(topic, None, b"key", headers=[("epoch", b"7")])
    assert producer.flush(30) == 0
    enable_raw_records(topic)

    async def read_record():
        async with open_consumer(settings) as consumer:
            consumer.assign([TopicPartition(topic, 0)])
            return await consumer.getone()

    record = asyncio.run(read_record())
    assert (record.key, record.value, record.headers) == (b"key", None, [("epoch", b"7")])
    assert not hasattr(record, "topic")
