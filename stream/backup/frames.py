"""Files of length-prefixed byte strings, compressed with Zstandard. They are read and written as streams."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from struct import Struct

import zstandard

_LENGTH_PREFIX = Struct(">I")
_COMPRESSION_LEVEL = 1


def append_frames(path: Path, frames: Iterable[bytes]) -> None:
    """Append `frames` to the file at `path`. A new file has mode 0600."""
    path.touch(0o600)
    with zstandard.open(path, "ab", zstandard.ZstdCompressor(_COMPRESSION_LEVEL)) as file:
        for frame in frames:
            file.write(_LENGTH_PREFIX.pack(len(frame)) + frame)


def read_frames(path: Path) -> Iterator[bytes]:
    with io.BufferedReader(zstandard.open(path, "rb")) as file:
        while prefix := file.read(_LENGTH_PREFIX.size):
            yield file.read(*_LENGTH_PREFIX.unpack(prefix))
