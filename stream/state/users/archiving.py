"""Appending a user's recent events to the archive, without decoding the archived visits and votes."""

import msgspec

from trailcast.stream.state.users.archive import POI_KEY_BYTES, Archive, encode_msgpack
from trailcast.stream.state.users.event_records import EVENT_RECORD_BYTES
from trailcast.stream.state.users.history_edits import MAX_DETAIL_BYTES, MAX_VISITED_POIS
from trailcast.stream.state.users.user import UserState
from trailcast.stream.state.users.visit_log import STAY_END, VISIT_BYTES, VisitLog, is_in_time_order
from trailcast.stream.state.users.votes import PoiVote, mark_evicted_visits

_ENCODED_KEY_BYTES = 1 + POI_KEY_BYTES
_split_details = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode


def extend_archive(archive: Archive, user: UserState, max_visits: int, max_event_count: int) -> Archive | None:
    """Return `archive` with all that `user` holds except the latest visit, and without what exceeds the two limits.

    Returns None if the visits must be sorted or a size limit may be reached, for which the archive must be unpacked.
    """
    added = user.visits.get_first_visits(len(user.visits) - 1)
    history, stay_ends = archive.history + added.history, archive.stay_ends + added.stay_ends
    chunks = (*archive.detail_chunks, encode_msgpack(added.details)) if added.details else archive.detail_chunks
    changed_votes = user.votes.copy()
    evicted_count = max(len(history) // VISIT_BYTES + 1 - max_visits, 0)
    if evicted_count and (changed_votes or archive.vote_keys):
        evicted_keys = dict.fromkeys(VisitLog(history[: evicted_count * VISIT_BYTES]).get_poi_keys())
        for poi_key in evicted_keys:
            if poi_key not in changed_votes and (vote := archive.find_vote(poi_key)) and not vote.has_evicted_visits:
                changed_votes[poi_key] = vote
        mark_evicted_visits(changed_votes, evicted_keys)
    vote_keys, encoded_votes = _update_votes(archive, changed_votes)
    size_bytes = len(encoded_votes) * _ENCODED_KEY_BYTES + sum(map(len, encoded_votes)) + sum(map(len, chunks))
    is_over_limit = len(encoded_votes) > MAX_VISITED_POIS or size_bytes > MAX_DETAIL_BYTES
    if is_over_limit or not is_in_time_order(archive.history, user.history):
        return None
    return Archive(
        event_records=(archive.event_records + user.event_records)[-max_event_count * EVENT_RECORD_BYTES :],
        history=history[evicted_count * VISIT_BYTES :],
        stay_ends=stay_ends[evicted_count * STAY_END.size :],
        detail_chunks=_drop_first_details(chunks, evicted_count),
        vote_keys=vote_keys,
        encoded_votes=encoded_votes,
    )


def _update_votes(archive: Archive, changed_votes: dict[int, PoiVote]) -> tuple[bytes, tuple[bytes, ...]]:
    """Return the `vote_keys` and `encoded_votes` of `archive`, with `changed_votes` replaced or appended."""
    keys, encoded_votes = [archive.vote_keys], list(archive.encoded_votes)
    for poi_key, vote in changed_votes.items():
        if (index := archive.find_vote_index(poi_key)) >= 0:
            encoded_votes[index] = encode_msgpack(vote)
        else:
            keys.append(poi_key.to_bytes(POI_KEY_BYTES, "little"))
            encoded_votes.append(encode_msgpack(vote))
    return b"".join(keys), tuple(encoded_votes)


def _drop_first_details(chunks: tuple[bytes, ...], count: int) -> tuple[bytes, ...]:
    while count:
        details, chunks = _split_details(chunks[0]), chunks[1:]
        if len(details) > count:
            return (encode_msgpack(details[count:]), *chunks)
        count -= len(details)
    return chunks
