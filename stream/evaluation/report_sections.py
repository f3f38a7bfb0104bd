"""The `timing` and `discovery` sections of a replay's report. Each score is stored with the index of its visit."""

from array import array
from typing import Any

import numpy as np

from trailcast.learners.catalog.catalog import Catalog
from trailcast.learners.core.visit_records import decode_visits
from trailcast.learners.discovery.baseline import compute_rank, score_nearby_popular
from trailcast.learners.timing.evaluation import TimeScore, score_times
from trailcast.learners.timing.model import Quantiles, TimePrediction
from trailcast.stream.evaluation.ranking_metrics import MISS_RANK, SERVED_RANKER, round_metric
from trailcast.stream.schema.outputs import DurationQuantiles, Recommendation

POPULAR_RANKER = "popular"
OWN_QUANTILES_PREDICTOR = "user quantiles"


def get_time_prediction(recommendation: Recommendation) -> TimePrediction:
    return TimePrediction(_to_tuple(recommendation.next_visit_in), _to_tuple(recommendation.departure_in))


def _to_tuple(quantiles: DurationQuantiles | None) -> Quantiles | None:
    return (quantiles.p10, quantiles.p50, quantiles.p90) if quantiles else None


def _select_columns(buffer: "array[float]", value_count: int, first_visit_index: float) -> np.ndarray:
    """Return the columns of the records (visit index, values) in `buffer`, from `first_visit_index` on."""
    records = np.array(buffer).reshape(-1, 1 + value_count)
    return records[records[:, 0] >= first_visit_index, 1:].T


class TimingScores:
    """The pinball losses and coverage of the predicted times, and of the users' own quantiles."""

    def __init__(self) -> None:
        self._buffers = {target: array("d") for target in TimePrediction._fields}

    def record_outcome(self, visit_index: int, prediction: TimePrediction, history: bytes, stay_ends: bytes) -> None:
        """Score `prediction`, which was served on arrival at the second-to-last visit of `history`."""
        for target, score in score_times(prediction, history, stay_ends).items():
            self._buffers[target].extend((visit_index, *score))

    def build_section(self, first_visit_index: float) -> dict[str, Any]:
        section: dict[str, Any] = {}
        for target, buffer in self._buffers.items():
            columns = _select_columns(buffer, len(TimeScore._fields), first_visit_index)
            section[target] = {"targets": columns.shape[1]}
            if columns.size:
                means = TimeScore(*map(round_metric, columns.mean(axis=1)))
                section[target] |= {
                    SERVED_RANKER: {"loss": means.model_loss, "coverage": means.model_coverage},
                    OWN_QUANTILES_PREDICTOR: {"loss": means.baseline_loss, "coverage": means.baseline_coverage},
                }
        return section


class DiscoveryScores:
    """The ranks of first visits to POIs that were public in `catalog`, as served and among nearby popular POIs."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._buffer = array("d")

    def record_outcome(
        self, visit_index: int, user_index: int, served_pois: list[str], history: bytes, is_first_visitor: bool
    ) -> None:
        """Score the last visit of `history` if it is such a first visit. The catalog must not have counted it yet.

        `is_first_visitor` says that no visit to its POI came before it. The recommender may then have added the POI.
        """
        catalog, keys = self._catalog, decode_visits(history)["poi"]
        if keys[-1] in keys[:-1] or not catalog.get_public_mask(keys[-1:])[0]:
            return
        *visited_rows, target_row = catalog.find_rows(keys.tolist()).tolist()
        is_registered_by_visit = is_first_visitor and catalog.arrays.pois["visitor_count"][target_row] > 0
        if not visited_rows or is_registered_by_visit:
            return
        is_candidate = catalog.arrays.pois["public"].copy()
        is_candidate[visited_rows] = False
        rows, poi = np.flatnonzero(is_candidate), catalog.poi_ids.get_id(target_row)
        baseline_scores = score_nearby_popular(catalog.arrays.pois, visited_rows[-1], rows)
        served_rank = served_pois.index(poi) + 1 if poi in served_pois else MISS_RANK
        self._buffer.extend((visit_index, user_index, served_rank, compute_rank(baseline_scores, rows == target_row)))

    def get_ranks(self, first_visit_index: float) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Return the ranks by ranker, and the user index of each."""
        users, served_ranks, popular_ranks = _select_columns(self._buffer, 3, first_visit_index)
        return {SERVED_RANKER: served_ranks, POPULAR_RANKER: popular_ranks}, users
