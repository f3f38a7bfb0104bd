"""Reading a partition's rows as entries that a deployment with any number of partitions can import."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import msgspec

from trailcast.learners.catalog.private_categories import PrivateCategories
from trailcast.learners.core.keys import hash_category
from trailcast.learners.core.visit_records import decode_visits
from trailcast.stream.schema.event_batches import (
    ImportedPoi,
    ImportedPrivateVotes,
    ImportedUser,
    StateEntry,
    UserAddress,
)
from trailcast.stream.settings import Settings
from trailcast.stream.state.pois.poi_statistics import PoiTables, decode_poi_key, encode_poi_key
from trailcast.stream.state.storage.rows import ROW_HEADER, USER_TAG, RowStore
from trailcast.stream.state.users.archive import Archive
from trailcast.stream.state.users.user import UserState
from trailcast.stream.state.users.user_table import USER_CODEC, UserTable
from trailcast.stream.state.users.votes import MAX_VOTE_CATEGORIES, PoiVote, add_names

_STATISTICS_CACHE_BYTES = 2**26
_END_OF_USERS = bytes([USER_TAG[0] + 1])
_CURRENT_VERSION = USER_CODEC.encode(UserState())[:1]
_HEADER_FIELDS = ("user_id", "routing_hash", "counted_after_seconds", "has_archive", "pending_archive")
_UserHeader = msgspec.defstruct(
    "_UserHeader",
    [
        (field.name, field.type if field.name in _HEADER_FIELDS else msgspec.Raw, None)
        for field in msgspec.structs.fields(UserState)
    ],
    array_like=True,
    gc=False,
)
"""A `UserState` of which only `_HEADER_FIELDS` are decoded."""
_decode_header = msgspec.msgpack.Decoder(_UserHeader).decode


def iterate_state_entries(
    store: RowStore,
    settings: Settings,
    is_restore: bool = False,
    retrain: bool = False,
    user_rows: Iterable[tuple[bytes, bytes]] = (),
) -> Iterator[StateEntry]:
    """Yield the state of the partition in `store`, in bounded memory. The flags are those of `ImportedUser`.

    `user_rows` are the rows of further users, which need not be in `store`. Their archives must be.
    Statistics are left out: an import recomputes them from the users that it takes.
    """
    poi_tables = PoiTables(store, PrivateCategories(settings.privacy.private_categories))
    for _, metadata in poi_tables.metadata.iterate_stored_values():
        yield ImportedPoi(metadata)
    table = UserTable(store)
    for row_key, row in chain(store.iterate_range(USER_TAG, _END_OF_USERS), user_rows):
        key, state = row_key[1:], row[ROW_HEADER.size :]
        if not (user := _decode_self_contained_user(state)):
            user = USER_CODEC.decode(state)
            state = encode_user(user, table.get_archive(key, user, is_cached=False), poi_tables)
            if user.counted_after_seconds >= 0:
                poi_tables.shrink_cache(_STATISTICS_CACHE_BYTES)
        yield ImportedUser(UserAddress(key, user.routing_hash), user.user_id, state, is_restore, retrain)
    for key, statistics in poi_tables.statistics.iterate_stored_values():
        if statistics.retained_private_vote_count:
            yield ImportedPrivateVotes(decode_poi_key(key), statistics.retained_private_vote_count)


def encode_user(user: UserState, archive: Archive, poi_tables: PoiTables) -> bytes:
    """Encode a user's whole state, with no reference to another row."""
    user = msgspec.structs.replace(user)
    user.unpack_archive(archive, poi_tables.private_categories)
    user.pending_archive = None
    _resolve_legacy_data(user, poi_tables)
    return USER_CODEC.encode(user)


def _decode_self_contained_user(state: bytes) -> Any:
    """Return a `_UserHeader` if `state` refers to no other row, so that `encode_user` would not change it."""
    if not state.startswith(_CURRENT_VERSION):
        return None
    header: Any = _decode_header(memoryview(state)[1:])
    return None if header.has_archive or header.pending_archive or header.counted_after_seconds >= 0 else header


def _resolve_legacy_data(user: UserState, poi_tables: PoiTables) -> None:
    """Replace the references of a version 1 user to shared rows with explicit votes and names."""
    if user.counted_after_seconds < 0:
        return
    user.votes = {key: _resolve_vote(key, vote, poi_tables) for key, vote in user.votes.items()}
    voted_names = (name for vote in user.votes.values() for name in vote.categories)
    user.poi_category_names = add_names(user.poi_category_names, voted_names)
    if legacy_names := poi_tables.legacy_names.cache_row(b"").value:
        app_keys = set(decode_visits(user.history)["apps"].ravel().tolist())
        own_names = (name for name in legacy_names.app_categories if hash_category(name) in app_keys)
        user.app_category_names = add_names(user.app_category_names, sorted(own_names))


def _resolve_vote(poi_key: int, vote: PoiVote, poi_tables: PoiTables) -> PoiVote:
    if not (statistics := poi_tables.statistics.cache_row(encode_poi_key(poi_key)).value):
        return vote
    legacy = statistics.legacy_votes
    return PoiVote(
        poi=vote.poi or statistics.poi,
        categories=legacy.categories[:MAX_VOTE_CATEGORIES]
        if legacy and vote.has_legacy_categories
        else vote.categories,
        position=legacy.position if legacy and vote.has_legacy_position else vote.position,
        has_evicted_visits=vote.has_evicted_visits,
    )
