"""What `poi` and `merge` events say about POIs.

The partition that owns a POI's id stores and publishes its metadata. Every partition stores the merged ids and the
locations, because they decide its trails. Users' events read these rows, so a checkpoint writes them after the users'.
"""

from collections.abc import Collection

import msgspec

from trailcast.learners.catalog.statistics import PoiMetadata
from trailcast.learners.core.keys import hash_id
from trailcast.stream.schema.codec import VersionedCodec
from trailcast.stream.schema.event_batches import ImportedPoi, PoiPurge, get_partition_index
from trailcast.stream.schema.events import EventValidationError, PoiEventReplica, PoiMerge, PoiMetadataEvent
from trailcast.stream.schema.training_records import PoiReplacement
from trailcast.stream.state.pois.poi_statistics import decode_poi_key, encode_poi_key
from trailcast.stream.state.storage.rows import Row, RowStore
from trailcast.stream.state.storage.table import CachedRow, CachedTable
from trailcast.stream.state.users.user_editor import UserEditor
from trailcast.stream.stays import PoiIndex


class PoiLocation(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """The fields of a POI's metadata that stay detection needs."""

    poi: str
    lat: float | None = None
    lon: float | None = None
    radius: float | None = None


_LOCATION_TAG, _MERGE_TAG = b"l", b"m"
_LOCATION_CODEC: VersionedCodec[PoiLocation] = VersionedCodec("a POI location row", 1, PoiLocation)
_LOCATION_FIELDS = ("lat", "lon", "radius")
_MERGE_CODEC: VersionedCodec[str] = VersionedCodec("a POI merge row", 1, str)
_OPTIONAL_FIELDS = ("name", "lat", "lon", "hidden", "visibility", "tags", "opening_hours", "radius")
_FILLED_FIELDS = ("name", "categories", "lat", "lon", "tags", "opening_hours", "radius", "had_private_category")


class PoiDirectory:
    """`merged_ids` maps the key of each merged POI to the id that it was merged into."""

    def __init__(self, store: RowStore, editor: UserEditor, partition_index: int, partition_count: int) -> None:
        self._editor, self._cursor = editor, editor.cursor
        self._partition_index, self._partition_count = partition_index, partition_count
        self._locations = CachedTable(store, _LOCATION_TAG, _LOCATION_CODEC)
        self._poi_index: PoiIndex | None = None
        self._merges = CachedTable(store, _MERGE_TAG, _MERGE_CODEC)
        self.merged_ids = {decode_poi_key(key): poi for key, poi in self._merges.iterate_stored_values()}

    def resolve_poi(self, poi: str) -> str:
        """Return the id under which visits to `poi` count."""
        while into := self.merged_ids.get(hash_id(poi)):
            poi = into
        return poi

    def get_poi_index(self) -> PoiIndex:
        """Return the index of the POIs' locations. It is built on first use, so only positions make it use memory."""
        if self._poi_index is None:
            self._poi_index = PoiIndex()
            for location in self._locations.read_all_values().values():
                _index_location(self._poi_index, location)
        return self._poi_index

    def find_merged_pois(self, poi_keys: Collection[int]) -> dict[int, str]:
        """Return the resolved id of each of `poi_keys` that has been merged."""
        return {key: self.resolve_poi(self.merged_ids[key]) for key in poi_keys if key in self.merged_ids}

    def apply_metadata(self, event: PoiMetadataEvent, is_replica: bool) -> str:
        """Overwrite the fields that `event` provides. A deletion never follows a merged id."""
        poi = event.poi if event.deleted else self.resolve_poi(event.poi)
        is_owner = not is_replica if poi == event.poi and not event.deleted else self._owns_poi(poi)
        if is_owner and (row := self._edit_metadata(poi)):
            metadata = row.value or PoiMetadata(poi)
            if event.deleted:
                row.value = metadata if metadata.merged_into else None
                self._cursor.erased_at = self._cursor.stream_time
            else:
                row.value = self._update_metadata(metadata, event)
        if event.deleted:
            self._delete_location(poi)
        else:
            self._update_location(poi, event, overwrites=True)
        return "poi"

    def apply_merge(self, event: PoiMerge, is_replica: bool) -> str:
        """Redirect later events now. A sweep then finds the users who have visited the POI."""
        into = self.resolve_poi(event.into)
        if self._merges.cache_row(encode_poi_key(hash_id(event.poi))).stored_offset >= self._cursor.offset:
            self._cursor.pending_merge_offset = self._cursor.offset
            return "merge"
        if self.resolve_poi(event.poi) == into:
            return "duplicate"
        if hash_id(event.poi) in self.merged_ids:
            raise EventValidationError("conflict", "into", "the POI has already been merged into another POI")
        self._merge_poi(event.poi, into)
        if not is_replica:
            self._editor.effects.corrections.append(event)
        return "merge"

    def import_poi(self, entry: ImportedPoi) -> None:
        imported = entry.metadata
        if imported.merged_into:
            into = self.resolve_poi(imported.merged_into)
            if hash_id(imported.poi) not in self.merged_ids and into != imported.poi:
                self._merge_poi(imported.poi, into)
            self._cursor.pending_merge_offset = self._cursor.offset
            return
        poi = self.resolve_poi(imported.poi)
        self._update_location(poi, imported, overwrites=False)
        if self._owns_poi(poi) and (row := self._edit_metadata(poi)):
            metadata = row.value or msgspec.structs.replace(imported, poi=poi)
            fields = {name: getattr(imported, name) for name in _FILLED_FIELDS if _is_unset(getattr(metadata, name))}
            visibility = imported.visibility if metadata.visibility == "auto" else metadata.visibility
            row.value = msgspec.structs.replace(metadata, visibility=visibility, **fields)

    def purge_poi(self, purge: PoiPurge) -> None:
        """Delete this partition's row of a POI that has no visitors left, and then its metadata."""
        row = self._editor.poi_tables.statistics.edit_row(encode_poi_key(purge.poi_key), self._cursor.offset)
        if not row or not row.value or not row.value.is_vacated:
            return
        row.value, self._cursor.erased_at = None, self._cursor.stream_time
        if purge.poi:
            self._editor.effects.forward_entry(PoiEventReplica(PoiMetadataEvent(purge.poi, deleted=True)))

    def take_changes(self) -> list[Row]:
        return self._locations.take_changes() + self._merges.take_changes()

    def shrink_cache(self, max_bytes: int) -> None:
        self._locations.shrink_cache(max_bytes)

    def _update_location(self, poi: str, source: PoiMetadata | PoiMetadataEvent, overwrites: bool) -> None:
        """Copy the location fields that `source` has. Unless `overwrites` is set, known fields are kept."""
        fields = {name: value for name in _LOCATION_FIELDS if (value := getattr(source, name)) is not None}
        if fields and (row := self._locations.edit_row(encode_poi_key(hash_id(poi)), self._cursor.offset)):
            location = row.value or PoiLocation(poi)
            fields = {name: value for name, value in fields.items() if overwrites or getattr(location, name) is None}
            row.value = msgspec.structs.replace(location, **fields)
            if self._poi_index is not None:
                _index_location(self._poi_index, row.value)

    def _delete_location(self, poi: str) -> None:
        if row := self._locations.edit_row(encode_poi_key(hash_id(poi)), self._cursor.offset):
            row.value = None
            if self._poi_index is not None:
                self._poi_index.remove_poi(poi)

    def _merge_poi(self, poi: str, into: str) -> None:
        """Record the merge. The other POI inherits the privacy and the missing metadata, but never `public`."""
        poi_key, editor = hash_id(poi), self._editor
        if merge_row := self._merges.edit_row(encode_poi_key(poi_key), self._cursor.offset):
            merge_row.value = self.merged_ids[poi_key] = into
        self._cursor.pending_merge_offset = self._cursor.offset
        self._delete_location(poi)
        row = editor.poi_tables.statistics.edit_row(encode_poi_key(poi_key), self._cursor.offset)
        if row and (statistics := row.value):
            editor.contributions.retain_private_votes(hash_id(into), statistics.retained_private_vote_count)
            row.value = statistics if statistics.visitor_count else None
        if self._owns_poi(poi) and (metadata_row := self._edit_metadata(poi)):
            if (metadata := metadata_row.value) and not metadata.merged_into:
                visibility = "private" if metadata.visibility == "private" else "auto"
                inherited = msgspec.structs.replace(metadata, poi=into, hidden=False, visibility=visibility)
                editor.effects.forward_entry(ImportedPoi(inherited))
            metadata_row.value = PoiMetadata(poi, hidden=True, merged_into=into)
            if editor.is_scoring:
                editor.effects.training_records.append(PoiReplacement(poi_key, hash_id(into)))

    def _update_metadata(self, metadata: PoiMetadata, event: PoiMetadataEvent) -> PoiMetadata:
        fields = {name: value for name in _OPTIONAL_FIELDS if (value := getattr(event, name)) is not None}
        fields["opening_hours"] = fields.get("opening_hours", metadata.opening_hours) or None
        is_private = self._editor.private_categories.has_private_name(metadata.categories + event.poi_categories)
        return msgspec.structs.replace(
            metadata,
            categories=event.poi_categories or metadata.categories,
            had_private_category=metadata.had_private_category or is_private,
            **fields,
        )

    def _edit_metadata(self, poi: str) -> CachedRow[PoiMetadata] | None:
        return self._editor.poi_tables.metadata.edit_row(encode_poi_key(hash_id(poi)), self._cursor.offset)

    def _owns_poi(self, poi: str) -> bool:
        return get_partition_index(poi, self._partition_count) == self._partition_index


def _index_location(poi_index: PoiIndex, location: PoiLocation) -> None:
    if location.lat is not None and location.lon is not None:
        poi_index.set_poi(location.poi, location.lat, location.lon, location.radius)


def _is_unset(value: object) -> bool:
    return value is None or value is False or value == ()
