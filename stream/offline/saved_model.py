"""A model directory: the weights and, if a replay wrote it, the user histories and POI statistics."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from trailcast.errors import TrailcastError
from trailcast.fed_agg.messages import Model
from trailcast.learners.catalog.catalog import Catalog
from trailcast.learners.location_trails.tables import get_poi_vectors
from trailcast.stream.backup.directory import Backup, is_backup
from trailcast.stream.offline.vector_export import open_private_file, write_vectors
from trailcast.stream.schema.codec import VersionedCodec
from trailcast.stream.settings import Settings


class SavedState(msgspec.Struct):
    """The rows of each partition, and the settings, by name, that determine their content and visibility."""

    partitions: list[dict[bytes, bytes]] = []
    settings: dict[str, Any] = {}

    @classmethod
    def from_partitions(cls, partitions: list[dict[bytes, bytes]], settings: Settings) -> "SavedState":
        groups = (settings.windows, settings.privacy, settings.embedding, settings.scorer, settings.random)
        values = {name: value for group in groups for name, value in msgspec.structs.asdict(group).items()}
        return cls(partitions, values | {"timezone": settings.inputs.timezone})


_STATE_CODEC: VersionedCodec[SavedState] = VersionedCodec("a saved replay state", 1, SavedState)
_MODEL_FILE = "model.safetensors"
_STATE_FILE = "state.msgpack"


def save_model(directory: Path, model: Model, state: SavedState | None = None) -> None:
    """Write `model` and `state`, with mode 0600. Without `state`, an existing state file is deleted."""
    directory.mkdir(parents=True, exist_ok=True)
    with open_private_file(directory / _MODEL_FILE) as file:
        file.write(model.to_bytes())
    if state is None:
        (directory / _STATE_FILE).unlink(missing_ok=True)
    else:
        with open_private_file(directory / _STATE_FILE) as file:
            file.write(_STATE_CODEC.encode(state))


def load_model(directory: Path) -> tuple[Model, SavedState]:
    """Read a model directory, the output directory of a replay, or a backup."""
    if is_backup(directory):
        backup = Backup(directory)
        partitions = [dict(backup.read_rows(index)) for index in range(backup.manifest.partition_count)]
        return backup.read_model(), SavedState(partitions, backup.manifest.settings | {"partitions": len(partitions)})
    directory = directory / "model" if (directory / "model" / _MODEL_FILE).exists() else directory
    if not (directory / _MODEL_FILE).exists():
        raise TrailcastError(
            f"{directory} has no {_MODEL_FILE}; pass a directory that `replay`, `model export` or `backup` wrote"
        )
    state = (
        _STATE_CODEC.decode((directory / _STATE_FILE).read_bytes())
        if (directory / _STATE_FILE).exists()
        else SavedState()
    )
    return Model.from_bytes((directory / _MODEL_FILE).read_bytes()), state


def save_vectors(paths: Iterable[Path], model: Model, catalog: Catalog, settings: Settings) -> None:
    """Write the LocationTrails vectors of the POIs that `model` was trained on to each of `paths`."""
    ids_and_keys = sorted(
        (metadata.poi, key)
        for key in model.last_updated_versions.keys.tolist()
        if (metadata := catalog.get_metadata(key))
    )
    keys = np.array([key for _, key in ids_and_keys], np.int64)
    vectors = get_poi_vectors(model.weights, keys, settings.embedding, settings.random.seed)
    for path in paths:
        write_vectors(path, [poi for poi, _ in ids_and_keys], vectors)
