"""Splitting of JSON Lines and JSON arrays into documents, and their mapping to event records."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from trailcast.errors import TrailcastError
from trailcast.stream.files.chunk import RowChunk
from trailcast.stream.files.source import MAX_LINE_CHARACTERS, OVERSIZED_LINE, FileSource, build_line_limit_error
from trailcast.stream.schema.events import EventRecord, EventValidationError
from trailcast.stream.schema.records import RecordMapper, decode_lenient_json

DocumentBlocks = Iterator[tuple[Sequence[int], list[str]]]
"""Pairs of one-based line or record numbers and the corresponding JSON texts."""

TRAIL_KEYS = frozenset({"user", "day", "visits"})

_COMMENT_PREFIXES = ("#", "//", "```")
_SEPARATOR_PATTERN = re.compile(r"[\s,\[\]]*")
_RECORD_LIST_PATTERN = re.compile(r'"(\w{1,64})"\s*+:\s*+\[\s*+\{')


def read_lines(source: FileSource, encoding: str) -> DocumentBlocks:
    """Yield one document per line, skipping blank lines, comments and array punctuation."""
    with source.open_lines(encoding) as reader:
        while lines := reader.read_block():
            line_numbers = range(reader.line_count - len(lines) + 1, reader.line_count + 1)
            if "".join(["}\n", *lines, "{"]).count("}\n{") == len(lines) + 1:  # Every line is an object.
                yield line_numbers, lines
                continue
            documents_by_line = {
                line_number: text
                for line_number, line in zip(line_numbers, lines, strict=True)
                if (text := line if line is OVERSIZED_LINE else line.strip().removesuffix(",")) not in ("", "[", "]")
                and not text.startswith(_COMMENT_PREFIXES)
            }
            if documents_by_line:
                yield list(documents_by_line), list(documents_by_line.values())


def read_values(source: FileSource, encoding: str) -> DocumentBlocks:
    """Yield the elements of a JSON array, or consecutive JSON values that may each span lines."""
    decoder, text, document_count, open_array_count = json.JSONDecoder(), "", 0, 0
    with source.open_text(encoding) as file:
        while len(text) <= MAX_LINE_CHARACTERS and (block := file.read(MAX_LINE_CHARACTERS // 4)):
            text, start, documents = text + block, 0, []
            while separator := _SEPARATOR_PATTERN.match(text, start):
                open_array_count += separator[0].count("[") - separator[0].count("]")
                start = separator.end()
                try:
                    _, end = decoder.raw_decode(text, start)
                except (ValueError, RecursionError):
                    break
                documents.append(text[start:end])
                start = end
            if documents:
                yield range(document_count + 1, document_count + len(documents) + 1), documents
            text, document_count = text[start:], document_count + len(documents)
    if text or open_array_count:
        raise TrailcastError(
            f"{source.name} is not a valid JSON array: record {document_count + 1} is incomplete, malformed or too "
            f"long (maximum {MAX_LINE_CHARACTERS} characters); write one JSON object per line"
        )


def decode_object(document: str) -> dict[str, Any] | None:
    """Return the JSON object in `document`, or None if it holds anything else."""
    try:
        value = decode_lenient_json(document)
    except EventValidationError:
        return None
    return value if isinstance(value, dict) else None


def reject_wrapper_object(file_name: str, text: str) -> None:
    """Raise `TrailcastError` if `text`, the start of a file, is an object that holds a list of records."""
    if text.lstrip().startswith("{") and (key_match := _RECORD_LIST_PATTERN.search(text)):
        raise TrailcastError(
            f"{file_name} is one JSON object, with a list of records in {key_match[1]!r}; pass that list as JSON "
            f"Lines, such as the output of `jq -c '.{key_match[1]}[]'`, and name nested fields with --columns, "
            "such as poi=venue.id"
        )


def read_chunks(read_documents: Callable[[], DocumentBlocks], mapper: RecordMapper) -> Iterator[RowChunk]:
    """Yield one record per document. Keys are matched to fields separately for each document."""
    for line_numbers, documents in read_documents():
        chunk = RowChunk(line_numbers=line_numbers, columns={})
        if OVERSIZED_LINE in documents:
            chunk.errors[documents.index(OVERSIZED_LINE)] = build_line_limit_error()
        chunk.records = chunk.map_rows(mapper.map_json, documents, default=EventRecord())
        yield chunk


def read_trail_chunks(read_documents: Callable[[], DocumentBlocks]) -> Iterator[RowChunk]:
    """Yield one record per visit in the trails that Trailcast wrote."""
    mapper = RecordMapper()
    for document_numbers, documents in read_documents():
        line_numbers, visits = [], []
        for line_number, document in zip(document_numbers, documents, strict=True):
            trail = decode_object(document) or {}
            for visit in trail["visits"] if isinstance(trail.get("visits"), list) else [None]:
                line_numbers.append(line_number)
                # A trail's times are local, even if their offset is zero.
                visits.append(visit | {"user": trail.get("user"), "timezone": "UTC"} if type(visit) is dict else None)
        chunk = RowChunk(line_numbers=line_numbers, columns={})
        chunk.records = chunk.map_rows(mapper.map_mapping, visits, default=EventRecord())
        yield chunk
