"""Norm clipping: limits each update relative to the latest updates of the other senders.

This protects the model from a faulty shard or site, not from a malicious one that stays within the limits.
"""

from statistics import median
from typing import NamedTuple, TypeVar

import numpy as np

from trailcast.fed_agg.messages import Update, UpdateNorms
from trailcast.learners.core.weights import Rows, Weights

T = TypeVar("T")

CLIP_FACTOR = 2.0
"""A norm or a visit count is clipped at this multiple of the other senders' median."""
REJECTION_FACTOR = 10.0
"""An update is rejected if its typical norm exceeds this multiple of the other senders' median."""
_MIN_PEERS_FOR_REJECTION = 2
"""With only one other sender, either of the two may be the faulty one."""

# Prefixes of the stored keys of `UpdateNorms.norms`.
_DENSE_NORM = "dense/"
_RMS_ROW_NORM = "typical/"
_MAX_ROW_NORM = "largest/"


class ClippedUpdate(NamedTuple):
    """An update's clipped weights, and the capped visit count that weights it in the merge."""

    weights: Weights
    visit_count: int


def clip_updates(
    updates: dict[str, Update], previous_norms: dict[str, UpdateNorms], round_visits: int
) -> dict[str, ClippedUpdate]:
    """Clip one round's updates. Senders whose updates exceed the rejection threshold are omitted from the result.

    Args:
        updates: Validated updates by sender.
        previous_norms: Norms of each sender's last merged update. They represent senders absent from this round.
        round_visits: The visit count of a full round, which any update may report.
    """
    reported_counts = {sender: norms.visit_count for sender, norms in previous_norms.items()}
    reported_counts |= {sender: update.header.visit_count for sender, update in updates.items()}
    latest_norms = dict(previous_norms)
    for sender, update in updates.items():
        peer_median = median(_list_peer_values(reported_counts, sender) or [0])
        visit_count = min(reported_counts[sender], max(round_visits, round(CLIP_FACTOR * peer_median)))
        latest_norms[sender] = compute_norms(update.weights, visit_count)

    clipped_updates = {}
    for sender, update in updates.items():
        own_norms, peer_norms = latest_norms[sender], _list_peer_values(latest_norms, sender)
        limits = _compute_norm_limits(own_norms, peer_norms, previous_norms.get(sender))
        if len(peer_norms) < _MIN_PEERS_FOR_REJECTION or not _exceeds_rejection_threshold(own_norms, limits):
            weights = _clip_weights(update.weights, own_norms, limits)
            clipped_updates[sender] = ClippedUpdate(weights=weights, visit_count=own_norms.visit_count)
    return clipped_updates


def compute_norms(weights: Weights, visit_count: int) -> UpdateNorms:
    """Compute each dense array's norm and each table's RMS and maximum row norm, to three significant digits.

    Tables are measured per row, because senders update different numbers of rows. Zero norms are omitted.
    """
    norms = {_DENSE_NORM + name: np.linalg.norm(array) for name, array in weights.dense.items()}
    for name, rows in weights.tables.items():
        if len(row_norms := _compute_row_norms(rows.values)):
            norms[_RMS_ROW_NORM + name] = np.sqrt(np.square(row_norms).mean())
            norms[_MAX_ROW_NORM + name] = row_norms.max()
    rounded_norms = {name: float(f"{norm:.3g}") for name, norm in norms.items() if norm}
    return UpdateNorms(visit_count=visit_count, norms=rounded_norms)


def _compute_norm_limits(
    own_norms: UpdateNorms, peer_norms: list[UpdateNorms], own_previous_norms: UpdateNorms | None
) -> dict[str, float]:
    """Return the limit for each norm that at least one peer also has.

    A limit is never below the sender's last merged norm, so a peer whose updates shrink does not shrink others'.
    """
    limits = {}
    for name in own_norms.norms:
        if expected := [
            peer.extrapolate_norm(name, own_norms.visit_count) for peer in peer_norms if name in peer.norms
        ]:
            lower_bound = own_previous_norms.norms.get(name, 0) if own_previous_norms else 0
            limits[name] = max(CLIP_FACTOR * median(expected), lower_bound)
    return limits


def _exceeds_rejection_threshold(own_norms: UpdateNorms, limits: dict[str, float]) -> bool:
    ratios = [CLIP_FACTOR * own_norms.norms[name] / limit for name, limit in limits.items()]
    return bool(ratios) and median(ratios) > REJECTION_FACTOR


def _clip_weights(weights: Weights, own_norms: UpdateNorms, limits: dict[str, float]) -> Weights:
    def clip_array(array: np.ndarray, norm_name: str) -> np.ndarray:
        return _scale_to_limit(array, own_norms.norms.get(norm_name, 0), limits.get(norm_name))

    dense = {name: clip_array(array, _DENSE_NORM + name) for name, array in weights.dense.items()}
    tables = {}
    for name, rows in weights.tables.items():
        values = clip_array(rows.values, _RMS_ROW_NORM + name)
        values = _scale_to_limit(values, _compute_row_norms(values), limits.get(_MAX_ROW_NORM + name))
        tables[name] = Rows(rows.keys, values)
    return Weights(dense=dense, tables=tables, overwrite_tables=weights.overwrite_tables)


def _scale_to_limit(array: np.ndarray, norms: np.ndarray | float, limit: float | None) -> np.ndarray:
    """Scale down the whole array (for one norm) or individual rows (for one norm per row) to at most `limit`."""
    if limit is None or np.max(norms) <= limit:
        return array
    return np.asarray((array.T * (limit / np.maximum(norms, limit))).T, np.float32)


def _compute_row_norms(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", values, values))


def _list_peer_values(values_by_sender: dict[str, T], sender: str) -> list[T]:
    return [value for peer, value in values_by_sender.items() if peer != sender]
