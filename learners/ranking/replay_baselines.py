"""The ranks that two count-based baselines give each visit of a log, from the visits before it."""

import numpy as np

from trailcast.learners.kernels.jit import compile_kernel
from trailcast.learners.ranking.frequency_baseline import UNRANKED

_COUNT, _ORDER = 0, 1  # The columns of a sort key: a count or score, and a value that breaks ties.


def _index_pairs(groups: np.ndarray, pois: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the index of each (group, POI) among the distinct pairs, their POIs, and each group's first pair."""
    pairs, pair_indices = np.unique(groups << 32 | pois, return_inverse=True)
    return pair_indices, pairs & (2**32 - 1), np.searchsorted(pairs >> 32, np.arange(groups.max() + 2))


def compute_baseline_ranks(users: np.ndarray, pois: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """Return the 1-based ranks `[(frequency, Markov), visit]`. All three parameters are int64 indices for each visit.

    The frequency baseline ranks the user's POIs by visit count. The Markov baseline adds, to the user's visit
    frequencies, all users' transition probabilities from the origin. Ties put the user's POIs first, latest first,
    then the others in the order of their first transition. A POI with no score is `UNRANKED`.

    `origins` holds 1 + the POI of the user's previous visit, or 0 for a visit that is not ranked and no transition.

    >>> compute_baseline_ranks(np.array([0, 0, 0, 1, 1]), np.array([0, 1, 0, 0, 1]), np.array([0, 1, 2, 0, 1])).tolist()
    [[10000, 10000, 2, 10000, 10000], [10000, 10000, 2, 10000, 2]]
    """
    if not len(users):
        return np.zeros((2, 0), np.int64)
    return rank_visits(users, origins, _index_pairs(users, pois), _index_pairs(origins, pois), int(pois.max()) + 1)


@compile_kernel
def rank_visits(
    users: np.ndarray,
    origins: np.ndarray,
    own_pairs: tuple[np.ndarray, np.ndarray, np.ndarray],
    transition_pairs: tuple[np.ndarray, np.ndarray, np.ndarray],
    poi_count: int,
) -> np.ndarray:
    """Implement `compute_baseline_ranks`, given the two results of `_index_pairs`."""
    (own_indices, own_pois, own_starts), (link_indices, link_pois, link_starts) = own_pairs, transition_pairs
    own, links = np.zeros((len(own_pois), 2), np.int64), np.zeros((len(link_pois), 2), np.int64)
    scores, ranks = np.zeros((poi_count, 2), np.int64), np.zeros((2, len(users)), np.int64)
    for visit in range(len(users)):
        own_range = range(own_starts[users[visit]], own_starts[users[visit] + 1])
        link_range = range(link_starts[origins[visit]], link_starts[origins[visit] + 1] if origins[visit] else 0)
        target, visit_count, departure_count = own_indices[visit], 0, 0
        for pair in own_range:
            visit_count += own[pair, _COUNT]
            ranks[0, visit] += (own[pair, _COUNT], own[pair, _ORDER]) >= (own[target, _COUNT], own[target, _ORDER])
        # The two frequencies are multiplied by both denominators, so that scores are exact integers.
        for pair in link_range:
            departure_count += links[pair, _COUNT]
            scores[link_pois[pair], _COUNT] = links[pair, _COUNT] * visit_count
            scores[link_pois[pair], _ORDER] = links[pair, _ORDER]
        for pair in own_range:
            if own[pair, _COUNT]:
                scores[own_pois[pair], _COUNT] += own[pair, _COUNT] * max(departure_count, 1)
                scores[own_pois[pair], _ORDER] = own[pair, _ORDER]
        target_key = scores[own_pois[target], _COUNT], scores[own_pois[target], _ORDER]
        for pair_pois, pairs in ((own_pois, own_range), (link_pois, link_range)):
            for pair in pairs:
                poi = pair_pois[pair]
                ranks[1, visit] += (scores[poi, _COUNT], scores[poi, _ORDER]) >= target_key
                scores[poi, _COUNT] = 0  # A POI that is in both ranges counts once.
        ranks[0, visit] = ranks[0, visit] if origins[visit] and own[target, _COUNT] else UNRANKED
        ranks[1, visit] = ranks[1, visit] if origins[visit] and target_key[0] else UNRANKED
        own[target, _COUNT], own[target, _ORDER] = own[target, _COUNT] + 1, visit
        link = link_indices[visit]
        links[link, _ORDER] = links[link, _ORDER] if links[link, _COUNT] else -1 - visit
        links[link, _COUNT] += 1
    return ranks
