"""The choice among nearby POIs: the nearest, unless one that the user stays at more often is almost as near."""

from math import log1p

from trailcast.stream.stays.poi_index import PoiIndex

_PRIOR_WEIGHT = 0.25
"""The meters that a POI counts as nearer, per meter of a fix's accuracy and per unit of log(1 + stay count)."""
_MAX_ACCURACY_METERS = 50
_MAX_STAY_COUNT = 20
_MAX_COUNTED_POIS = 24


def match_pois(
    poi_index: PoiIndex, stay_counts: dict[str, int], lat: float, lon: float, accuracy: float
) -> list[tuple[float, str]]:
    """Return the nearest POIs as (distance less the user's prior, id), in ascending order.

    The prior is proportional to `accuracy`, so that a precise fix is never moved to a frequent POI next door.
    """
    matches = poi_index.find_nearest_pois(lat, lon)
    if len(matches) < 2:
        return matches
    weight = _PRIOR_WEIGHT * min(accuracy, _MAX_ACCURACY_METERS)
    return sorted([(distance - weight * log1p(stay_counts.get(poi, 0)), poi) for distance, poi in matches])


def count_stay(stay_counts: dict[str, int], poi: str) -> None:
    """Add a stay at `poi` to `stay_counts`, which keeps the most recently used POIs, oldest first."""
    stay_counts[poi] = min(stay_counts.pop(poi, 0) + 1, _MAX_STAY_COUNT)
    if len(stay_counts) > _MAX_COUNTED_POIS:
        del stay_counts[next(iter(stay_counts))]
