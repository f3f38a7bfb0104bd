"""The stored format of models, updates and checkpoints: safetensors with a JSON header and a format version."""

from typing import TypeVar

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from trailcast.errors import TrailcastError, check_format_version
from trailcast.learners.core.weights import Rows, Weights

FORMAT_VERSION = 1
HeaderT = TypeVar("HeaderT")
Arrays = dict[str, np.ndarray]

# Stored tensor and section names. Changing one changes the format.
_FORMAT_TENSOR = "format"
_HEADER_TENSOR = "header"
_DENSE_SECTION = "dense"
_TABLES_SECTION = "tables"
_OVERWRITE_TABLES_SECTION = "facts"
_KEYS_SUFFIX = ".keys"


class MalformedDataError(TrailcastError):
    """Serialized data is corrupt or lacks a required tensor."""


def serialize_arrays(header: msgspec.Struct, arrays: Arrays, format_version: int = FORMAT_VERSION) -> bytes:
    """Encode `arrays` as safetensors, with `header` and the format version as two extra tensors."""
    tensors = arrays | {
        _FORMAT_TENSOR: np.array([format_version]),
        _HEADER_TENSOR: np.frombuffer(msgspec.json.encode(header), np.uint8),
    }
    return safetensors.numpy.save({name: np.asarray(array, order="C") for name, array in tensors.items()})


def deserialize_arrays(
    data: bytes, source_name: str, header_type: type[HeaderT], format_version: int = FORMAT_VERSION
) -> tuple[HeaderT, Arrays]:
    """Decode the output of `serialize_arrays`. `source_name` identifies the data in error messages.

    Raises `MalformedDataError` for corrupt data, and `TrailcastError` for a newer format version.
    """
    try:
        arrays = safetensors.numpy.load(data)
        check_format_version(source_name, int(arrays.pop(_FORMAT_TENSOR)[0]), format_version)
        return msgspec.json.decode(arrays.pop(_HEADER_TENSOR).tobytes(), type=header_type), arrays
    except (
        safetensors.SafetensorError,
        msgspec.DecodeError,
        LookupError,
        TypeError,
        ValueError,
        OverflowError,
    ) as error:
        raise MalformedDataError(f"{source_name} cannot be read: {error}") from None


def flatten_weights(weights: Weights, dtype: type[np.floating] = np.float32) -> Arrays:
    """Convert weights to arrays under their stored names, cast to `dtype`. Overwrite tables are never cast."""
    with np.errstate(over="ignore"):  # An overflow becomes infinity, which the reader's validation rejects.
        arrays = {f"{_DENSE_SECTION}/{name}": array.astype(dtype, copy=False) for name, array in weights.dense.items()}
        for name, rows in weights.tables.items():
            arrays |= _flatten_table(_TABLES_SECTION, name, rows.keys, rows.values.astype(dtype, copy=False))
    for name, rows in weights.overwrite_tables.items():
        arrays |= _flatten_table(_OVERWRITE_TABLES_SECTION, name, rows.keys, rows.values)
    return arrays


def unflatten_weights(arrays: Arrays) -> Weights:
    """Rebuild float32 weights from the output of `flatten_weights`. Other sections are ignored."""
    dense = extract_section(arrays, _DENSE_SECTION)
    return Weights(
        dense={name: dense[name].astype(np.float32, copy=False) for name in sorted(dense)},
        tables=_unflatten_tables(arrays, _TABLES_SECTION),
        overwrite_tables=_unflatten_tables(arrays, _OVERWRITE_TABLES_SECTION),
    )


def extract_section(arrays: Arrays, section: str) -> Arrays:
    """Return the arrays whose names start with `section/`, without that prefix."""
    prefix = f"{section}/"
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def add_section_prefix(section: str, arrays: Arrays) -> Arrays:
    """Return the arrays with `section/` prepended to each name."""
    return {f"{section}/{name}": array for name, array in arrays.items()}


def _flatten_table(section: str, name: str, keys: np.ndarray, values: np.ndarray) -> Arrays:
    return {f"{section}{_KEYS_SUFFIX}/{name}": keys, f"{section}/{name}": values}


def _unflatten_tables(arrays: Arrays, section: str) -> dict[str, Rows]:
    keys, values = extract_section(arrays, section + _KEYS_SUFFIX), extract_section(arrays, section)
    if incomplete := keys.keys() ^ values.keys():
        raise MalformedDataError(f"section {section!r} has {len(incomplete)} tables that lack either keys or values")
    return {name: Rows(keys[name], values[name].astype(np.float32, copy=False)) for name in sorted(keys)}
