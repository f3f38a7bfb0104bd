"""What one user's visits say about a POI. It counts once in the POI's statistics, however many visits repeat it."""

from collections.abc import Iterable

import msgspec

from trailcast.learners.catalog.private_categories import PrivateCategories
from trailcast.learners.catalog.statistics import Coordinates

MAX_VOTE_CATEGORIES = 8
MAX_CATEGORY_NAMES = 128
"""A user counts as a sender of only this many POI category names, the latest, and of as many app category names."""


class PoiVote(msgspec.Struct, array_like=True, frozen=True, omit_defaults=True, gc=False):
    """A user's vote. The field order is a stored format.

    Attributes:
        poi: The POI's id. It is empty for a visit that was stored in version 1, which kept only the key.
        position: The first coordinates that the user gave.
        is_private: Whether `categories` counts as a private vote.
        has_evicted_visits: Whether the user also has visits to the POI that are older than the stored history.
        has_legacy_categories: Whether the user counts as a voter for the categories in the POI's `LegacyVotes`.
        has_legacy_position: The same for the position.
    """

    poi: str
    categories: tuple[str, ...] = ()
    position: Coordinates | None = None
    is_private: bool = False
    has_evicted_visits: bool = False
    has_legacy_categories: bool = False
    has_legacy_position: bool = False


def add_names(names: tuple[str, ...], added_names: Iterable[str]) -> tuple[str, ...]:
    """Return the latest `MAX_CATEGORY_NAMES` of both. The result is the same object if no name is new."""
    extended_names = names
    for name in added_names:
        if name not in extended_names:
            extended_names += (name,)
    return extended_names[-MAX_CATEGORY_NAMES:]


def limit_categories(names: Iterable[str], private_categories: PrivateCategories) -> tuple[str, ...]:
    """Return the first `MAX_VOTE_CATEGORIES` distinct `names`. If there are more, private ones take precedence."""
    distinct_names = tuple(dict.fromkeys(names))
    if len(distinct_names) <= MAX_VOTE_CATEGORIES:
        return distinct_names
    return tuple(sorted(distinct_names, key=private_categories.is_private_name, reverse=True)[:MAX_VOTE_CATEGORIES])


def extend_vote(
    vote: PoiVote | None,
    poi: str,
    categories: tuple[str, ...],
    position: Coordinates | None,
    private_categories: PrivateCategories,
) -> PoiVote:
    """Return `vote` with what one more visit says. The result is the same object if the visit adds nothing."""
    if vote is None:
        names = categories if len(categories) <= 1 else limit_categories(categories, private_categories)
        return PoiVote(poi, names, position, private_categories.has_private_name(names))
    if poi and not vote.poi:
        vote = msgspec.structs.replace(vote, poi=poi)
    if position and not vote.position:
        vote = msgspec.structs.replace(vote, position=position, has_legacy_position=False)
    if categories and categories != vote.categories:
        names = limit_categories(vote.categories + categories, private_categories)
        if names != vote.categories:
            is_private = private_categories.has_private_name(names)
            vote = msgspec.structs.replace(vote, categories=names, is_private=is_private, has_legacy_categories=False)
    return vote


def mark_evicted_visits(votes: dict[int, PoiVote], poi_keys: Iterable[int]) -> None:
    """Record in `votes` that visits to `poi_keys` have been evicted from the stored history."""
    for poi_key in poi_keys:
        if (vote := votes.get(poi_key)) and not vote.has_evicted_visits:
            votes[poi_key] = msgspec.structs.replace(vote, has_evicted_visits=True)


def merge_votes(vote: PoiVote | None, other: PoiVote, private_categories: PrivateCategories) -> PoiVote:
    """Return the union of two votes for one POI. The legacy flags of `other` refer to another row, and are dropped."""
    vote = extend_vote(vote, other.poi, other.categories, other.position, private_categories)
    return msgspec.structs.replace(vote, has_evicted_visits=True) if other.has_evicted_visits else vote
