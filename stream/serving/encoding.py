"""Writes a batch of recommendations as JSON, from arrays. The records decode as `schema.outputs.Recommendation`."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import msgspec
import numpy as np

from trailcast.learners.catalog.catalog import Catalog
from trailcast.learners.catalog.vocabulary import Vocabulary
from trailcast.learners.kernels.jit import compile_inline_kernel, compile_kernel_without_refcount
from trailcast.learners.serving.rankings import LIST_COUNT, POIS, Rankings

SCORE_SCALE = 10**6
"""Scores are rounded down to six decimals, so that their sum never exceeds 1."""
_HEADER_FIELD_COUNT = 3
_MAX_ITEM_BYTES, _MAX_RECORD_BYTES = 40, 400  # Excluding the encoded strings, and the items of a record.
_ZERO, _NEWLINE, _POINT, _COMMA, _BRACE = b"0\n.,}"
_encode_lines = msgspec.json.Encoder().encode_lines


class _Strings(NamedTuple):
    """String `i` is `text[starts[i] : starts[i + 1] - 1]`. A newline follows each."""

    text: np.ndarray
    starts: np.ndarray


def _index_lines(lines: bytes) -> _Strings:
    text = np.frombuffer(b"\n" + lines, np.uint8)
    return _Strings(text, (text == _NEWLINE).nonzero()[0] + 1)


# The constant parts of a record. The indices below are those of the first of each kind.
_LITERALS = _index_lines(
    b'{"user":\n,"after":\n,"time":\n,"model":\n'
    b',"pois":[\n],"poi_categories":[\n],"app_categories":[\n'
    b'],"next_visit_in":\n,"departure_in":\n{"p10":\n,"p50":\n,"p90":\nnull\n'
)
_HEADER_KEY, _MODEL_KEY, _LIST_KEY, _TIME_KEY, _QUANTILE_KEY, _NULL = 0, 3, 4, 7, 9, 12
_POI_KEY, _CATEGORY_KEY, _SCORE_KEY = (
    np.frombuffer(key, np.uint8) for key in (b'{"poi":', b'{"category":', b',"score":')
)


@compile_inline_kernel
def _write_bytes(out: np.ndarray, offset: int, text: np.ndarray) -> int:
    target = out[offset:]
    for index in range(len(text)):
        target[index] = text[index]
    return offset + len(text)


@compile_kernel_without_refcount
def _write_string(out: np.ndarray, offset: int, strings: _Strings, index: int) -> int:
    return _write_bytes(out, offset, strings.text[strings.starts[index] : strings.starts[index + 1] - 1])


@compile_kernel_without_refcount
def _write_integer(out: np.ndarray, offset: int, value: int) -> int:
    """Write `value`, which must not be negative."""
    stop, remainder = offset + 1, value // 10
    while remainder > 0:
        stop, remainder = stop + 1, remainder // 10
    for index in range(stop - 1, offset - 1, -1):
        out[index], value = _ZERO + value % 10, value // 10
    return stop


@compile_inline_kernel
def _write_score(out: np.ndarray, offset: int, score: np.floating) -> int:
    """Write `score`, from 0 to 1, with at most six decimals and at least one."""
    value, ten, target = np.uint64(np.float64(score) * SCORE_SCALE), np.uint64(10), out[offset:]
    for index in range(7, 1, -1):
        target[index], value = _ZERO + np.uint8(value % ten), value // ten
    target[0], target[1], length = _ZERO + np.uint8(value), _POINT, 8
    while length > 3 and target[length - 1] == _ZERO:
        length -= 1
    return offset + length


@compile_inline_kernel
def _write_times(out: np.ndarray, offset: int, literals: _Strings, times: np.ndarray) -> int:
    for target in range(len(times)):
        offset = _write_string(out, offset, literals, _TIME_KEY + target)
        if times[target, 0] < 0:
            offset = _write_string(out, offset, literals, np.int64(_NULL))
            continue
        for level in range(times.shape[1]):
            offset = _write_integer(
                out, _write_string(out, offset, literals, _QUANTILE_KEY + level), times[target, level]
            )
        out[offset], offset = _BRACE, offset + 1
    return offset


@compile_kernel_without_refcount
def write_records(
    out: np.ndarray,
    literals: _Strings,
    names: tuple[_Strings, _Strings, _Strings],
    model_version: int,
    labels: np.ndarray,
    scores: np.ndarray,
    times: np.ndarray,
) -> int:
    """Write one line for each query to `out`, and return the total length.

    `names[POIS]` holds the header fields of all queries, and then their POI ids in order. The others are vocabularies.
    """
    offset, poi_index = np.int64(0), _HEADER_FIELD_COUNT * len(times)
    for query in range(len(times)):
        for field in range(_HEADER_FIELD_COUNT):
            offset = _write_string(out, offset, literals, _HEADER_KEY + field)
            offset = _write_string(out, offset, names[POIS], _HEADER_FIELD_COUNT * query + field)
        offset = _write_integer(out, _write_string(out, offset, literals, np.int64(_MODEL_KEY)), model_version)
        for kind in range(LIST_COUNT):
            offset, strings = _write_string(out, offset, literals, _LIST_KEY + kind), names[kind]
            for rank in range(labels.shape[2]):
                if labels[kind, query, rank] < 0:
                    break
                out[offset] = _COMMA
                offset = _write_bytes(out, offset + (rank > 0), _POI_KEY if kind == POIS else _CATEGORY_KEY)
                offset = _write_string(out, offset, strings, poi_index if kind == POIS else labels[kind, query, rank])
                offset, poi_index = _write_bytes(out, offset, _SCORE_KEY), poi_index + (kind == POIS)
                offset = _write_score(out, offset, scores[kind, query, rank])
                out[offset], offset = _BRACE, offset + 1
        offset = _write_times(out, offset, literals, times[query])
        out[offset], out[offset + 1], offset = _BRACE, _NEWLINE, offset + 2
    return offset  # type: ignore[return-value]


class _EncodedVocabulary:
    """The JSON strings of a vocabulary's names, and the length of the longest."""

    def __init__(self) -> None:
        self._version = -1

    def synchronize_names(self, vocabulary: Vocabulary) -> None:
        if self._version != vocabulary.version:
            self._version, self.strings = vocabulary.version, _index_lines(_encode_lines(vocabulary.names))
            self.max_bytes = int(np.diff(self.strings.starts).max())


class RecommendationEncoder:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._poi_names, self._app_names = _EncodedVocabulary(), _EncodedVocabulary()

    def encode_records(
        self, header_fields: Sequence[tuple[str, str, str]], model_version: int, rankings: Rankings, times: np.ndarray
    ) -> list[bytes]:
        """Return the JSON of each query in `rankings`, whose catalog must not have changed since.

        Args:
            header_fields: The `user`, `after` and `time` of each query.
            model_version: The `model` of all queries.
            rankings: The lists of each query.
            times: A result of `TimeModel.predict_batch`.
        """
        poi_names, app_names, rows = self._poi_names, self._app_names, rankings.labels[POIS]
        poi_names.synchronize_names(self._catalog.poi_vocabulary)
        app_names.synchronize_names(self._catalog.app_vocabulary)
        ids = _index_lines(
            _encode_lines(
                [*chain.from_iterable(header_fields), *map(self._catalog.poi_ids.get_id, rows[rows >= 0].tolist())]
            )
        )
        rank_bytes = LIST_COUNT * _MAX_ITEM_BYTES + poi_names.max_bytes + app_names.max_bytes
        out = np.empty(len(ids.text) + rows.size * rank_bytes + len(rows) * _MAX_RECORD_BYTES, np.uint8)
        length = write_records(
            out, _LITERALS, (ids, poi_names.strings, app_names.strings), model_version, *rankings, times
        )
        return out[: length - 1].tobytes().split(b"\n")
