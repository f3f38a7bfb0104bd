"""Repeatable access to a file or standard input, with transparent gzip decompression."""

import codecs
import gzip
import io
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from trailcast.errors import TrailcastError
from trailcast.stream.schema.events import EventValidationError

BLOCK_CHARACTERS = 2**17
MAX_LINE_CHARACTERS = 2**20
"""A longer line is an invalid row."""
MAX_SKIPPED_CHARACTERS = 2**26
"""A longer line stops the reading of its file."""
OVERSIZED_LINE = "\0oversized line\n"
"""Replaces a line of more than `MAX_LINE_CHARACTERS`."""

_GZIP_MAGIC = b"\x1f\x8b"


class LineReader:
    """Reads lines in bounded memory. `line_count` is the number of lines returned so far."""

    def __init__(self, name: str, file: io.TextIOWrapper) -> None:
        self._name, self._file = name, file
        self.line_count = 0

    def read_block(self) -> list[str]:
        """Return the lines that start within the next `BLOCK_CHARACTERS`."""
        lines = io.StringIO(self._file.read(BLOCK_CHARACTERS)).readlines()
        line_start = lines.pop() if lines and not lines[-1].endswith("\n") else ""
        self.line_count += len(lines)
        return lines + self.read_line(line_start)

    def read_line(self, line_start: str = "") -> list[str]:
        """Return the next line as a list, which is empty at the end of the file."""
        if not (line := line_start + self._file.readline(MAX_LINE_CHARACTERS + 1)):
            return []
        self.line_count += 1
        if (length := len(line)) <= MAX_LINE_CHARACTERS:
            return [line]
        while line and not line.endswith("\n"):
            line = self._file.readline(MAX_LINE_CHARACTERS)
            if (length := length + len(line)) > MAX_SKIPPED_CHARACTERS:
                raise TrailcastError(f"{self._name} line {self.line_count}: {build_line_limit_error().detail}")
        return [OVERSIZED_LINE]


def build_line_limit_error() -> EventValidationError:
    return EventValidationError("limit", None, f"the line is too long (maximum {MAX_LINE_CHARACTERS} characters)")


@dataclass(frozen=True)
class FileSource:
    """The regular file at `path`. `name` identifies it in messages."""

    name: str
    path: Path

    @contextmanager
    def open_binary(self) -> Iterator[io.BufferedReader | gzip.GzipFile]:
        try:
            with self.path.open("rb") as file:
                yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise TrailcastError(f"{self.name} is corrupt or truncated ({error}); copy it again") from None

    def read_magic(self) -> bytes:
        """Return the first four bytes, after decompression."""
        with self.open_binary() as file:
            return file.read(4)

    @contextmanager
    def open_text(self, encoding: str) -> Iterator[io.TextIOWrapper]:
        """Open the file as text. A byte order mark overrides `encoding`, and an empty `encoding` means UTF-8.

        Undecodable bytes become lone surrogates, so that only the affected rows are rejected.
        """
        with self.open_binary() as file:
            if file.peek(3).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                encoding = "utf-16"
            elif file.peek(3).startswith(codecs.BOM_UTF8):
                encoding = "utf-8-sig"
            try:
                yield io.TextIOWrapper(file, encoding or "utf-8", errors="surrogateescape")
            except UnicodeError:
                raise TrailcastError(
                    f"{self.name} cannot be decoded as {encoding}; pass the correct --encoding"
                ) from None

    @contextmanager
    def open_lines(self, encoding: str) -> Iterator[LineReader]:
        with self.open_text(encoding) as file:
            yield LineReader(self.name, file)


@contextmanager
def open_source(path: Path) -> Iterator[FileSource]:
    """Yield a source for `path`. Standard input (`-`) and pipes are first copied to a temporary file."""
    is_stdin = str(path) == "-"
    if not is_stdin and not path.exists():
        raise TrailcastError(f"{path}: there is no such file")
    if not is_stdin and path.is_file():
        yield FileSource(str(path), path)
        return
    with tempfile.NamedTemporaryFile(prefix="trailcast-") as temporary_file:
        if is_stdin:
            shutil.copyfileobj(sys.stdin.buffer, temporary_file)
        else:
            with path.open("rb") as pipe:
                shutil.copyfileobj(pipe, temporary_file)
        temporary_file.flush()
        yield FileSource("standard input" if is_stdin else str(path), Path(temporary_file.name))
