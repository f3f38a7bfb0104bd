"""The aggregator role on real Kafka: leader election, invalid records and compaction."""

import json
from contextlib import closing

import numpy as np
import psutil
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource

from tests.support.service import publish_events, read_records
from tests.support.weights import DENSE_ARRAY, build_weights
from trailcast.fed_agg.erasure import collect_row_keys
from trailcast.fed_agg.messages import Model, ModelHeader, Update, UpdateHeader
from trailcast.learners.core.keys import hash_category, hash_id
from trailcast.learners.core.weights import Rows, Weights
from trailcast.ops.cli import main
from trailcast.stream.kafka.admin.model_operations import request_model_install
from trailcast.stream.kafka.stores.blob_store import Blob, BlobWriter
from trailcast.stream.kafka.stores.model_store import ModelStore
from trailcast.stream.kafka.stores.update_store import UpdateStore
from trailcast.stream.offline import saved_model

LEADER_MESSAGE, STANDBY_MESSAGE = "elected leader", "entering standby"
SITE_UPDATE_HEADER = {"sender": "north", "sequence": 1, "base": 0, "visits": 1, "shape": {}}


class SimulatedShard:
    """Writes updates to the topics of `service`, as a shard that evaluates no candidates."""

    def __init__(self, service):
        self.service = service
        self.model_store = ModelStore(service.settings.kafka)
        self._update_store = UpdateStore(service.settings.kafka)
        self._writer = BlobWriter(self._update_store, "shard-0.updates")

    def close(self):
        for resource in (self._writer, self._update_store, self.model_store):
            resource.close()

    def get_served_header(self):
        version = self.model_store.served_version
        return self.model_store.get_header(version) if version else ModelHeader()

    def send_update(self, weights=None, data=None):
        """Send `weights`, or the raw bytes `data`, and return the update's sequence number."""
        served = self.get_served_header()
        header = UpdateHeader(
            sender="shard-0",
            sequence=served.get_last_sequence("shard-0") + 1,
            base_version=served.version,
            visit_count=10,
            model_config=self.service.settings.get_model_config(),
            is_evaluator=False,
        )
        self._writer.write_blobs({"update/shard-0": Blob(header, data or Update(header, weights).to_bytes())})
        return header.sequence

    def wait_for_outcome(self, sequence):
        def poll_outcome():
            self.model_store.poll_manifests(0.1)
            state = self.get_served_header().sender_states.get("shard-0")
            return state and state.sequence == sequence and state.outcome

        return self.service.wait_until(poll_outcome, f"update {sequence}")


def is_leader(service):
    log_text = service.log.read_text()
    return log_text.rfind(LEADER_MESSAGE) > log_text.rfind(STANDBY_MESSAGE)


def test_versions_increase_across_leader_pause_and_crash(start_service, tmp_path):
    options = {"merge_deadline": 0.01, "session_timeout": 3}
    first_service = start_service(["aggregator"], wait=False, **options)
    first_service.wait_until(lambda: is_leader(first_service), "a leader")
    first_service.log = first_service.log.rename(tmp_path / "first.log")
    services = [first_service, start_service(["aggregator"], **options)]
    with closing(SimulatedShard(first_service)) as shard:
        assert shard.wait_for_outcome(shard.send_update(build_weights(1))) == "merged"
        first_service.wait_until(lambda: sum(map(is_leader, services)) == 1, "exactly one leader")
        leader, standby = sorted(services, key=lambda service: not is_leader(service))
        children = psutil.Process(leader.process.pid).children()
        (leader_process,) = [child for child in children if "aggregator" in child.cmdline()]
        leader_process.suspend()
        try:
            assert shard.wait_for_outcome(shard.send_update(build_weights(1))) == "merged"
        finally:
            sequence = shard.send_update(build_weights(1))
            leader_process.resume()
        assert shard.wait_for_outcome(sequence) == "merged"
        sequence, shard.service = shard.send_update(build_weights(1)), leader
        standby.kill()
        assert shard.wait_for_outcome(sequence) == "merged"
        assert shard.model_store.read_served_model().weights.dense[DENSE_ARRAY].tolist() == [4, 4, 4]
    records = read_records(leader.settings.kafka.broker, shard.model_store.topic)
    manifests = [(record.key(), record.value()) for record in records if record.partition() == 0 and record.value()]
    assert [key for key, _ in manifests if key.startswith(b"model/")] == [
        b"model/%d" % version for version in (1, 2, 3, 4)
    ]
    assert [json.loads(value)["note"] for key, value in manifests if key == b"served"] == [1, 2, 3, 4]


def test_aggregator_counts_invalid_records_and_compacts_topics(start_service, broker, prefix, tmp_path):
    service = start_service(["aggregator"], merge_deadline=0.01, keep_models=2)
    admin = AdminClient({"bootstrap.servers": broker.address})
    configs = [ConfigEntry("segment.bytes", str(2**20), incremental_operation=AlterConfigOpType.SET)]
    topics = [ConfigResource("topic", prefix + name, incremental_configs=configs) for name in ("models", "updates")]
    for future in admin.incremental_alter_configs(topics).values():
        future.result()
    invalid_manifests = {
        "update/x": b"\xff",
        "update/y": json.dumps({"format": 99, "note": {}, "time": 0}),
        "update/north": json.dumps({"format": 1, "note": SITE_UPDATE_HEADER, "time": 0}),
        "request": json.dumps({"format": 1, "note": {}, "time": 0}),
    }
    producer = Producer({"bootstrap.servers": broker.address})
    for key, value in invalid_manifests.items():
        producer.produce(prefix + "updates", value, key, partition=0)
    assert producer.flush(30) == 0

    rng = np.random.default_rng(0)
    with closing(SimulatedShard(service)) as shard:
        assert shard.wait_for_outcome(shard.send_update(data=b"no tensors")) == "malformed"
        assert shard.wait_for_outcome(shard.send_update(build_weights(np.nan))) == "non-finite"
        service.wait_until(
            lambda: service.get_metric("trailcast_updates_total", outcome="malformed") == 5, "the counter"
        )
        for _ in range(20):
            rows = Rows(np.arange(1, 1501), rng.normal(0, 0.1, (1500, 128)).astype(np.float32))
            assert shard.wait_for_outcome(shard.send_update(Weights(tables={"test": rows}))) == "merged"
        model_bytes = len(shard.model_store.read_served_model().to_bytes())

    def get_log_bytes():
        return sum(file.stat().st_size for file in broker.data_dir.glob(f"log/{prefix}*/*.log") if file.exists())

    service.wait_until(lambda: get_log_bytes() < 9 * model_bytes, "compaction of 30 times the model size")
    with closing(ModelStore(service.settings.kafka)) as model_store:
        assert model_store.versions == [21, 22]
        assert len(model_store.read_model(21).weights.tables["test"].keys) == 1500
    arguments = ["model", "export", "--out", str(tmp_path / "out"), "--broker", broker.address, "--prefix", prefix]
    assert main(arguments) == 0
    assert saved_model.load_model(tmp_path / "out")[0].version == 22


def test_erased_rows_leave_every_stored_model_without_a_round(start_service):
    service = start_service(["intake", "worker", "aggregator"], merge_deadline=0.01, partitions=1)
    visit = {"user": "kept", "poi": "cafe", "time": "2024-03-04T09:00:00Z", "app_categories": ["Maps"]}
    publish_events(service, [visit, visit | {"user": "erased", "poi": "home", "app_categories": ["Support group"]}])
    service.wait_until(lambda: service.get("/v1/pois/home")[0] == 200, "the POI's row")

    def build_rows(keys, width):
        return Rows(np.array(sorted(keys)), np.full((len(keys), width), 0.1, np.float32))

    def read_row_keys():
        shard.model_store.refresh_manifests()
        models = filter(None, map(shard.model_store.read_model, shard.model_store.versions))
        return [set(collect_row_keys(model.weights).tolist()) for model in models]

    def find_stored_keys(*keys):
        """Search the bytes of all blobs, since `read_model` omits a stored row that a later delta removes."""
        data = b"".join(filter(None, map(shard.model_store.read_blob, list(shard.model_store.manifests))))
        return {key for key in keys if key.to_bytes(8, "little") in data}

    imported, cafe, home = map(hash_id, ("imported", "cafe", "home"))
    maps, support_group = map(hash_category, ("Maps", "Support group"))
    with closing(SimulatedShard(service)) as shard:
        model = Model(weights=Weights(tables={"poi.vectors": build_rows([imported], 128)}))
        request_model_install(service.settings, shard.model_store, model, "import")
        tables = {
            "poi.vectors": build_rows([cafe, home], 128),
            "revamp.app_categories": build_rows([maps, support_group], 48),
        }
        for _ in range(2):
            assert shard.wait_for_outcome(shard.send_update(Weights(tables=tables))) == "merged"
        assert read_row_keys()[1:] == [{imported, cafe, home, maps, support_group}] * 2
        assert find_stored_keys(home, support_group) == {home, support_group}
        publish_events(service, [{"type": "forget", "user": "erased"}])
        service.wait_until(lambda: read_row_keys() == [{imported}, *[{imported, cafe, maps}] * 2], "the erasure")
        assert shard.model_store.versions == [1, 2, 3]
        assert find_stored_keys(cafe, home, maps, support_group) == {cafe, maps}
