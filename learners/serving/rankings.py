"""Selects the top POIs, POI categories and app categories of a batch of queries, from the candidates' probabilities.

Each kernel fills one kind of list in `top_labels` and `top_scores`, which are the fields of a `Rankings`.
"""

from typing import NamedTuple

import numpy as np

from trailcast.learners.kernels.alignment import SIMD_WIDTH
from trailcast.learners.kernels.hash_index import allocate_hash_index, find_key_index, find_slot
from trailcast.learners.kernels.jit import compile_inline_kernel, compile_kernel, compile_kernel_without_refcount
from trailcast.learners.kernels.linalg import compute_exponentials, dot_rows
from trailcast.learners.kernels.matrix_access import load_vector, store_vector
from trailcast.learners.kernels.prefetch import prefetch_item
from trailcast.learners.kernels.simd import elementwise_min
from trailcast.learners.kernels.top_k import fill_top_k
from trailcast.learners.revamp.inference import CategoryVectors
from trailcast.learners.revamp.parameters import APP_BIAS
from trailcast.learners.serving.model_features import CATEGORIES_OFFSET

POIS, POI_CATEGORIES, APP_CATEGORIES, LIST_COUNT = range(4)
_PREFETCH_DISTANCE = 16
_APP_PRIOR_VISIT_COUNT = 4.0  # REVAMP's app head has the weight of this many visits of the user to a POI.


class Rankings(NamedTuple):
    """Three lists for each query, by descending probability: `POIS`, `POI_CATEGORIES` and `APP_CATEGORIES`.

    Attributes:
        labels: `[list, query, rank]`: a catalog row or a vocabulary index, or -1 after the end of the list.
        scores: The probability of each label, or 0.
    """

    labels: np.ndarray
    scores: np.ndarray


def allocate_rankings(query_count: int, top_k: int) -> Rankings:
    """Return empty lists."""
    shape = LIST_COUNT, query_count, top_k
    return Rankings(np.full(shape, -1, np.int64), np.zeros(shape, np.float32))


@compile_kernel_without_refcount
def _select_categories(scores: np.ndarray, is_visible: np.ndarray, labels: np.ndarray, top_scores: np.ndarray) -> None:
    """Write the best visible vocabulary indices to `labels`, and their `scores`, which are overwritten.

    A visit can have several categories. If their probabilities sum to more than 1, they are scaled to sum to 1.
    """
    scores[0] = total = np.float32(0)
    for index in range(len(scores)):
        total += scores[index]
        scores[index] *= np.float32(is_visible[index])
    for rank in range(fill_top_k(scores, labels)):
        top_scores[rank] = min(scores[labels[rank]] / max(total, np.float32(1)), np.float32(1))


@compile_kernel_without_refcount
def select_pois(
    rows: np.ndarray, starts: np.ndarray, scores: np.ndarray, top_labels: np.ndarray, top_scores: np.ndarray
) -> None:
    """Fill the lists of POIs with the `rows` that have the highest positive `scores`, capped at 1 for rounding.

    Query `i` has the entries from `starts[i]` to `starts[i + 1]`, of which the last represents all other POIs.
    """
    for query in range(len(starts) - 1):
        start, labels = starts[query], top_labels[POIS, query]
        for rank in range(fill_top_k(scores[start : starts[query + 1] - 1], labels)):
            top_scores[POIS, query, rank] = min(scores[start + labels[rank]], np.float32(1))
            labels[rank] = rows[start + labels[rank]]


@compile_kernel_without_refcount
def select_poi_categories(
    pois: np.ndarray,
    rows: np.ndarray,
    starts: np.ndarray,
    probabilities: np.ndarray,
    category_probabilities: np.ndarray,
    is_visible: np.ndarray,
    top_labels: np.ndarray,
    top_scores: np.ndarray,
) -> None:
    """Fill the lists of POI categories. `is_visible` is indexed by query and vocabulary index.

    Each candidate adds its probability to its categories. That of all other POIs is distributed by REVAMP's
    `category_probabilities`, which are overwritten.
    """
    for query in range(len(starts) - 1):
        scores, other = category_probabilities[query, : is_visible.shape[1]], starts[query + 1] - 1
        other_probability = probabilities[other]
        for index in range(len(scores)):
            scores[index] *= other_probability
        for candidate in range(starts[query], other):
            categories = pois[rows[candidate]].categories
            prefetch_item(pois, rows[min(candidate + _PREFETCH_DISTANCE, len(rows) - 1)], CATEGORIES_OFFSET)
            for category in categories:
                if category:
                    scores[category] += probabilities[candidate]
        _select_categories(
            scores, is_visible[query], top_labels[POI_CATEGORIES, query], top_scores[POI_CATEGORIES, query]
        )


@compile_inline_kernel
def _add_own_app_scores(
    apps: CategoryVectors,
    visits: np.ndarray,
    rows: np.ndarray,
    probabilities: np.ndarray,
    scratch: tuple[np.ndarray, np.ndarray, np.ndarray],
    scores: np.ndarray,
    is_visible: np.ndarray,
) -> float:
    """Add the user's app usage at each candidate to `scores`, and return the probability that is left for the prior."""
    hash_index, candidates, weights = scratch
    for candidate in range(len(rows)):
        hash_index[find_slot(hash_index, rows, rows[candidate])] = candidate
        weights[candidate] = _APP_PRIOR_VISIT_COUNT
    for index in range(len(visits)):
        candidate = find_key_index(hash_index, rows, np.int64(visits[index].row))
        candidates[index] = candidate = candidate if candidate >= 0 else len(rows)
        weights[candidate] += np.float32(visits[index].apps[0] != 0)
    prior_weight, weights[len(rows)] = probabilities[len(rows)], 0
    for candidate in range(len(rows)):
        weights[candidate] = probabilities[candidate] / weights[candidate]
        prior_weight += weights[candidate] * np.float32(_APP_PRIOR_VISIT_COUNT)
    for index in range(len(visits)):
        for app_key in visits[index].apps:
            if app_key:
                app = max(find_key_index(apps.hash_index, apps.keys, np.int64(app_key)), 0)
                is_visible[app] = True
                scores[app] += weights[candidates[index]]
    for slot in range(len(hash_index)):
        hash_index[slot] = -1
    return prior_weight


@compile_kernel
def select_app_categories(
    apps: CategoryVectors,
    is_public: np.ndarray,
    user_counts: np.ndarray,
    states: np.ndarray,
    visits: np.ndarray,
    visit_starts: np.ndarray,
    rows: np.ndarray,
    starts: np.ndarray,
    probabilities: np.ndarray,
    top_labels: np.ndarray,
    top_scores: np.ndarray,
) -> None:
    """Fill the lists of app categories, with their probabilities given that the next visit has any.

    The user's app usage at each candidate is smoothed toward REVAMP's app head (Eq. 22). A name that is not public is
    listed only if it occurs in the user's `visits`. A user with no visits gets the public names by `user_counts`.
    """
    app_count, max_count = len(apps.keys), 0
    for query in range(len(states)):
        max_count = max(max_count, starts[query + 1] - starts[query])
    scratch = allocate_hash_index(2 * max_count), np.empty(len(visits), np.int64), np.zeros(max_count, np.float32)
    scores, is_visible = np.zeros((1, app_count + SIMD_WIDTH), np.float32), np.empty(app_count, np.bool_)
    logits = np.zeros(scores.shape, np.float32)
    for query in range(len(states)):
        user_visits, start, stop = (
            visits[visit_starts[query] : visit_starts[query + 1]],
            starts[query],
            starts[query + 1],
        )
        for app in range(app_count):
            is_visible[app], logits[0, app] = is_public[app], dot_rows(apps.outputs, app, states, query) + APP_BIAS
            scores[0, app] = user_counts[app] * (is_public[app] and not len(user_visits))
        if len(user_visits):
            prior_weight = _add_own_app_scores(
                apps, user_visits, rows[start : stop - 1], probabilities[start:stop], scratch, scores[0], is_visible
            )
            for app in range(0, app_count, SIMD_WIDTH):
                odds = compute_exponentials(elementwise_min(0 - load_vector(logits, 0, app), 60.0))
                store_vector(logits, 0, app, prior_weight / (1 + odds))
            for app in range(app_count):
                scores[0, app] += logits[0, app] * is_visible[app]
        labels = top_labels[APP_CATEGORIES, query]
        _select_categories(scores[0, :app_count], is_visible, labels, top_scores[APP_CATEGORIES, query])
