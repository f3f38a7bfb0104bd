"""How a worker's memory and restart, a round's bytes and the cost of queries depend on the number of POIs.

The catalog is simulated, and written straight to the `places` and `models` topics of a local broker.
"""

import argparse
import gc
import math
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from confluent_kafka import Producer

from benchmarks.large_catalog import CATEGORY_NAMES, DAY_COUNT, FIRST_DAY, TAG_NAMES, LargeCatalog
from benchmarks.markdown import print_table
from benchmarks.running import get_peak_memory_mb, get_role_processes
from trailcast.fed_agg.aggregator import Aggregator
from trailcast.fed_agg.messages import Model, Update
from trailcast.learners.core.local_time import SECONDS_PER_DAY
from trailcast.learners.core.weights import Weights
from trailcast.learners.serving.query import ANONYMOUS_USER, PoiFilter, Query
from trailcast.learners.serving.scorer import Scorer
from trailcast.ops.broker import LocalBroker
from trailcast.ops.runtime.service_process import ServiceProcess
from trailcast.stream.kafka.client.writer_epoch import build_epoch_headers
from trailcast.stream.kafka.stores.blob_store import Blob, BlobWriter
from trailcast.stream.kafka.stores.model_publisher import ModelPublisher
from trailcast.stream.kafka.stores.model_store import SERVED_BLOB, ModelStore
from trailcast.stream.serving.recommender import Recommender
from trailcast.stream.state.pois.poi_statistics import apply_poi_row
from trailcast.stream.training.shard import Shard

ROUND_VISIT_COUNT, TRAIL_VISIT_COUNT = 2000, 5
QUERY_COUNT, HISTORY_VISIT_COUNT, TOP_K = 1000, 30, 10
Measurements = dict[str, float]


class Trainer:
    """Runs rounds on the real shards and aggregator, and publishes each model as the aggregator role does."""

    def __init__(self, city: LargeCatalog, model: Model, store: ModelStore, writer: BlobWriter) -> None:
        self._city, self._writer, settings = city, writer, city.settings
        self._publisher = ModelPublisher(store, [Model()])
        self._shards = [Shard(index, settings, None) for index in range(settings.rounds.shards)]
        self.aggregator = Aggregator(settings.rounds, settings.get_model_config(), model)
        self.snapshot_mb = self._publish_model(previous_version=0)

    def run_round(self) -> Measurements:
        served, update_bytes = self.aggregator.served, 0
        for shard in self._shards:
            trail_count = ROUND_VISIT_COUNT // TRAIL_VISIT_COUNT // len(self._shards)
            shard.load_model(served)
            shard.add_records([self._city.draw_trail(TRAIL_VISIT_COUNT) for _ in range(trail_count)])
            update = shard.train_round()
            # The trails have no ranking examples, so the rankers' arrays are simulated.
            data = replace(update, weights=Weights(self._city.draw_dense_weights()) | update.weights).to_bytes()
            update_bytes += len(data)
            self.aggregator.submit_update(Update.from_bytes(data), 0)
        start_seconds = time.process_time()
        for _ in ("merge", "serve"):
            self.aggregator.advance_round(0, force=True)
        model_mb, model = self._publish_model(served.version), self.aggregator.served
        return {
            "Round: POIs changed": int((model.last_updated_versions.values == model.version).sum()),
            "Round: updates (MB)": update_bytes / 1e6,
            "Round: model (MB)": model_mb,
            "Round: merging and publishing (CPU ms)": 1000 * (time.process_time() - start_seconds),
        }

    def _publish_model(self, previous_version: int) -> float:
        model = self.aggregator.served
        blobs = self._publisher.add_model(model, previous_version) | {SERVED_BLOB: Blob(model.version)}
        self._writer.write_blobs(blobs | self._publisher.delete_models([previous_version], model.version))
        return sum(len(blob.data) for blob in blobs.values() if blob) / 1e6


def publish_catalog(city: LargeCatalog, recommender: Recommender) -> int:
    """Write the catalog to its topic and to `recommender`, and return the number of records."""
    kafka, headers, record_count = city.settings.kafka, build_epoch_headers(1), 0
    producer = Producer({"bootstrap.servers": kafka.broker, "linger.ms": 100})
    for partition, key, value in city.iterate_rows():
        producer.produce(kafka.topic_names.pois, value, key, partition, headers=[*headers])
        apply_poi_row(recommender.catalog, partition, key, value)
        record_count += 1
        if not record_count % 50_000:
            producer.flush()
    producer.flush()
    return record_count


def measure_worker(service: ServiceProcess, trainer: Trainer, poi_count: int) -> Measurements:
    """Start the service, and let its worker follow one more round and answer queries."""
    start_seconds = time.monotonic()
    service.start()
    ready_seconds = time.monotonic() - start_seconds
    assert service.get(f"/v1/pois/poi-{poi_count - 1:012}")[0] == 200
    trainer.run_round()
    version = trainer.aggregator.served.version
    service.wait_until(lambda: service.get_metric("trailcast_model_number", role="worker") == version, "the delta")
    for index in range(0, poi_count, poi_count // 200):
        assert service.get(f"/v1/pois/poi-{index:012}/similar")[0] == 200
    memory_mb = get_peak_memory_mb(get_role_processes(service)["worker"]) * 2**20 / 1e6
    return {"Worker: ready after a restart (s)": ready_seconds, "Worker: peak memory (MB)": memory_mb}


def build_queries(city: LargeCatalog, scorer: Scorer) -> dict[str, Callable[[int], object]]:
    """Return a function for each kind of query, whose argument selects a user."""
    visits = [city.draw_visits(HISTORY_VISIT_COUNT) for _ in range(QUERY_COUNT)]
    users = [Query(ANONYMOUS_USER, city.encode_history(indices)) for indices in visits]
    pois = [indices[~city.is_home[indices]][-1] for indices in visits]
    positions, keys = [tuple(city.positions[poi].tolist()) for poi in pois], city.keys[pois].tolist()
    categories = [[CATEGORY_NAMES[city.categories[poi]]] for poi in pois]
    unknown_user, rank = Query(ANONYMOUS_USER, b"", ((FIRST_DAY + DAY_COUNT) * SECONDS_PER_DAY, 0)), scorer.rank_query
    return {
        "no filter": lambda i: rank(users[i], TOP_K),
        "`near`": lambda i: rank(users[i], TOP_K, PoiFilter(near=positions[i])),
        "`category`": lambda i: rank(users[i], TOP_K, PoiFilter(categories=categories[i])),
        "`near` and `category`": lambda i: rank(users[i], TOP_K, PoiFilter(categories[i], near=positions[i])),
        "`tag`": lambda i: rank(users[i], TOP_K, PoiFilter(tags=[TAG_NAMES[i % len(TAG_NAMES)]])),
        "`new`": lambda i: rank(users[i]._replace(new_only=True), TOP_K),
        "`position`": lambda i: rank(users[i]._replace(position=positions[i]), TOP_K),
        "unknown user": lambda i: rank(unknown_user, TOP_K),
        "`/similar`": lambda i: scorer.find_similar_pois(keys[i], TOP_K),
    }


def measure_queries(
    queries_by_size: list[dict[str, Callable[[int], object]]], measurements: list[Measurements]
) -> None:
    """Add the least CPU time per query over three passes, which alternate between the sizes."""
    for name in list(queries_by_size[0]) * 3:
        for queries, size_measurements in zip(queries_by_size, measurements, strict=True):
            start_seconds = time.thread_time()
            for index in range(QUERY_COUNT):
                queries[name](index)
            label, microseconds = f"Query: {name} (µs)", (time.thread_time() - start_seconds) / QUERY_COUNT * 1e6
            size_measurements[label] = min(size_measurements.get(label, math.inf), microseconds)


def measure_recall(scorer: Scorer, keys: list[int]) -> Measurements:
    """Compare the results of `/similar` for `keys` with those of a scan of all vectors."""
    table = scorer.model.poi_table
    exact = [dict(scorer.find_similar_pois(key, TOP_K)) for key in keys]
    table.update_index()
    approximate = [dict(scorer.find_similar_pois(key, TOP_K)) for key in keys]
    hit_count = sum(len(actual.keys() & expected.keys()) for actual, expected in zip(approximate, exact, strict=True))
    actual_sum, exact_sum = (sum(sum(result.values()) for result in results) for results in (approximate, exact))
    return {
        "`/similar`: recall of the top 10 (%)": 100 * hit_count / sum(map(len, exact)),
        "`/similar`: mean cosine, relative to a scan (%)": 100 * actual_sum / exact_sum,
    }


def measure_size(
    broker_address: str, directory: Path, poi_count: int, round_count: int
) -> tuple[Measurements, dict[str, Callable[[int], object]]]:
    options = {"broker": broker_address, "prefix": f"{poi_count}.", "data_dir": directory / str(poi_count)}
    service = ServiceProcess(options | {"text_encoder": "none"}, ["intake", "worker"], directory / "log")
    with service:  # The first start creates the topics, and compiles the kernels if necessary.
        city, recommender = LargeCatalog(poi_count, service.settings), Recommender(service.settings)
    measurements: Measurements = {"Records on `places`": publish_catalog(city, recommender)}
    with closing(ModelStore(service.settings.kafka)) as store, closing(BlobWriter(store, "aggregator")) as writer:
        trainer = Trainer(city, city.build_model(), store, writer)
        measurements["Snapshot (MB)"] = trainer.snapshot_mb
        rounds = [trainer.run_round() for _ in range(round_count)]
        measurements |= min(
            rounds[-2:], key=lambda last_round: last_round["Round: model (MB)"]
        )  # One without a snapshot.
        try:
            measurements |= measure_worker(service, trainer, poi_count)
        finally:
            service.stop()
    recommender.activate_model(recommender.prepare_model(trainer.aggregator.served))
    measurements |= measure_recall(recommender.scorer, city.keys[:: poi_count // 100].tolist())
    return measurements, build_queries(city, recommender.scorer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pois", type=int, nargs=2, default=(5000, 1_000_000), help="multiples of 2,500")
    parser.add_argument(
        "--rounds", type=int, default=8, help="rounds before the restart, which fill the replay buffers"
    )
    args = parser.parse_args()
    gc.disable()
    with tempfile.TemporaryDirectory() as directory, LocalBroker(Path(directory) / "kafka", port=0) as broker:
        results = [measure_size(broker.address, Path(directory), poi_count, args.rounds) for poi_count in args.pois]
    small, large = measurements = [size_measurements for size_measurements, _ in results]
    measure_queries([queries for _, queries in results], measurements)
    rows = [
        [
            name,
            *(f"{size[name]:,.{int(size[name] < 100)}f}" for size in measurements),
            f"{large[name] / small[name]:.1f}×",
        ]
        for name in small
    ]
    print_table([["", *(f"{poi_count:,} POIs" for poi_count in args.pois), "Ratio"], *rows])


if __name__ == "__main__":
    main()
