"""Changes to a user's stored visits. Each function takes a `UserState` whose archive is unpacked.

They keep the votes, the category names and the latest visit consistent with the visits. The caller applies the
difference to the partition's statistics.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import islice

import msgspec

from trailcast.learners.catalog.private_categories import PrivateCategories
from trailcast.learners.core.keys import hash_category, hash_id
from trailcast.learners.core.visit_records import decode_visits
from trailcast.stream.schema.events import Visit, format_timestamp
from trailcast.stream.state.users.archive import encode_msgpack
from trailcast.stream.state.users.event_records import (
    EVENT_RECORD_BYTES,
    get_visit_id_key,
    hash_event_id,
    split_records,
)
from trailcast.stream.state.users.user import NO_TIME, LatestVisit, UserState
from trailcast.stream.state.users.visit_log import VisitDetails, VisitLog
from trailcast.stream.state.users.votes import PoiVote, add_names, extend_vote, mark_evicted_visits, merge_votes

MAX_VISITED_POIS = 20_000
MAX_DETAIL_BYTES = 1_500_000
"""The limit on a user's encoded votes and visit details. It keeps the user's rows within a Kafka record."""
VisitPredicate = Callable[[Visit | VisitDetails], bool]


def get_app_names(user: UserState, app_keys: Iterable[int]) -> tuple[str, ...]:
    """Return the names of `app_keys`, skipping those that are not among the user's `app_category_names`."""
    if not any(app_keys):
        return ()
    names_by_key = {hash_category(name): name for name in user.app_category_names}
    return tuple(names_by_key[key] for key in app_keys if key in names_by_key)


def trim_history(user: UserState, max_visits: int, max_event_count: int) -> None:
    """Evict the oldest event records, visits and votes that exceed their limits."""
    user.event_records = user.event_records[-max_event_count * EVENT_RECORD_BYTES :]
    _evict_visits(user, max_visits)
    while (
        len(user.votes) > MAX_VISITED_POIS or len(encode_msgpack((user.votes, user.visits.details))) > MAX_DETAIL_BYTES
    ):
        stored_keys = set(user.visits.get_poi_keys())
        if evicted_keys := [key for key in user.votes if key not in stored_keys]:
            for key in islice(evicted_keys, len(evicted_keys) // 8 + 1):
                del user.votes[key]
        else:
            _evict_visits(user, len(user.visits) * 7 // 8)


def remove_visits(user: UserState, is_removed: VisitPredicate, private_categories: PrivateCategories) -> int:
    """Remove the selected visits as if they had never been sent, and return how many the history held."""
    visits = user.visits
    is_selected = list(map(is_removed, visits.details))
    removed = visits.select_visits([index for index, selected in enumerate(is_selected) if selected])
    removed_ids = {details.id for details in removed.details}
    removed_ids.update(visit.id for day in user.window.days for visit in day.visits if is_removed(visit))
    # A redated visit has another time in its open day, so only its id identifies it there.
    retained_ids = {details.id for details, selected in zip(visits.details, is_selected, strict=True) if not selected}
    removed_ids -= retained_ids
    user.window.replace_visits(lambda visit: None if visit.id in removed_ids or is_removed(visit) else visit)
    remove_event_records(user, set(map(hash_event_id, removed_ids)))
    if len(removed):
        user.visits = visits.select_visits([index for index, selected in enumerate(is_selected) if not selected])
        _withdraw_descriptions(user, removed, private_categories)
        _prune_names(user, set(decode_visits(removed.history)["apps"].ravel().tolist()))
        if is_selected[-1]:
            user.latest_visit = _rebuild_latest_visit(user)
    return len(removed)


def remove_event_records(user: UserState, id_keys: set[bytes]) -> None:
    if id_keys:
        records = split_records(user.event_records)
        user.event_records = b"".join(record for record in records if get_visit_id_key(record) not in id_keys)


def apply_erasure_cutoff(user: UserState, cutoff_ms: int, private_categories: PrivateCategories) -> int:
    """Remove everything up to `cutoff_ms`, another copy's erasure, and return the number of visits removed."""
    if cutoff_ms <= user.erasure_cutoff:
        return 0
    user.erasure_cutoff, user.unapplied_visits = cutoff_ms, ()
    user.window.app_events = [event for event in user.window.app_events if event[0] > cutoff_ms]
    removed_count = remove_visits(user, lambda visit: visit.timestamp_ms <= cutoff_ms, private_categories)
    user.votes = {key: user.votes[key] for key in user.visits.get_poi_keys() if key in user.votes}
    _prune_names(user, set(map(hash_category, user.app_category_names)))
    if user.stay and (not user.stay.spans or user.stay.spans[0].start_ms <= cutoff_ms):
        user.stay = None
    elif user.stay:  # These may describe stays before the retained spans.
        user.stay.known_cells, user.stay.stay_counts = [], {}
    if not user.has_events:
        user.event_records, user.newest_timestamp_ms = b"", NO_TIME
    return removed_count


def merge_visits(
    user: UserState, other: UserState, is_same_user: bool, private_categories: PrivateCategories
) -> Counter[str]:
    """Add the visits, votes and event records of `other`, and return counts with the keys of `ImportReport`.

    Ids are unique only within a user, so an id with different content is a conflict only if `is_same_user` is set.
    """
    rejected_ids = _find_conflicting_ids(user.visits, other.visits) if is_same_user else set()
    conflict_count = remove_visits(other, lambda visit: visit.id in rejected_ids, private_categories)
    known_indices: dict[tuple[int, int], list[int]] = {}
    for index, identity in enumerate(_list_identities(user.visits)):
        known_indices.setdefault(identity, []).append(index)
    added_indices = []
    for index, identity in enumerate(_list_identities(other.visits)):
        visit_id, candidates = other.visits.details[index].id, known_indices.get(identity, [])
        match = next((i for i in candidates if not visit_id or user.visits.details[i].id in (visit_id, "")), None)
        if match is None:
            added_indices.append(index)
            continue
        candidates.remove(match)
        if (end_seconds := other.visits.get_stay_end(index)) and not user.visits.get_stay_end(match):
            user.visits.set_stay_end(match, end_seconds * 1000)
    user.visits = (other.visits.select_visits(added_indices) + user.visits).sort_visits()
    for poi_key, vote in other.votes.items():
        user.votes[poi_key] = merge_votes(user.votes.get(poi_key), vote, private_categories)
    user.poi_category_names = add_names(user.poi_category_names, other.poi_category_names)
    user.app_category_names = add_names(user.app_category_names, other.app_category_names)
    user.event_records = b"".join(dict.fromkeys(split_records(other.event_records + user.event_records)))
    user.has_departures |= other.has_departures
    user.newest_timestamp_ms = max(user.newest_timestamp_ms, other.newest_timestamp_ms)
    if latest := _rebuild_latest_visit(user):
        known = (visit for visit in (user.latest_visit, other.latest_visit) if visit and _is_same_visit(visit, latest))
        latest = next(known, latest)
    user.latest_visit = latest
    duplicate_count = len(other.visits) - len(added_indices)
    return Counter(added_visits=len(added_indices), duplicate_visits=duplicate_count, conflicting_visits=conflict_count)


def remap_pois(user: UserState, new_ids: Mapping[int, str], private_categories: PrivateCategories) -> None:
    """Move the visits and the vote for each POI key in `new_ids` to the POI with that id."""
    records = decode_visits(user.history).copy()
    for old_key, poi in new_ids.items():
        records["poi"][records["poi"] == old_key] = poi_key = hash_id(poi)
        moved_vote = msgspec.structs.replace(user.votes.pop(old_key), poi=poi)
        user.votes[poi_key] = merge_votes(user.votes.get(poi_key), moved_vote, private_categories)
    user.visits.history = records.tobytes()
    user.window.replace_visits(
        lambda visit: msgspec.structs.replace(visit, poi=new_ids.get(hash_id(visit.poi), visit.poi))
    )
    if latest := user.latest_visit:
        user.latest_visit = msgspec.structs.replace(latest, poi=new_ids.get(hash_id(latest.poi), latest.poi))


def redate_future_visits(user: UserState, future_ms: int, timestamp_ms: int) -> None:
    """Move the visits after `future_ms` to one second before `timestamp_ms`, unless another visit is later."""
    visits = user.visits
    start = next(index for index, details in enumerate(visits.details) if details.timestamp_ms > future_ms)
    if start and visits.details[start - 1].timestamp_ms > timestamp_ms:
        return
    records, new_ms = decode_visits(visits.history).copy(), timestamp_ms - 1000
    records["seconds"][start:] = max(new_ms // 1000, 0)
    moved_details = [msgspec.structs.replace(details, timestamp_ms=new_ms) for details in visits.details[start:]]
    stay_ends = visits.get_first_visits(start).stay_ends.ljust(len(visits.stay_ends), b"\0")
    user.visits = VisitLog(records.tobytes(), stay_ends, visits.details[:start] + moved_details).sort_visits()
    user.latest_visit = _rebuild_latest_visit(user)


def _evict_visits(user: UserState, max_visits: int) -> None:
    if (evicted_count := len(user.visits) - max_visits) <= 0:
        return
    mark_evicted_visits(user.votes, user.visits.get_first_visits(evicted_count).get_poi_keys())
    user.visits = user.visits.get_last_visits(max_visits)


def _group_details(visits: VisitLog) -> dict[int, list[VisitDetails]]:
    groups: dict[int, list[VisitDetails]] = {}
    for poi_key, details in zip(visits.get_poi_keys(), visits.details, strict=True):
        groups.setdefault(poi_key, []).append(details)
    return groups


def _withdraw_descriptions(user: UserState, removed: VisitLog, private_categories: PrivateCategories) -> None:
    """Rebuild the votes for the POIs of `removed` without what only those visits said."""
    remaining_details = _group_details(user.visits)
    for poi_key, removed_details in _group_details(removed).items():
        vote: PoiVote | None = user.votes.get(poi_key)
        if not vote or (poi_key not in remaining_details and not vote.has_evicted_visits):
            user.votes.pop(poi_key, None)
            continue
        removed_names = {name for details in removed_details for name in details.poi_categories}
        names = tuple(name for name in vote.categories if name not in removed_names)
        position = None if any(details.position == vote.position for details in removed_details) else vote.position
        is_private = private_categories.has_private_name(names)
        vote = msgspec.structs.replace(vote, categories=names, position=position, is_private=is_private)
        for details in remaining_details.get(poi_key, ()):
            vote = extend_vote(vote, vote.poi, details.poi_categories, details.position, private_categories)
        user.votes[poi_key] = vote


def _prune_names(user: UserState, removable_app_keys: set[int]) -> None:
    """Drop the POI category names that no vote has, and the removable app category names that no event has."""
    voted_names = {name for vote in user.votes.values() for name in vote.categories}
    user.poi_category_names = tuple(name for name in user.poi_category_names if name in voted_names)
    unused_keys = removable_app_keys.difference(
        decode_visits(user.history)["apps"].ravel().tolist(),
        (hash_category(name) for _, names in user.window.app_events for name in names),
    )
    user.app_category_names = tuple(name for name in user.app_category_names if hash_category(name) not in unused_keys)


def _rebuild_latest_visit(user: UserState) -> LatestVisit | None:
    if not len(user.visits):
        return None
    record, details = decode_visits(user.history)[-1], user.visits.details[-1]
    vote, utc_offset_seconds = user.votes.get(int(record["poi"])), int(record["offset"])
    return LatestVisit(
        id=details.id,
        poi=vote.poi if vote else "",
        time=format_timestamp(details.timestamp_ms, utc_offset_seconds),
        timestamp_ms=details.timestamp_ms,
        utc_offset_seconds=utc_offset_seconds,
        app_categories=get_app_names(user, record["apps"].tolist()),
        end_ms=user.visits.get_stay_end(len(user.visits) - 1) * 1000 or None,
    )


def _is_same_visit(visit: LatestVisit, other: LatestVisit) -> bool:
    return (visit.id, visit.timestamp_ms, visit.end_ms is None) == (other.id, other.timestamp_ms, other.end_ms is None)


def _list_identities(visits: VisitLog) -> list[tuple[int, int]]:
    """Return each visit's POI key and epoch seconds, which identify it even where its id was not stored."""
    return decode_visits(visits.history)[["poi", "seconds"]].tolist()


def _find_conflicting_ids(visits: VisitLog, other_visits: VisitLog) -> set[str]:
    known = set(zip((details.id for details in visits.details), _list_identities(visits), strict=True))
    known_ids = {visit_id for visit_id, _ in known if visit_id}
    pairs = zip((details.id for details in other_visits.details), _list_identities(other_visits), strict=True)
    return {visit_id for visit_id, identity in pairs if visit_id in known_ids and (visit_id, identity) not in known}
