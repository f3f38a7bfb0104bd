"""How well POI vectors tell a POI's category: the paper's trail forms, federation and baselines, and a stream."""

import csv
import gzip
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.model_selection import StratifiedShuffleSplit
from sklearn.preprocessing import normalize
from threadpoolctl import threadpool_limits

from benchmarks import embedding_gensim
from benchmarks.embedding_command import create_city_parser, open_city_file
from trailcast.fed_agg.merge import merge_updates
from trailcast.fed_agg.settings import RoundSettings
from trailcast.learners.core.visit_records import TrainingTrail, encode_visit
from trailcast.learners.core.weights import Weights
from trailcast.learners.location_trails.corpus import Trails
from trailcast.learners.location_trails.learner import LocationTrails
from trailcast.learners.location_trails.tables import get_poi_vectors
from trailcast.learners.settings import EmbeddingSettings
from trailcast.stream.files import read_visits
from trailcast.stream.offline.embed import build_trails, hash_ids, train_embeddings
from trailcast.stream.settings.input import InputSettings

DEFAULTS = EmbeddingSettings()


def read_labels(path: Path) -> tuple[list[str], np.ndarray]:
    """POIs, and their first categories, of the categories that have 50 to 600 POIs."""
    with gzip.open(path, "rt", encoding="utf-8", newline="") as file:
        first = {row["poi"]: row["poi_categories"].partition("|")[0] for row in csv.DictReader(file)}
    names, sizes = np.unique(list(first.values()), return_counts=True)
    classes = set(names[(sizes >= 50) & (sizes <= 600)]) - {""}
    pois = sorted(poi for poi in first if first[poi] in classes)
    return pois, np.array([first[poi] for poi in pois])


def compute_f1(vectors: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Micro- and macro-F1 of a logistic regression on unit vectors, over five 50:50 splits."""
    units, scores = normalize(vectors.astype(float)), []
    for fit, test_indices in StratifiedShuffleSplit(5, test_size=0.5, random_state=0).split(units, labels):
        predicted = LogisticRegression(C=3, max_iter=500).fit(units[fit], labels[fit]).predict(units[test_indices])
        scores.append([f1_score(labels[test_indices], predicted, average=mean) for mean in ("micro", "macro")])
    return np.mean(scores, axis=0)


def train_streamed(trails: Trails, seed: int) -> Weights:
    """One pass in order of day, through the service's learners, with its default shards and rounds."""
    rounds, model = RoundSettings(), Weights()
    learners = [LocationTrails(DEFAULTS, seed, shard) for shard in range(rounds.shards)]
    days = zip(trails.users.tolist(), trails.weekends.tolist(), np.split(trails.pois, trails.starts[1:-1]), strict=True)
    pending_visit_count = trained_visit_count = 0
    for index, (user, weekend, pois) in enumerate(days, 1):
        history = b"".join(encode_visit(poi, 0, 0) for poi in pois.tolist())
        learners[user % rounds.shards].add_trails([TrainingTrail(index, user, weekend, history, [], [])])
        pending_visit_count += len(pois)
        if pending_visit_count >= rounds.compute_round_size(trained_visit_count) or index == len(trails):
            model = merge_updates(model, [(learner.train_round(), 1) for learner in learners], rounds.merge_rule)
            pending_visit_count, trained_visit_count = 0, trained_visit_count + pending_visit_count
            for learner in learners:
                learner.load_model(model)
    return model


def build_methods(path: Path, pois: list[str]) -> dict[str, Callable[[int], np.ndarray]]:
    """For each row of the table, the POIs' vectors from a seed."""
    trails = build_trails(read_visits([path], InputSettings()))

    def wrap_trailcast(train: Callable[[int], Weights]) -> Callable[[int], np.ndarray]:
        return lambda seed: get_poi_vectors(train(seed), hash_ids(pois), DEFAULTS, seed)

    def wrap_gensim(method: str) -> Callable[[int], np.ndarray]:
        return lambda seed: embedding_gensim.train_vectors(method, path, seed)[[f"p{poi}" for poi in pois]]

    forms = {form: EmbeddingSettings(trail_form=form) for form in ("poi-user", "poi-week", "poi")}
    return {
        "Central": wrap_trailcast(partial(train_embeddings, trails, DEFAULTS)),
        "Central, 2 threads": wrap_trailcast(partial(train_embeddings, trails, DEFAULTS, threads=2)),
        "Streamed, 2 shards": wrap_trailcast(partial(train_streamed, trails)),
        "20 shards": wrap_trailcast(partial(train_embeddings, trails, DEFAULTS, shards=20)),
        "20 shards, Eq. 5": wrap_trailcast(partial(train_embeddings, trails, DEFAULTS, shards=20, rule="average")),
        **{
            f"Form {form}": wrap_trailcast(partial(train_embeddings, trails, settings))
            for form, settings in forms.items()
        },
        "gensim": wrap_gensim("trails"),
        "DeepWalk": wrap_gensim("deepwalk"),
        "Untrained": wrap_trailcast(lambda _: Weights()),
    }


def plot_scores(name: str, micro: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    colours = ["#999999" if label in ("gensim", "DeepWalk", "Untrained") else "#2b6cb0" for label in micro]
    axes.barh(list(micro), [s.mean() for s in micro.values()], xerr=[s.std() for s in micro.values()], color=colours)
    axes.invert_yaxis()
    axes.set_xlabel(f"Category micro-F1, {name}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = create_city_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--plot", type=Path, metavar="FILE")
    args = parser.parse_args()
    with open_city_file(args) as (name, path), threadpool_limits(1):
        pois, labels = read_labels(path)
        print(f"| {name}, {args.seeds} seeds | Micro-F1 | Macro-F1 |\n|---|---|---|")
        micro = {}
        for label, vectors in build_methods(path, pois).items():
            micro[label], macro = np.array([compute_f1(vectors(seed), labels) for seed in range(args.seeds)]).T
            print(
                f"| {label} | {micro[label].mean():.3f} ± {micro[label].std():.3f} | {macro.mean():.3f} |", flush=True
            )
    if args.plot:
        plot_scores(name, micro, args.plot)


if __name__ == "__main__":
    main()
