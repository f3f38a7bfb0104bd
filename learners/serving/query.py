"""The inputs and outputs of the scorer."""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from trailcast.learners.catalog.statistics import Coordinates
from trailcast.learners.core.visit_records import HistoryBatch

ANONYMOUS_USER = 0
"""The user key of a session. No user id has it, and nothing is cached under it."""
ReasonKind = Literal["visited", "follows", "usual_time", "others_follow", "similar", "popular", "nearby"]
Ranking = list[tuple[str, float]]


class Query(NamedTuple):
    """A user's key and encoded history, and the context of the request.

    Attributes:
        at: The time of the predicted visit: (UTC seconds, UTC offset in seconds).
        position: Where the user is now.
        own_categories: The POI category names that the user has sent, which they may see even if those are private.
        explain: Whether the result has reasons.
        stay_end: The UTC time in seconds at which the user left the last POI of `history`, or 0.
        new_only: Whether to rank only POIs that are neither in `history` nor in `visited_keys`.
    """

    user: int
    history: bytes
    at: tuple[int, int] | None = None
    position: Coordinates | None = None
    own_categories: Collection[str] = ()
    explain: bool = False
    stay_end: int = 0
    new_only: bool = False
    visited_keys: np.ndarray = np.zeros(0, np.int64)


class QueryBatch(NamedTuple):
    """The fields of several queries with nonempty histories and no position. `joined` holds the same `histories`."""

    user_keys: Sequence[int]
    histories: Sequence[bytes]
    joined: HistoryBatch
    prediction_times: Sequence[tuple[int, int] | None]
    own_categories: Sequence[Collection[str]]
    new_only: bool = False
    visited_keys: Sequence[bytes] = ()

    def get_stay_end(self, index: int, lag: int = 0) -> int:
        """Return the UTC end of the stay `lag` visits before the latest of the query `index`, or 0 if it is unknown."""
        return self.joined.stay_ends.item(self.joined.stops.item(index) - 1 - lag)

    def list_timed_indices(self) -> list[int]:
        """Return the indices of the queries that have a prediction time, or whose latest stay has ended."""
        ends = self.joined.stay_ends.take(self.joined.stops - 1).tolist()
        return [index for index, at in enumerate(self.prediction_times) if at or ends[index]]

    def get_query(self, index: int) -> Query:
        return Query(
            user=self.user_keys[index],
            history=self.histories[index],
            at=self.prediction_times[index],
            own_categories=self.own_categories[index],
            stay_end=self.get_stay_end(index),
            new_only=self.new_only,
            visited_keys=np.frombuffer(bytearray(self.visited_keys[index] if self.visited_keys else b""), np.int64),
        )


class PoiFilter(NamedTuple):
    """Conditions on the ranked POIs. Scores remain probabilities over all POIs.

    Attributes:
        categories: A POI needs one of these, if there are any. Case is ignored.
        tags: A POI needs all of these. Case is ignored.
        exclude: POI keys.
        near: The center of a circle of `radius` meters.
        open_at: A time like `Query.at`, which a POI's opening hours must include.
    """

    categories: Collection[str] = ()
    tags: Collection[str] = ()
    exclude: Collection[int] = ()
    near: Coordinates | None = None
    radius: float = 1000.0
    open_at: tuple[int, int] | None = None


class Reason(msgspec.Struct, frozen=True, omit_defaults=True):
    """One input that raised a POI's score, and the counts or POI behind it."""

    kind: ReasonKind
    poi: str | None = None
    visits: int | None = None
    visitors: int | None = None
    count: int | None = None
    similarity: float | None = None
    meters: int | None = None


class RankingResult(NamedTuple):
    """Lists of (id or name, probability), in descending order. `reasons` is empty, or has one list for each POI."""

    pois: Ranking
    poi_categories: Ranking
    app_categories: Ranking
    reasons: tuple[list[Reason], ...] = ()


class QueryFeatures(NamedTuple):
    """A query's resolved visits, its candidates' catalog rows and codes, and REVAMP's hidden state and output."""

    visits: np.ndarray
    rows: np.ndarray
    codes: np.ndarray
    context: np.ndarray
    state: np.ndarray
    category_probabilities: np.ndarray
