"""The rules that decide whether a POI may be shown to users who have not visited it."""

from enum import StrEnum

import numpy as np

from trailcast.learners.catalog.columns import AUTO_VISIBILITY, PUBLIC_VISIBILITY
from trailcast.learners.kernels.jit import compile_kernel_without_refcount

UNCATEGORIZED_VISITOR_FACTOR = 4
FEDERATED_POIS = "federation.public_pois"
"""The overwrite table of a model whose keys are the POIs that have enough visitors across all sites."""


class VisibilityRule(StrEnum):
    """The rule that decided a POI's visibility. The values are part of the HTTP API."""

    HIDDEN = "hidden"
    DECLARED_PRIVATE = "declared_private"
    DECLARED_PUBLIC = "declared_public"
    PRIVATE_CATEGORY = "private_category"
    FEDERATED = "federated"
    TOO_FEW_VISITORS = "too_few_visitors"
    UNCATEGORIZED = "uncategorized"
    ENOUGH_VISITORS = "enough_visitors"

    @property
    def is_public(self) -> bool:
        return self in PUBLIC_RULES


PUBLIC_RULES = frozenset((VisibilityRule.DECLARED_PUBLIC, VisibilityRule.FEDERATED, VisibilityRule.ENOUGH_VISITORS))
RULES_BY_CODE = (None, *VisibilityRule)
"""Kernels identify a rule by its index here. The code 0 means that the POI is unknown."""
(
    HIDDEN_CODE,
    _DECLARED_PRIVATE_CODE,
    _DECLARED_PUBLIC_CODE,
    _PRIVATE_CATEGORY_CODE,
    _FEDERATED_CODE,
    _TOO_FEW_VISITORS_CODE,
    _UNCATEGORIZED_CODE,
    _ENOUGH_VISITORS_CODE,
) = range(1, len(RULES_BY_CODE))
PUBLIC_CODES = tuple(sorted(map(RULES_BY_CODE.index, PUBLIC_RULES)))


@compile_kernel_without_refcount
def decide_visibility(
    summary: np.void, visitor_count: float, min_visitor_count: int, is_private: bool, is_federated: bool
) -> int:
    """Return the code of the first rule that applies.

    `is_private` means that the operator, or a tenth of the visitors, gave the POI a private category.
    """
    if summary["is_hidden"] or summary["is_merged"]:
        return HIDDEN_CODE
    if summary["visibility"] != AUTO_VISIBILITY:
        return _DECLARED_PUBLIC_CODE if summary["visibility"] == PUBLIC_VISIBILITY else _DECLARED_PRIVATE_CODE
    if is_private:
        return _PRIVATE_CATEGORY_CODE
    if visitor_count >= min_visitor_count * (1 if summary["is_categorized"] else UNCATEGORIZED_VISITOR_FACTOR):
        return _ENOUGH_VISITORS_CODE
    if is_federated:
        return _FEDERATED_CODE
    return _TOO_FEW_VISITORS_CODE if visitor_count < min_visitor_count else _UNCATEGORIZED_CODE


@compile_kernel_without_refcount
def may_identify_visitor(summary: np.void, has_declared_category: bool, is_private: bool) -> bool:
    """Return whether the `poi` events of this POI may describe a home, and must be erased with its last visitor."""
    if summary["visibility"] == PUBLIC_VISIBILITY or summary["is_merged"]:
        return False
    return summary["visibility"] != AUTO_VISIBILITY or not has_declared_category or is_private
