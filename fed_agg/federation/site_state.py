"""A site's persistent record of what it has sent to the hub, and of what it has received."""

from dataclasses import dataclass, field, replace
from typing import Self

import msgspec
import numpy as np

from trailcast.fed_agg.merge import add_weights, intersect_weights, overlay_weights, subtract_weights
from trailcast.fed_agg.serialization import (
    add_section_prefix,
    deserialize_arrays,
    extract_section,
    flatten_weights,
    serialize_arrays,
    unflatten_weights,
)
from trailcast.learners.core.weights import Weights

FORMAT_VERSION = 2
"""Version 1 lacks the epoch and the counts. Its pending update, which was not masked, is dropped."""
_SYNCHRONIZED_SECTION = "anchor"
_INITIAL_COUNTS_ARRAY = "initial_counts"
_REPORTED_COUNTS_ARRAY = "reported_counts"


class SiteStateHeader(msgspec.Struct, frozen=True):
    """Metadata of a `SiteState`.

    Attributes:
        site: The site's name.
        epoch: The hub's epoch that this state refers to; 0 before the first announcement.
        hub_version: The last hub model that the site evaluated.
        spent_sequence: The `Announcement.sequence` of the last attempt in which the site spent its changes.
        visit_count: The visit count of the site's model at that time.
        installed_version: The last `installed_version` of the site's model that was accounted for.
    """

    site: str
    epoch: int = 0
    hub_version: int = msgspec.field(name="hub", default=0)
    spent_sequence: int = 0
    visit_count: int = msgspec.field(name="visits", default=0)
    installed_version: int | None = msgspec.field(name="installed", default=None)


def _create_empty_counts() -> np.ndarray:
    return np.zeros(0, np.int32)


@dataclass(frozen=True)
class SiteState:
    """The state is immutable: each transition returns a new one. The counts are in directory order.

    Attributes:
        synchronized_weights: The part of the site's weights that was spent, discarded or received from the hub. The
            difference from it is the site's unsent change.
        initial_counts: Each POI's visitors at the time when the site joined a running federation.
        reported_counts: Each POI's visitors that the site has spent.
    """

    header: SiteStateHeader
    synchronized_weights: Weights = field(default_factory=Weights)
    initial_counts: np.ndarray = field(default_factory=_create_empty_counts)
    reported_counts: np.ndarray = field(default_factory=_create_empty_counts)

    def update_header(self, **fields: int) -> Self:
        return replace(self, header=msgspec.structs.replace(self.header, **fields))

    def compute_unsent_change(self, weights: Weights) -> Weights:
        """Return the change of each array and row of `weights` since it was last synchronized."""
        return subtract_weights(weights, intersect_weights(self.synchronized_weights, weights))

    def mark_synchronized(self, weights: Weights) -> Self:
        """Return a state in which `weights` have no unsent change."""
        return replace(self, synchronized_weights=overlay_weights(self.synchronized_weights, weights))

    def rebase_weights(self, site_weights: Weights, hub_weights: Weights) -> Weights:
        """Return the hub's weights plus the site's unsent change, and the site's weights where the hub has none."""
        unsent_change = self.compute_unsent_change(intersect_weights(site_weights, hub_weights))
        return overlay_weights(site_weights, add_weights(hub_weights, unsent_change))

    def to_bytes(self) -> bytes:
        arrays = add_section_prefix(_SYNCHRONIZED_SECTION, flatten_weights(self.synchronized_weights))
        arrays |= {_INITIAL_COUNTS_ARRAY: self.initial_counts, _REPORTED_COUNTS_ARRAY: self.reported_counts}
        return serialize_arrays(self.header, arrays, FORMAT_VERSION)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        header, arrays = deserialize_arrays(data, "the site's federation state", SiteStateHeader, FORMAT_VERSION)
        return cls(
            header=header,
            synchronized_weights=unflatten_weights(extract_section(arrays, _SYNCHRONIZED_SECTION)),
            initial_counts=arrays.get(_INITIAL_COUNTS_ARRAY, _create_empty_counts()),
            reported_counts=arrays.get(_REPORTED_COUNTS_ARRAY, _create_empty_counts()),
        )
