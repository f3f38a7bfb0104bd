"""The CPU time of a recommendation by batch size, and of its networks beside eager PyTorch. One thread."""

import argparse
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from benchmarks.cities import load_city_events
from benchmarks.eager_network import compute_logits
from trailcast.learners.core.visit_records import join_histories
from trailcast.learners.ranking.listwise_network import ListwiseNetwork, apply_network_to_lists
from trailcast.learners.revamp import network, parameters
from trailcast.learners.revamp.inference import compute_last_states
from trailcast.learners.revamp.poi_vectors import find_vector_row
from trailcast.learners.serving.feature_extractor import FeatureBatch, FeatureExtractor
from trailcast.ops.settings import build_settings
from trailcast.stream.evaluation.live_accuracy import LiveAccuracy
from trailcast.stream.offline.replay import Replay
from trailcast.stream.schema.events import Visit
from trailcast.stream.serving.recommender import Recommender
from trailcast.stream.state.effects import Effects, PredictionRequest

REQUEST_COUNT, ROUND_COUNT = 1024, 5
BATCH_SIZES = (1, 16, 256)


def time_runs(*runs: Callable[[], object]) -> list[float]:
    """Return the median CPU microseconds of each run for one request, over rounds in which the runs alternate."""
    times = np.zeros((ROUND_COUNT, len(runs)))
    for round_index, index in np.ndindex(times.shape):
        start = time.process_time()
        runs[index]()
        times[round_index, index] = time.process_time() - start
    return (np.median(times, axis=0) / REQUEST_COUNT * 1e6).tolist()


def serve_requests(recommender: Recommender, requests: Sequence[PredictionRequest], batch_size: int) -> None:
    for start in range(0, len(requests), batch_size):
        effects = Effects(requests=tuple(requests[start : start + batch_size]))
        recommender.build_recommendations([effects], max_example_count=0)


def run_kernels(extractor: FeatureExtractor, batch: FeatureBatch) -> tuple[np.ndarray, np.ndarray]:
    """Return REVAMP's states and the ranking network's probabilities."""
    arrays, model = extractor.catalog.arrays, extractor.model
    vectors = model.poi_vectors, extractor.poi_category_vectors, extractor.app_category_vectors
    states = compute_last_states(
        model.revamp_network, arrays.pois, arrays.keys, *vectors, batch.visits, batch.visit_starts
    )
    return states, apply_network_to_lists(model.ranking_network, batch.codes, batch.starts, batch.contexts)


def _average_vectors(vectors: np.ndarray, indices: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(vectors)[indices].sum(1) / (indices > 0).sum(1, keepdim=True).clamp(min=1)


@torch.inference_mode()
def run_eager(extractor: FeatureExtractor, batch: FeatureBatch) -> tuple[np.ndarray, np.ndarray]:
    """Compute the results of `run_kernels` in PyTorch, one request at a time."""
    arrays, model = extractor.catalog.arrays, extractor.model
    categories, apps, poi_vectors = extractor.poi_category_vectors, extractor.app_category_vectors, model.poi_vectors
    dense = {name: torch.from_numpy(array) for name, array in model.dense.items()}
    ranking_network = ListwiseNetwork(*map(torch.from_numpy, model.ranking_network))
    app_indices, encoding_mask = (
        {key: index for index, key in enumerate(apps.keys.tolist())},
        torch.ones(3, dtype=torch.int64),
    )
    states, probabilities = [], []
    for features in map(batch.get_query_features, range(len(batch.states))):
        steps = features.visits[-len(dense[parameters.POSITION_KEYS]) :]
        vector_rows = [find_vector_row(poi_vectors, key) for key in arrays.keys[steps["row"]].tolist()]
        step_categories = torch.from_numpy(arrays.pois["categories"][steps["row"]])
        step_apps = torch.tensor([[app_indices.get(key, 0) for key in keys] for keys in steps["apps"].tolist()])
        inputs = (
            torch.from_numpy(poi_vectors.revamp[vector_rows]),
            _average_vectors(categories.learned, step_categories),
            _average_vectors(apps.learned, step_apps),
            _average_vectors(categories.initiated, step_categories),
            _average_vectors(apps.initiated, step_apps),
            torch.tensor(steps["seconds"].tolist()),
            torch.from_numpy(parameters.get_hour_row(steps["local"])),
            torch.arange(len(steps)),
        )
        sequences = network.Sequences(*(part[None] for part in inputs))
        states.append(network.compute_hidden_states(dense, sequences, encoding_mask)[0, -1])
        codes, context = torch.from_numpy(features.codes)[None], torch.from_numpy(features.context)
        probabilities.append(compute_logits(ranking_network, codes, context)[0].softmax(0))
    return torch.stack(states).numpy(), torch.cat(probabilities).numpy()


def measure_city(data: Path | None, visit_count: int) -> None:
    name, events = load_city_events(data, "nyc")
    visits = [event for event in events if isinstance(event, Visit)][:visit_count]
    replay = Replay(build_settings({"text_encoder": "none"}), freeze_at=visits[len(visits) // 4].timestamp_ms)
    requests: list[PredictionRequest] = []
    for outputs in replay.process_events((visit, None) for visit in visits):
        requests = (requests + outputs.requests)[-REQUEST_COUNT:]
    recommender, extractor = replay.recommender, replay.recommender.scorer.extractor
    recommender.accuracy, recommender.isolates_new_pois = LiveAccuracy(), False
    times = time_runs(*(partial(serve_requests, recommender, requests, size) for size in BATCH_SIZES))
    print(f"| Batch size, {name} | CPU µs a recommendation | Recommendations per CPU-second |\n|--:|--:|--:|")
    for size, microseconds in zip(BATCH_SIZES, times, strict=True):
        print(f"| {size} | {microseconds:.0f} | {1e6 / microseconds:,.0f} |")
    batch = extractor.compute_batch(join_histories([request.history for request in requests]))
    runs = partial(run_eager, extractor, batch), partial(run_kernels, extractor, batch)
    state_error, score_error = (
        np.abs(eager - kernel).max() for eager, kernel in zip(*(run() for run in runs), strict=True)
    )
    eager_time, kernel_time = time_runs(*runs)
    print(
        f"\nREVAMP and the ranking network take {kernel_time:.0f} µs in the kernels, and {eager_time:.0f} µs in eager "
        f"PyTorch. States differ by at most {state_error:.0e}, and probabilities by {score_error:.0e}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="directory with nyc.csv.gz; without it the city is simulated")
    parser.add_argument("--visits", type=int, default=60_000, help="to replay before the timed requests")
    args = parser.parse_args()
    torch.set_num_threads(1)
    with threadpool_limits(1):
        measure_city(args.data, args.visits)


if __name__ == "__main__":
    main()
