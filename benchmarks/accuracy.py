"""Accuracy of next visits, cold starts, discovery and predicted times. All tables of a city share its replays."""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.accuracy_targets import APP_CITIES, DEPTH, PUBLISHED_SPLITS, QUANTILE_LEVELS
from benchmarks.accuracy_trials import COLD_START_ROW_COUNT, DISCOVERY_CITIES, Trial, TrialCache
from benchmarks.markdown import print_table
from trailcast.learners.settings import ModelComponent
from trailcast.stream.evaluation.ranking_metrics import estimate_mean

Table = Iterator[list[str]]
METRICS = ["Acc@1", "Acc@5", "Acc@10", "MRR"]
RANKING_CITIES = (*PUBLISHED_SPLITS, *DISCOVERY_CITIES)
ALL_CITIES = (*RANKING_CITIES, "studentlife", "calgary")
EMBEDDING_MODELS: tuple[ModelComponent, ...] = ("revamp", "location-trails")


def compute_metrics(ranks: np.ndarray) -> np.ndarray:
    """Return each of `METRICS` for each rank, in a new last axis."""
    return np.stack([ranks <= 1, ranks <= 5, ranks <= 10, (ranks <= DEPTH) / ranks], axis=-1)


def format_metrics(ranks: list[np.ndarray], users: np.ndarray | None = None) -> list[str]:
    """Return `METRICS` as means over the runs `ranks`. With `users`, add half the width of their 95% intervals."""
    columns = compute_metrics(np.array(ranks)).mean(0).T
    margins = ["" if users is None else f" ±{np.ptp(estimate_mean(values, users)[1]) / 2:.3f}" for values in columns]
    return [f"{values.mean():.3f}{margin}" for values, margin in zip(columns, margins, strict=True)]


def select_cities(candidates: tuple[str, ...], cities: list[str]) -> list[str]:
    return [city for city in candidates if city in cities]


def build_ranking_rows(cache: TrialCache, city: str, baseline_name: str, column_prefix: str = "") -> Table:
    runs = cache.load_runs(Trial(city))
    users, ranks = runs[0][f"{column_prefix}user"], [run[f"{column_prefix}rank"] for run in runs]
    yield [f"`{city}`", f"{len(users):,}", *format_metrics(ranks, users)]
    yield [f"`{city}`, {baseline_name}", "", *format_metrics([runs[0][f"{column_prefix}baseline rank"]])]


def build_next_visit_table(cache: TrialCache, cities: list[str]) -> Table:
    yield ["Next visit", "Targets", *METRICS]
    for city in select_cities(RANKING_CITIES, cities):
        yield from build_ranking_rows(cache, city, "visit counter")


def build_categories_table(cache: TrialCache, cities: list[str]) -> Table:
    yield ["City", "POI category", "Most frequent", "App category", "Most frequent", "Calibration error"]
    for city in select_cities((*DISCOVERY_CITIES, "studentlife"), cities):
        runs, cells, errors = cache.load_runs(Trial(city)), [], []
        for field in ("poi_categories", "app_categories"):
            hits = np.concatenate([run[field] for run in runs])
            cells += [f"{mean:.3f}" for mean in hits.mean(0)] if len(hits) else ["", ""]
        for run in runs:
            gaps = np.bincount((run["confidence"] * 10).astype(int), run["confidence"] - (run["rank"] == 1))
            errors.append(np.abs(gaps).sum() / len(run["rank"]))
        yield [f"`{city}`", *cells, f"{np.mean(errors):.3f}"]


def build_sampled_table(cache: TrialCache, cities: list[str]) -> Table:
    yield ["Last visit against 100 sampled POIs", "Users", *METRICS]
    for city in select_cities(DISCOVERY_CITIES, cities):
        ranks = [run["sampled rank"] for run in cache.load_runs(Trial(city))]
        yield [f"`{city}`", f"{len(ranks[0]):,}", *format_metrics(ranks)]


def build_cold_start_table(cache: TrialCache, cities: list[str]) -> Table:
    yield [f"Acc@1, first {COLD_START_ROW_COUNT:,} rows", "Visit counter", "No training", "Trailcast"]
    rows = []
    for city in cities:
        untrained = cache.load_run(Trial(city, is_cold_start=True, is_untrained=True))
        trained_ranks = np.array([run["rank"] for run in cache.load_runs(Trial(city, is_cold_start=True))])
        rows.append([np.mean(ranks == 1) for ranks in (untrained["baseline rank"], untrained["rank"], trained_ranks)])
        yield [f"`{city}`", *(f"{value:.3f}" for value in rows[-1])]
    yield ["Mean", *(f"{value:.3f}" for value in np.mean(rows, axis=0))]


def build_discovery_table(cache: TrialCache, cities: list[str]) -> Table:
    yield ["First visits to public POIs", "Targets", *METRICS]
    for city in select_cities(DISCOVERY_CITIES, cities):
        yield from build_ranking_rows(cache, city, "nearby and popular", "discovery ")


def build_times_table(cache: TrialCache, cities: list[str]) -> Table:
    yield ["Time", "Targets", "Loss", "User's own", "Reduction", "Coverage", "User's own"]
    for city in select_cities((*DISCOVERY_CITIES, "studentlife"), cities):
        for name in ("next visit", "departure"):
            errors = np.array([run[name] for run in cache.load_runs(Trial(city))])
            if errors.size:
                loss, own_loss = np.maximum(QUANTILE_LEVELS * errors, (QUANTILE_LEVELS - 1) * errors).mean((0, 1, 3))
                coverages = ((errors[..., 0] >= 0) & (errors[..., -1] <= 0)).mean((0, 1))
                percentages = [f"{value:.1%}" for value in (1 - loss / own_loss, *coverages)]
                yield [f"`{city}`, {name}", f"{errors.shape[1]:,}", f"{loss:.3f}", f"{own_loss:.3f}", *percentages]


def build_ablation_table(cache: TrialCache, cities: list[str]) -> Table:
    yield ["Acc@10", "Without REVAMP and LocationTrails", "With", "Paired gain"]
    for city in select_cities(DISCOVERY_CITIES, cities):
        variants = [cache.load_runs(Trial(city, ablate=parts)) for parts in (EMBEDDING_MODELS, ())]
        for label, prefix in (("discovery", "discovery "), ("next visit", "")):
            ablated_hits, hits = np.mean([[run[f"{prefix}rank"] <= 10 for run in runs] for runs in variants], axis=1)
            gain, (low, high) = estimate_mean(hits - ablated_hits, variants[0][0][f"{prefix}user"], lower_bound=-1)
            means = f"{ablated_hits.mean():.3f}", f"{hits.mean():.3f}"
            yield [f"`{city}`, {label}", *means, f"{gain:+.3f} [{low:+.3f}, {high:+.3f}]"]


def build_known_time_table(cache: TrialCache, cities: list[str]) -> Table:
    yield ["Next visit, with its time given", *METRICS]
    for city in select_cities(PUBLISHED_SPLITS, cities):
        runs = cache.load_runs(Trial(city, known_time=True))
        yield [f"`{city}`", *format_metrics([run["rank"] for run in runs], runs[0]["user"])]


def build_simulated_apps_table(cache: TrialCache, _cities: list[str]) -> Table:
    yield ["Simulated city", *METRICS]
    for city in APP_CITIES:
        yield [f"`{city}`", *format_metrics([run["rank"] for run in cache.load_runs(Trial(city))])]


DEFAULT_TABLES = {
    "next-visit": build_next_visit_table,
    "categories": build_categories_table,
    "sampled": build_sampled_table,
    "cold-start": build_cold_start_table,
    "discovery": build_discovery_table,
    "times": build_times_table,
}
TABLES: dict[str, Callable[[TrialCache, list[str]], Table]] = {
    **DEFAULT_TABLES,
    "ablation": build_ablation_table,
    "known-time": build_known_time_table,
    "simulated-apps": build_simulated_apps_table,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="directory with the cities' files; without it one is simulated")
    parser.add_argument("--out", type=Path, required=True, help="directory for each replay's results")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(DEFAULT_TABLES))
    parser.add_argument("--cities", nargs="+", choices=ALL_CITIES, default=list(ALL_CITIES))
    parser.add_argument("--seeds", type=int, default=3, help="number of seeds to average")
    args = parser.parse_args()
    if args.data is None:
        print("Without --data, a simulated city replaces `nyc`, and the other cities are omitted.\n")
    for name in args.tables:
        print_table(TABLES[name](TrialCache(args.data, args.out, args.seeds), args.cities if args.data else ["nyc"]))


if __name__ == "__main__":
    main()
