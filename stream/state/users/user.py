"""One user's state: open days, recent event ids, the visit history, and the votes for POIs and category names.

The newest events, visits and votes are in the `UserState` row. Periodically they move to the `Archive` row, so that a
long history is not rewritten for each visit. The structs are stored as arrays: never reorder their fields.
"""

import msgspec

from trailcast.learners.catalog.private_categories import PrivateCategories
from trailcast.stream.schema.event_batches import UserAddress
from trailcast.stream.schema.events import Departure, Visit
from trailcast.stream.state.users.archive import EMPTY_ARCHIVE, Archive, LegacySizes
from trailcast.stream.state.users.visit_log import VisitLog, merge_histories
from trailcast.stream.state.users.votes import PoiVote, add_names, extend_vote
from trailcast.stream.state.users.windows import Window
from trailcast.stream.stays import StayState

NO_TIME = -(2**62)
"""Earlier than any timestamp."""


class LatestVisit(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The user's latest visit by event time. A recommendation predicts the visit after it."""

    id: str
    poi: str
    time: str
    timestamp_ms: int
    utc_offset_seconds: int
    app_categories: tuple[str, ...]
    end_ms: int | None = None


class RetractionMark(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A retraction at `timestamp_ms`, of the visits with the concatenated `id_keys` or in [`from_ms`, `to_ms`)."""

    timestamp_ms: int
    id_keys: bytes
    from_ms: int
    to_ms: int
    sent_ms: int = 0


class UserState(msgspec.Struct, array_like=True, gc=False):
    """A user's row. Times are in epoch milliseconds.

    Attributes:
        user_id: Empty if the user has no data, as after an erasure or a merge.
        routing_hash: The hash that selects the user's partition, or None in a row that version 1 left without an id.
        last_event_time: The stream time of the last event.
        erasure_cutoff: Events with a timestamp up to this one are dropped.
        erased_records: The event records of an erased user whose events were dated after `erasure_cutoff`.
        newest_timestamp_ms: The highest timestamp of any applied event.
        visits: The visits that are not archived. The last of them is `latest_visit`.
        votes: The votes, by POI key, that are not archived or that replace archived ones.
        is_counted: Whether the partition's statistics include this user. If not, votes are cast only when the archive
            is unpacked, so a POI is forgotten with its last stored visit.
        counted_after_seconds: Visits up to this time were counted by version 1, and cannot be subtracted.
        retractions: The latest retractions, which also apply to visits that an import or a merge delivers later.
        merged_into: The user that this one was merged into.
        aliases: The users that were merged into this one.
        expiry_request_time: The stream time at which a sweep last requested this user's expiry.
        pending_archive: The new archive, until its own row is written. See `UserTable`.
        stay: The state of stay detection, if the user has sent a position.
        has_departures: Whether the end of any visit has been known.
        merged_ms: The time of the merge into `merged_into`.
        unapplied_visits: Recent duplicates and conflicts, each with its outcome. See `EventOrderResolver`.
    """

    user_id: str = ""
    routing_hash: int | None = None
    last_event_time: int = 0
    erasure_cutoff: int = NO_TIME
    erased_records: bytes = b""
    newest_timestamp_ms: int = NO_TIME
    window: Window = msgspec.field(default_factory=Window)
    latest_visit: LatestVisit | None = None
    event_records: bytes = b""
    visits: VisitLog = msgspec.field(default_factory=VisitLog)
    votes: dict[int, PoiVote] = {}
    poi_category_names: tuple[str, ...] = ()
    app_category_names: tuple[str, ...] = ()
    is_counted: bool = False
    counted_after_seconds: int = -1
    retractions: tuple[RetractionMark, ...] = ()
    merged_into: str | None = None
    aliases: tuple[UserAddress, ...] = ()
    expiry_request_time: int = 0
    has_archive: bool = False
    pending_archive: Archive | None = None
    legacy_sizes: LegacySizes | None = None
    stay: StayState | None = None
    has_departures: bool = False
    merged_ms: int = 0
    unapplied_visits: tuple[tuple[Visit, str], ...] = ()

    @property
    def history(self) -> bytes:
        return self.visits.history

    @property
    def stay_ends(self) -> bytes:
        return self.visits.stay_ends

    @property
    def has_events(self) -> bool:
        return bool(self.latest_visit or self.window.app_events or self.stay)

    @property
    def open_stay_ms(self) -> int | None:
        """The time of the latest visit, if it has no end and one is to be expected."""
        latest = self.latest_visit
        return latest.timestamp_ms if latest and latest.end_ms is None and (self.has_departures or self.stay) else None

    def get_vote(self, poi_key: int) -> PoiVote | None:
        return self.votes.get(poi_key)

    def get_poi_keys(self) -> list[bytes]:
        """Return the little-endian keys of the POIs in `votes`."""
        return [poi_key.to_bytes(8, "little") for poi_key in self.votes]

    def end_visit(self, departure: Departure) -> str:
        """End the visit in `visits` that `departure` names, or else the latest before it, and return the outcome.

        Only a departure that names its visit replaces a known end.
        """
        end_ms, visits = departure.timestamp_ms, self.visits
        for index in reversed(range(len(visits))):
            details = visits.details[index]
            if details.timestamp_ms <= end_ms and departure.visit_id in (None, details.id):
                break
        else:
            return "skipped"
        if (end_seconds := visits.get_stay_end(index)) and (not departure.visit_id or end_seconds == end_ms // 1000):
            return "duplicate"
        self.has_departures = True
        visits.set_stay_end(index, end_ms)
        self.window.set_visit_end(details.id, details.timestamp_ms, end_ms)
        if self.latest_visit and index == len(visits) - 1:
            self.latest_visit = msgspec.structs.replace(self.latest_visit, end_ms=end_ms)
        return "departure"

    def get_full_history(self, archive: Archive) -> tuple[bytes, bytes]:
        """Return the records and the stay ends of all stored visits, in time order."""
        return merge_histories(archive.history, archive.stay_ends, self.visits.history, self.visits.stay_ends)

    def copy_with_archive(
        self, archive: Archive, max_visits: int, private_categories: PrivateCategories, has_details: bool = False
    ) -> "UserState":
        """Return a shallow copy for reading, with all votes and the last `max_visits` visits.

        The visits have their details only if `has_details` is set, because decoding those is slow.
        """
        if self.is_counted and not has_details:
            copy = msgspec.structs.replace(self, votes=archive.decode_votes() | self.votes)
        else:
            (copy := msgspec.structs.replace(self)).unpack_archive(archive, private_categories)
        visits = copy.visits if has_details else VisitLog(*self.get_full_history(archive))
        copy.visits = visits.get_last_visits(max_visits)
        return copy

    def unpack_archive(self, archive: Archive, private_categories: PrivateCategories) -> None:
        """Move the content of `archive` into this row, mark its own row for deletion, and cast the deferred votes.

        Fields are replaced and never modified, so a shallow copy may be unpacked.
        """
        if self.has_archive:
            visits = archive.decode_visit_log() + self.visits
            is_sorted = visits.history == self.get_full_history(archive)[0]
            self.visits = visits if is_sorted else visits.sort_by_seconds()
            self.event_records = archive.event_records + self.event_records
            self.votes = archive.decode_votes() | self.votes
            self.has_archive, self.pending_archive, self.legacy_sizes = False, EMPTY_ARCHIVE, None
        if not self.is_counted:
            self._cast_deferred_votes(private_categories)

    def build_archive(self) -> None:
        """Move everything to a new archive, except the latest visit, which app events and a departure may change."""
        older_visits = self.visits.get_first_visits(len(self.visits) - 1)
        self.set_archive(Archive.from_visits(self.event_records, older_visits, self.votes))

    def set_archive(self, archive: Archive) -> None:
        """Replace the archive with one that includes all event records, votes and visits except the latest visit."""
        self.has_archive, self.pending_archive, self.legacy_sizes = True, archive, None
        self.event_records, self.visits, self.votes = b"", self.visits.get_last_visits(1), {}

    def create_empty_state(self) -> "UserState":
        """Return a row without data to replace this one, whose archive must have been unpacked."""
        return UserState(
            routing_hash=self.routing_hash, last_event_time=self.last_event_time, pending_archive=self.pending_archive
        )

    def _cast_deferred_votes(self, private_categories: PrivateCategories) -> None:
        votes, all_details = self.votes.copy(), self.visits.details.copy()
        for index, (poi_key, details) in enumerate(zip(self.visits.get_poi_keys(), all_details, strict=True)):
            if poi := details.deferred_poi:
                all_details[index], old_vote = msgspec.structs.replace(details, deferred_poi=""), votes.get(poi_key)
                vote = extend_vote(old_vote, poi, details.poi_categories, details.position, private_categories)
                if vote is not old_vote:
                    votes[poi_key], self.poi_category_names = vote, add_names(self.poi_category_names, vote.categories)
        self.votes, self.visits = votes, VisitLog(self.history, self.stay_ends, all_details)
