"""The records of the public output topics.

Field names are public JSON keys, and class docstrings are published as JSON Schema descriptions.
"""

import msgspec

from trailcast.stream.schema.events import EventValidationError


class TrailVisit(msgspec.Struct, gc=False, omit_defaults=True):
    """`end` is omitted if the departure was not known when the trail was sent."""

    id: str
    poi: str
    time: str
    poi_categories: tuple[str, ...]
    app_categories: tuple[str, ...]
    end: str | None = None


class Trail(msgspec.Struct, gc=False):
    """One user's visits on one local day. Visits that arrive after the day has closed form an additional `part`."""

    id: str
    user: str
    day: str
    part: int
    weekend: bool
    visits: list[TrailVisit]


class ScoredPoi(msgspec.Struct, gc=False):
    poi: str
    score: float


class ScoredCategory(msgspec.Struct, gc=False):
    category: str
    score: float


class DurationQuantiles(msgspec.Struct, gc=False):
    """The 10th, 50th and 90th percentiles of a predicted time, in seconds after the recommendation's `time`."""

    p10: int
    p50: int
    p90: int


class Recommendation(msgspec.Struct, gc=False):
    """Predictions for the user's next visit, by descending score.

    `after`, `time` and `next_visit_in` are null for an unknown user. `departure_in` is also null if the user has left,
    or if the service has seen no departures.
    """

    user: str
    after: str | None
    time: str | None
    model: int
    pois: list[ScoredPoi]
    poi_categories: list[ScoredCategory]
    app_categories: list[ScoredCategory]
    next_visit_in: DurationQuantiles | None = None
    departure_in: DurationQuantiles | None = None


class RejectedRecord(msgspec.Struct, gc=False):
    """The error and location of a rejected record. In a replay, `topic` is the file and `offset` the line number."""

    reason: str
    field: str | None
    detail: str
    topic: str | None
    partition: int | None
    offset: int | None

    @classmethod
    def from_error(
        cls, error: EventValidationError, topic: str | None, partition: int | None, offset: int | None
    ) -> "RejectedRecord":
        return cls(
            reason=error.reason, field=error.field, detail=error.detail, topic=topic, partition=partition, offset=offset
        )


encode_json = msgspec.json.Encoder().encode
