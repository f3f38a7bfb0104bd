"""The `models` topic: versioned models, and a pointer to the served version."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import msgspec

from trailcast.errors import TrailcastError
from trailcast.fed_agg.messages import Model, ModelHeader
from trailcast.fed_agg.model_parts import ModelBase, PoiTables, decode_part, get_poi_tables, replace_poi_tables
from trailcast.learners.core.table_changes import TableChanges, apply_table_change
from trailcast.stream.kafka.stores.blob_store import BlobStore
from trailcast.stream.settings.kafka import KafkaSettings

SERVED_BLOB = "served"
"""The blob whose metadata is the served version."""
INSTALL_REQUEST_BLOB = "request"
"""On `updates`, a model that an operator asks to install. On `models`, the `InstallResult` of that request."""
ROUND_REQUEST_BLOB = "round-request"
"""The blob that a site's aggregator rewrites to make its shards train at once."""
PART_BLOB_PREFIX = "rows/"
TRAINING_BLOB_SUFFIX = ".training"
"""Each part of a model has a second blob, with the tables that workers do not need."""
_MODEL_BLOB_PREFIX = "model/"
T = TypeVar("T")


class _ReadRows(NamedTuple):
    last_part: str | None
    tables: PoiTables


class InstallResult(msgspec.Struct):
    """The response to an install request: the version that was served, or an error message."""

    request_id: str = msgspec.field(name="ticket")
    model_version: int = msgspec.field(name="model", default=0)
    error_message: str = msgspec.field(name="refusal", default="")


def get_model_blob_name(version: int) -> str:
    return f"{_MODEL_BLOB_PREFIX}{version}"


class ModelStore(BlobStore):
    """Reads the `models` topic. Properties reflect the manifests that have been polled so far."""

    def __init__(self, settings: KafkaSettings) -> None:
        super().__init__(settings, "models")
        self._recent_rows: list[_ReadRows] = []

    @property
    def versions(self) -> list[int]:
        """The retained versions, in ascending order."""
        names = (name for name in self.manifests if name.startswith(_MODEL_BLOB_PREFIX))
        return sorted(int(name.removeprefix(_MODEL_BLOB_PREFIX)) for name in names)

    @property
    def served_version(self) -> int:
        manifest = self.manifests.get(SERVED_BLOB)
        return msgspec.json.decode(manifest.metadata, type=int) if manifest else 0

    @property
    def candidate_version(self) -> int | None:
        latest_version = max(self.versions, default=0)
        return latest_version if latest_version > self.served_version else None

    @property
    def rollback_version(self) -> int:
        """The latest retained version with older weights than the served model's, or 0 if there is none.

        Comparing `weights_version` makes repeated rollbacks go further back instead of alternating.
        """
        served_version = self.served_version
        weights_versions = {
            version: self.get_header(version).weights_version for version in self.versions if version <= served_version
        }
        older = (
            version for version in weights_versions if weights_versions[version] < weights_versions[served_version]
        )
        return max(older, default=0)

    def get_install_result(self, request_id: str) -> InstallResult | None:
        """Return the response to `request_id`, or None if the aggregator has not responded."""
        manifest = self.manifests.get(INSTALL_REQUEST_BLOB)
        result = msgspec.json.decode(manifest.metadata, type=InstallResult) if manifest else None
        return result if result and result.request_id == request_id else None

    def get_publish_time(self, version: int) -> float:
        """Return when `version` was published, in seconds since the Unix epoch."""
        return self.manifests[get_model_blob_name(version)].time

    def get_header(self, version: int) -> ModelHeader:
        return msgspec.json.decode(self.manifests[get_model_blob_name(version)].metadata, type=ModelHeader)

    def read_required_blob(self, name: str) -> bytes | None:
        """Return the data of a blob that only the caller writes, or None if it does not exist."""
        data = self.read_blob(name)
        if data is None and name in self.manifests:
            raise TrailcastError(f"{name} on topic {self.topic} is incomplete; check whether the topic was truncated")
        return data

    def read_base(self, version: int) -> ModelBase | None:
        """Return the base of that model, or None if it is no longer retained. Version 0 is the untrained model."""
        if version == 0:
            return ModelBase(Model(), None)
        data = self.read_blob(get_model_blob_name(version))
        return ModelBase.from_bytes(data) if data else None

    def read_part(self, blob_name: str) -> TableChanges | None:
        data = self.read_blob(blob_name)
        return decode_part(data) if data else None

    def read_model(self, version: int) -> Model | None:
        """Return that model, or None if it is no longer retained.

        For the served model and the candidate, only the deltas since one of the last two models are read.
        """
        if not (base := self.read_base(version)) or not base.parts:
            return base.model if base else None
        start, part_names = _ReadRows(None, {}), base.parts.list_all_parts()
        for rows in self._recent_rows if version >= self.served_version else ():
            if (remaining_parts := base.parts.list_parts_after(rows.last_part)) is not None:
                start, part_names = rows, remaining_parts
        tables = dict(start.tables)
        for blob_name in (part + suffix for part in part_names for suffix in ("", TRAINING_BLOB_SUFFIX)):
            if (changes := self.read_part(blob_name)) is None:
                return None
            tables |= {name: apply_table_change(tables.get(name), change) for name, change in changes.items()}
        model = replace_poi_tables(base.model, tables)
        if part_names:
            self._recent_rows = [start, _ReadRows(base.parts.last_part, get_poi_tables(model))]
        return model

    def read_served_model(self) -> Model:
        return self.retry_served_read(self.read_model)

    def retry_served_read(self, read_version: Callable[[int], T | None]) -> T:
        """Return `read_version(served_version)`, and retry if a blob was replaced or rewritten during the read."""
        while (result := read_version(version := self.served_version)) is None:
            manifests = dict(self.manifests)
            self.refresh_manifests()
            if self.manifests == manifests:
                raise TrailcastError(
                    f"served model {version} on topic {self.topic} is incomplete; check whether the topic was truncated"
                )
        return result
