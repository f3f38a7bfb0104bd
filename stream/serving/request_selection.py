"""Selects the prediction requests of a fetch that are worth ranking. A later recommendation replaces an earlier one."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from trailcast.stream.state.effects import PredictionRequest


def select_latest_requests(requests: Sequence[PredictionRequest], max_per_user: int) -> tuple[PredictionRequest, ...]:
    """Return the last `max_per_user` requests of each user, in order.

    A request that only adds app categories or a departure to the visit of the user's previous request is combined with
    that one, so that the visit gets one recommendation, which includes them.
    """
    selected: list[PredictionRequest] = []
    last_indices: dict[str, int] = {}
    for request in requests:
        index = None if request.visit else last_indices.get(request.user)
        if index is not None and _is_same_history(earlier := selected[index], request):
            selected[index] = msgspec.structs.replace(
                request, previous_history=earlier.previous_history, visit=earlier.visit
            )
        else:
            last_indices[request.user] = len(selected)
            selected.append(request)
    if len(selected) - len(last_indices) < max_per_user:
        return tuple(selected)
    remaining_counts, latest = Counter(request.user for request in selected), []
    for request in selected:
        remaining_counts[request.user] -= 1
        if remaining_counts[request.user] < max_per_user:
            latest.append(request)
    return tuple(latest)


def _is_same_history(earlier: PredictionRequest, later: PredictionRequest) -> bool:
    return earlier.latest_visit.id == later.latest_visit.id and len(earlier.history) == len(later.history)
