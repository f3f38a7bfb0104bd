"""The parameters of a recommendation query, and their validation."""

import math
from collections.abc import Sequence

import msgspec

MAX_RANKED_POI_COUNT = 1000
MAX_HISTORY_VISIT_COUNT = 1000
Position = tuple[float, float]
"""Latitude and longitude, in degrees."""


class InvalidQueryError(ValueError):
    """A query parameter has an invalid value. `field` is the parameter's public name."""

    def __init__(self, field: str, detail: str) -> None:
        super().__init__(f"{field}: {detail}")
        self.field, self.detail = field, detail


class QueryOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The context and filters of a query. Raises `InvalidQueryError` for a value that is out of range.

    Attributes:
        top: The number of POIs and categories to return, or None for the `top` setting.
        at: The time of the predicted visit, in any form that an event's time may have.
        position: Where the user is now. It changes scores.
        explain: Whether each POI gets `reasons`.
        categories: Only POIs with any of these categories.
        tags: Only POIs with all of these tags.
        is_open: Only POIs whose opening hours include `at`, or else the current time.
        exclude: Ids of POIs to leave out.
        new: Only POIs that the user has not visited.
        near: Only POIs within `radius` meters of this position.
    """

    top: int | None = None
    at: str | float | None = None
    position: Position | None = None
    explain: bool = False
    categories: Sequence[str] = ()
    tags: Sequence[str] = ()
    is_open: bool = False
    exclude: Sequence[str] = ()
    new: bool = False
    near: Position | None = None
    radius: float = 1000.0

    def __post_init__(self) -> None:
        if self.top is not None and self.top < 1:
            raise InvalidQueryError("top", f"must be at least 1, not {self.top}")
        if not 0 <= self.radius < math.inf:
            raise InvalidQueryError("radius", f"must be a finite number of meters, at least 0, not {self.radius}")
        for field, position in (("near", self.near), ("position", self.position)):
            if position is not None and not (len(position) == 2 and abs(position[0]) <= 90 and abs(position[1]) <= 180):
                raise InvalidQueryError(field, "expected a latitude from -90 to 90 and a longitude from -180 to 180")

    def get_filter_names(self) -> list[str]:
        """Return the public names of the filters that are set."""
        filters = {
            "category": self.categories,
            "tag": self.tags,
            "open": self.is_open,
            "exclude": self.exclude,
            "new": self.new,
            "near": self.near is not None,
        }
        return [name for name, value in filters.items() if value]


DEFAULT_OPTIONS = QueryOptions()
