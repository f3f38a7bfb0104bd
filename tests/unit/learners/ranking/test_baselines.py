from collections import Counter, defaultdict
from fractions import Fraction

import numpy as np
import pytest

from trailcast.learners.ranking.frequency_baseline import UNRANKED, compute_frequency_ranks
from trailcast.learners.ranking.history import RESOLVED_VISIT_DTYPE
from trailcast.learners.ranking.replay_baselines import compute_baseline_ranks


def find_rank(poi, scores):
    """Rank by descending score. Ties keep the order of `scores`."""
    ranking = sorted(scores, key=lambda key: -scores[key])
    return ranking.index(poi) + 1 if poi in ranking else UNRANKED


@pytest.mark.parametrize("seed", range(3))
def test_baseline_ranks_match_sorted_counts(seed):
    users, pois = np.random.default_rng(seed).integers([[8], [15]], size=(2, 300))
    histories, transitions, origins, expected = defaultdict(list), defaultdict(Counter), [], []
    visits, visit_starts = np.zeros(len(users) ** 2, RESOLVED_VISIT_DTYPE), [0]
    for user, poi in zip(users.tolist(), pois.tolist(), strict=True):
        history = histories[user]
        origins.append(history[-1] + 1 if history else 0)
        counts, successors = Counter(reversed(history)), transitions[origins[-1]] if history else Counter()
        scores = {key: Fraction(count, len(history)) for key, count in counts.items()}
        for key, count in successors.items():
            scores[key] = scores.get(key, 0) + Fraction(count, successors.total())
        expected.append([find_rank(poi, counts), find_rank(poi, scores)])
        successors[poi] += 1
        history.append(poi)
        visit_starts.append(visit_starts[-1] + len(history))
        distinct_pois = list(dict.fromkeys(history))
        visits["user_poi_index"][visit_starts[-2] : visit_starts[-1]] = list(map(distinct_pois.index, history))
    assert compute_baseline_ranks(users, pois, np.array(origins)).T.tolist() == expected
    assert compute_frequency_ranks(visits, np.array(visit_starts)).tolist() == [rank for rank, _ in expected]
