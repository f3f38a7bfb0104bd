"""Candidate evaluation: collects the shards' results and tests whether a candidate is worse than the served model."""

import math
from collections.abc import Collection

from trailcast.fed_agg.messages import EvaluationResult, Model

RELATIVE_LOSS_TOLERANCE = 0.02
"""The fraction of the served model's mean loss by which a candidate's may be higher."""
STANDARD_ERROR_MULTIPLIER = 3.0
"""Standard errors of the paired loss difference that are allowed in addition to the tolerance."""


class CandidateEvaluation:
    """Collects one result per sender for `candidate`. `deadline` is the time, in seconds, to stop waiting for all."""

    def __init__(self, candidate: Model, deadline: float) -> None:
        self.candidate = candidate
        self.deadline = deadline
        self._evaluators = {sender for sender, state in candidate.header.sender_states.items() if state.is_evaluator}
        self._results: dict[str, EvaluationResult] = {}

    @property
    def results(self) -> list[EvaluationResult]:
        return list(self._results.values())

    def add_result(self, result: EvaluationResult) -> None:
        """Record `result`, unless it is for another candidate."""
        if result.candidate_version == self.candidate.version:
            self._results[result.sender] = result

    def is_complete(self, now: float) -> bool:
        """Return whether all evaluators have reported, or the deadline has passed and at least one sender has."""
        return self._evaluators <= self._results.keys() or (bool(self._results) and now >= self.deadline)


def compute_served_loss(results: Collection[EvaluationResult]) -> float | None:
    """Return the served model's mean loss per example, or None if there are no examples."""
    example_count = sum(result.example_count for result in results)
    return sum(result.served_loss_sum for result in results) / example_count if example_count else None


def is_significantly_worse(results: Collection[EvaluationResult]) -> bool:
    """Return whether the candidate's loss exceeds the served model's in a one-sided paired test."""
    example_count = sum(result.example_count for result in results)
    if not example_count:
        return False
    mean_difference = sum(result.loss_difference_sum for result in results) / example_count
    mean_square = sum(result.squared_loss_difference_sum for result in results) / example_count
    variance = max(mean_square - mean_difference * mean_difference, 0)
    tolerance = RELATIVE_LOSS_TOLERANCE * sum(result.served_loss_sum for result in results) / example_count
    # The comparison is negated so that a NaN loss counts as worse.
    return not mean_difference <= tolerance + STANDARD_ERROR_MULTIPLIER * math.sqrt(variance / example_count)
