"""The row with the older part of a user's state. Its details and votes stay encoded, so that it is cheap to load."""

from itertools import chain

import msgspec
import numpy as np

from trailcast.stream.state.users.visit_log import VisitDetails, VisitLog
from trailcast.stream.state.users.votes import PoiVote

LegacySizes = tuple[int, int, int]
"""The cumulative bytes of event keys, visits and POI keys that version 1 had archived."""
POI_KEY_BYTES = 8

encode_msgpack = msgspec.msgpack.Encoder().encode
_decode_details = msgspec.msgpack.Decoder(list[VisitDetails]).decode
_decode_vote = msgspec.msgpack.Decoder(PoiVote).decode


class Archive(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The field order is a stored format.

    Attributes:
        detail_chunks: The visits' details, as consecutive encoded lists.
        vote_keys: The little-endian POI key of each of `encoded_votes`.
    """

    event_records: bytes = b""
    history: bytes = b""
    stay_ends: bytes = b""
    detail_chunks: tuple[bytes, ...] = ()
    vote_keys: bytes = b""
    encoded_votes: tuple[bytes, ...] = ()
    legacy_sizes: LegacySizes | None = None

    @classmethod
    def from_visits(
        cls, event_records: bytes, visits: VisitLog, votes: dict[int, PoiVote], legacy_sizes: LegacySizes | None = None
    ) -> "Archive":
        vote_keys, encoded_votes = np.fromiter(votes, "<i8").tobytes(), tuple(map(encode_msgpack, votes.values()))
        chunks = (encode_msgpack(visits.details),)
        return cls(event_records, visits.history, visits.stay_ends, chunks, vote_keys, encoded_votes, legacy_sizes)

    def decode_visit_log(self) -> VisitLog:
        details = list(chain.from_iterable(map(_decode_details, self.detail_chunks)))
        return VisitLog(self.history, self.stay_ends, details)

    def list_voted_keys(self) -> list[int]:
        return np.frombuffer(self.vote_keys, "<i8").tolist()

    def decode_votes(self) -> dict[int, PoiVote]:
        return dict(zip(self.list_voted_keys(), map(_decode_vote, self.encoded_votes), strict=True))

    def find_vote_index(self, poi_key: int) -> int:
        """Return the index of the vote for `poi_key`, or -1."""
        encoded_key = poi_key.to_bytes(POI_KEY_BYTES, "little")
        start = self.vote_keys.find(encoded_key)
        while start > 0 and start % POI_KEY_BYTES:
            start = self.vote_keys.find(encoded_key, start + 1)
        return start // POI_KEY_BYTES

    def find_vote(self, poi_key: int) -> PoiVote | None:
        return _decode_vote(self.encoded_votes[index]) if (index := self.find_vote_index(poi_key)) >= 0 else None


EMPTY_ARCHIVE = Archive()
