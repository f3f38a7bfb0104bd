"""The state of stay detection. The structs are stored as arrays in the user's row: never reorder their fields."""

import msgspec


class Fix(msgspec.Struct, array_like=True, gc=False):
    timestamp_ms: int
    utc_offset_seconds: int
    lat: float
    lon: float


class Stay(msgspec.Struct, array_like=True, gc=False):
    """A stay that has not ended.

    Attributes:
        visit_id: The visit that was emitted for it, or None if it continues a visit of the other track.
        lat, lon: The mean of its `fix_count` nearby fixes.
        last_inside_ms: The time of its latest fix.
        grid_center: The latitude and longitude of `poi`, if it is a grid POI.
        first_far_ms: The start of the current run of fixes beyond `DEPARTURE_DISTANCE_METERS`.
    """

    poi: str
    visit_id: str | None
    lat: float
    lon: float
    last_inside_ms: int
    fix_count: int
    grid_center: tuple[float, float] | None = None
    first_far_ms: int | None = None


class Track(msgspec.Struct, array_like=True):
    """The detection state of fixes in time order.

    Attributes:
        cluster: Fixes outside `stay` that may become the next stay.
        outlier: The previous fix, if it is in neither. The next fix decides whether it was a jump.
        continued_poi: The POI at which the other track was just before this track's first fix.
        max_gap_ms: The time after `last_fix_ms` within which the next fix must come to continue the stay.
    """

    last_fix_ms: int | None = None
    stay: Stay | None = None
    cluster: list[Fix] = []
    outlier: Fix | None = None
    continued_poi: str | None = None
    max_gap_ms: int = 0


class Span(msgspec.Struct, array_like=True, gc=False):
    """A period in which fixes were at most `MAX_COVERED_GAP_MS` apart, and the POI of the stay at its end."""

    start_ms: int
    end_ms: int
    last_poi: str | None = None


class StayState(msgspec.Struct, array_like=True):
    """One user's detection state, of bounded size.

    Attributes:
        live: The track of fixes that are later than all before them.
        late: The track of a batch that fills a gap between `spans`.
        late_timeout_ms: The time of a live fix that ends `late`.
        spans: The recent periods that fixes cover, in time order.
        known_cells: As in `assign_grid_poi`.
        stay_counts: As in `count_stay`.
    """

    user: str = ""
    live: Track = msgspec.field(default_factory=Track)
    late: Track | None = None
    late_timeout_ms: int = 0
    spans: list[Span] = []
    known_cells: list[int] = []
    stay_counts: dict[str, int] = {}
