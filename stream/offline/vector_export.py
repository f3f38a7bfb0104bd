"""Export of vectors to files that gensim and NumPy can load."""

import os
import re
from functools import partial
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

import numpy as np

_ESCAPED_CHARACTERS = re.compile(r"[%\s\x00-\x1f\x7f]")
_BLOCK_ROW_COUNT = 256


def open_private_file(path: Path) -> BinaryIO:
    """Create or truncate `path` for writing, with mode 0600. A device or pipe keeps its mode."""
    file = open(path, "wb", opener=partial(os.open, mode=0o600))  # noqa: SIM115
    if path.is_file():
        path.chmod(0o600)
    return file


def write_vectors(path: Path | str, ids: list[str], vectors: np.ndarray) -> None:
    """Write word2vec's text format to `path`, or the arrays `ids` and `vectors` if its suffix is `.npz`."""
    path, vectors = Path(path), np.asarray(vectors, np.float32)
    if len(ids) != len(vectors):
        raise ValueError(f"vectors: expected one row for each of {len(ids)} ids, got {len(vectors)} rows")
    if non_finite_count := np.count_nonzero(~np.isfinite(vectors)):
        raise ValueError(f"vectors: expected finite values, got {non_finite_count} that are NaN or infinite")
    with open_private_file(path) as file:
        if path.suffix.lower() == ".npz":
            np.savez(file, ids=np.array(ids, str), vectors=vectors)
            return
        file.write(b"%d %d\n" % vectors.shape)
        for start in range(0, len(ids), _BLOCK_ROW_COUNT):
            block = slice(start, start + _BLOCK_ROW_COUNT)
            rows = zip(ids[block], _format_rows(vectors[block]), strict=True)
            file.writelines(b"%b%b\n" % (escape_id(poi_id).encode(), values) for poi_id, values in rows)


def escape_id(poi_id: str) -> str:
    """Percent-encode whitespace, control characters and `%`, making the id one token. `unquote` is the inverse.

    >>> escape_id("Café 100%")
    'Café%20100%25'
    """
    return _ESCAPED_CHARACTERS.sub(lambda match: quote(match[0]), poi_id)


def _format_rows(vectors: np.ndarray) -> list[bytes]:
    """Format each value as " %.6f", and return one byte string for each row.

    Values below 1000 are formatted one digit column at a time for the whole block. That is about four times as fast as
    the `%` operator, and formatting is a large part of the run time of `trailcast embed`.
    """
    if np.abs(vectors).max(initial=0) >= 1000:
        return [b"".join(b" %.6f" % value for value in row) for row in vectors.tolist()]
    remaining = np.rint(np.abs(vectors, dtype=np.float64) * 10**6).astype(np.uint32)
    text = np.zeros((*vectors.shape, 12), np.uint8)  # The layout is " -123.456789"; omitted characters are zero bytes.
    text[..., 0], text[..., 1], text[..., 5] = ord(" "), (vectors < 0) * np.uint8(ord("-")), ord(".")
    for column in (11, 10, 9, 8, 7, 6, 4, 3, 2):
        quotient = remaining // 10
        digit = remaining - quotient * 10 + ord("0")
        text[..., column] = digit if column >= 4 else digit * (remaining > 0)  # Omits leading zeros.
        remaining = quotient
    return [row.tobytes().translate(None, b"\0") for row in text]
