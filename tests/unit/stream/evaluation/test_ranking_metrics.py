import numpy as np

from trailcast.stream.evaluation.ranking_metrics import compute_margin, compute_ranking_metrics


def test_repeating_each_users_visits_does_not_narrow_interval():
    ranks, users = np.random.default_rng(0).integers(1, 15, 200), np.arange(200)
    once, repeated = (compute_ranking_metrics(ranks.repeat(count), users.repeat(count)) for count in (1, 50))
    assert repeated["intervals"] == once["intervals"] and (repeated["targets"], repeated["users"]) == (10_000, 200)


def test_mrr_has_cutoffs_and_single_user_has_no_precision():
    metrics = compute_ranking_metrics(np.array([1, 16]), np.zeros(2))
    assert (metrics["mrr@10"], metrics["mrr@20"], metrics["intervals"]["acc@1"]) == (0.5, 0.5312, [0, 1])


def test_margin_is_paired_against_best_baseline():
    ranks = {"served": np.tile([1, 1, 2, 2], 25), "weak": np.full(100, 2), "strong": np.tile([1, 2, 2, 2], 25)}
    margin = compute_margin(ranks, np.arange(100) // 4, k=1)
    assert margin == {"baseline": "strong", "metric": "acc@1", "difference": 0.25, "interval": [0.25, 0.25]}
    assert compute_margin({"served": np.zeros(0), "weak": np.zeros(0)}, np.zeros(0), k=1) is None
