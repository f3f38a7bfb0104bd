"""The rules that decide which visitor counts and weight changes may leave a site."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trailcast.fed_agg.federation.agreement import WEEK_TABLES, Agreement
from trailcast.fed_agg.federation.encoding import MAX_ROW_NORM, Contribution
from trailcast.fed_agg.federation.site_state import SiteState
from trailcast.fed_agg.merge import intersect_weights
from trailcast.fed_agg.messages import Model, UpdateOutcome
from trailcast.fed_agg.validation import MAX_WEIGHT_CHANGE, find_weights_error
from trailcast.learners.catalog.arrays import find_poi_rows
from trailcast.learners.catalog.catalog import Catalog
from trailcast.learners.catalog.visibility import VisibilityRule
from trailcast.learners.core.weights import Weights

MAX_DENSE_RMS = 0.5
"""The largest root mean square, over all dense weights, of a valid change."""
_VETO_RULES = (VisibilityRule.HIDDEN, VisibilityRule.DECLARED_PRIVATE, VisibilityRule.PRIVATE_CATEGORY)


class Disclosure(NamedTuple):
    """A site's contribution, its state once that is spent, and the reason if its change was replaced by zeros."""

    contribution: Contribution
    spent_state: SiteState
    error: UpdateOutcome | None


def count_visitors(catalog: Catalog, poi_keys: np.ndarray) -> np.ndarray:
    """Return the number of the site's own visitors of each POI."""
    rows = find_poi_rows(catalog.arrays, poi_keys)
    return np.where(rows >= 0, catalog.arrays.pois["visitor_count"][rows], 0).astype(np.int32)


def prepare_disclosure(
    state: SiteState,
    model: Model,
    catalog: Catalog,
    agreement: Agreement,
    directory_size: int,
    public_indices: np.ndarray,
    has_single_peer: bool,
) -> Disclosure:
    """Select the visitors that are not yet reported, and the unsent changes of the POIs at `public_indices`.

    A site reports fewer visitors of a POI than make it public. If it `has_single_peer`, who can subtract its own input
    from any sum, it instead reports nothing of a POI until its own visitors make it public.
    """
    poi_keys, threshold = agreement.poi_keys[:directory_size], agreement.min_visitor_count
    visitor_counts = count_visitors(catalog, poi_keys)
    is_allowed = ~agreement.is_private[:directory_size] & ~catalog.get_rule_mask(poi_keys, _VETO_RULES)
    if has_single_peer:
        is_allowed &= visitor_counts >= threshold
        reportable_counts = np.full(directory_size, threshold)
    else:
        later_counts = visitor_counts - _resize_counts(state.initial_counts, directory_size)
        reportable_counts = np.minimum(later_counts, max(threshold - 1, 1))
    reported_counts = _resize_counts(state.reported_counts, directory_size)
    increments = np.maximum(reportable_counts * is_allowed - reported_counts, 0).astype(np.int32)

    shared_weights = agreement.select_shared_weights(model.weights, public_indices[is_allowed[public_indices]])
    change = state.compute_unsent_change(shared_weights)
    visit_count = max(model.header.visit_count - state.header.visit_count, 0)
    if error := screen_change(change, state.synchronized_weights, agreement.model_config):
        change = Weights()  # The visits still count, or the hub would lengthen its rounds and enlarge every change.
    spent_state = state.mark_synchronized(shared_weights).update_header(visit_count=model.header.visit_count)
    spent_state = replace(spent_state, reported_counts=reported_counts + increments)
    return Disclosure(Contribution(change, visit_count, increments), spent_state, error)


def screen_change(change: Weights, synchronized_weights: Weights, model_config: dict[str, str]) -> UpdateOutcome | None:
    """Return the reason why `change` must not be sent, or None if it is valid.

    A row that was never synchronized holds all of the site's training so far, so it is only clipped, not screened.
    The same applies to the two week tokens, which every trail moves.
    """
    if error := find_weights_error(change, model_config, Weights(), MAX_WEIGHT_CHANGE):
        return error
    dense_square_sum = sum(np.square(array).sum() for array in change.dense.values())
    is_too_large = dense_square_sum > MAX_DENSE_RMS**2 * sum(array.size for array in change.dense.values())
    for name, (_, values) in intersect_weights(change, synchronized_weights).tables.items():
        is_too_large |= name not in WEEK_TABLES and np.square(values).sum() > MAX_ROW_NORM**2 * len(values)
    return UpdateOutcome.TOO_LARGE if is_too_large else None


def _resize_counts(counts: np.ndarray, size: int) -> np.ndarray:
    """Return `counts` with zeros for the POIs that have been appended to the directory."""
    return np.pad(counts[:size], (0, max(size - len(counts), 0)))
