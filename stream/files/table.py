"""Input tables: detection of each file's format and columns, and reading of its rows."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from trailcast.errors import TrailcastError, UsageError
from trailcast.stream.files import delimited, json_records, presets
from trailcast.stream.files.cells import CellCleaner
from trailcast.stream.files.chunk import RowChunk
from trailcast.stream.files.file_time_format import FileTimeFormat
from trailcast.stream.files.parquet import ParquetFile
from trailcast.stream.files.source import OVERSIZED_LINE, FileSource, build_line_limit_error, open_source
from trailcast.stream.schema.columns import TIME_FIELDS, match_columns, normalize_column_name
from trailcast.stream.schema.records import RecordMapper
from trailcast.stream.schema.timestamps import TimeParser, get_timezone
from trailcast.stream.schema.values import format_scalar, is_empty
from trailcast.stream.settings.input import InputSettings

ChunkReader = Callable[[], Iterator[RowChunk]]

# Limits of the file prefix that format detection reads.
_MAX_SAMPLE_LINES = 40
_MAX_SAMPLE_CHARACTERS = 1 << 18
_PARQUET_MAGIC = b"PAR1"
# ZIP (including .xlsx), .xls, Zstandard, xz and bzip2.
_UNSUPPORTED_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x28\xb5\x2f\xfd", b"\xfd7zX", b"BZh9")

log = logging.getLogger(__name__)


class InputTable:
    """One input file, whose format and columns are detected on construction.

    Attributes:
        name: The file's name in messages.
        preset: The configured or detected dataset layout, or `NO_PRESET`.
        column_names: The file's columns, or the keys of its first records.
        is_delimited: Whether the file is delimited text, for which `column_names` is complete.
        time_parser: Parses the times of the file's rows.
    """

    def __init__(self, source: FileSource, settings: InputSettings) -> None:
        self.name, self._source, self._settings = source.name, source, settings
        self.preset = presets.PRESETS_BY_NAME[settings.preset.lower()]
        self.column_names: Sequence[str] = ()
        self.is_delimited = False
        self._is_poi_table = self._is_position_table = False
        self._read_raw_chunks = self._detect_format()
        zone_name = settings.timezone or self.preset.timezone
        time_format = FileTimeFormat(self.name, self._read_raw_chunks, settings.time_format, self.preset.date_order)
        self.time_parser = TimeParser(get_timezone(zone_name) if zone_name else None, time_format)

    def read_chunks(self) -> Iterator[RowChunk]:
        """Yield the rows with the preset's transform applied."""
        transform_chunk = self.preset.build_transform and self.preset.build_transform(self._source.path.parent)
        cleaner = CellCleaner(self._read_raw_chunks)
        for chunk in self._read_raw_chunks():
            if transform_chunk:
                chunk = transform_chunk(chunk if self.is_delimited else chunk.convert_to_text())
            if self.is_delimited or transform_chunk:
                cleaner.clean_chunk(chunk)
            if self._is_poi_table:
                self._mark_as_poi_metadata(chunk)
            if chunk.row_count:
                yield chunk

    def _mark_as_poi_metadata(self, chunk: RowChunk) -> None:
        chunk.records, pois = list(chunk.build_records()), []
        for record in chunk.records:
            if record.type is None and record.user is None:
                record.type, record.poi = "poi", record.id if record.poi is None else record.poi
                pois += [] if is_empty(record.poi) else [format_scalar(record.poi)]
        # Many duplicates indicate a visit table whose user and time columns were not recognized.
        if len(set(pois)) < 0.9 * len(pois) - 2:
            raise TrailcastError(
                f"{self.name} has no column for user or time, and too many duplicate POIs for a POI metadata table "
                f"({len(set(pois))} distinct in {len(pois)} rows); pass --columns user=NAME,time=NAME"
            )

    def _detect_format(self) -> ChunkReader:
        source, encoding = self._source, self._settings.encoding
        if (magic := source.read_magic()) == _PARQUET_MAGIC:
            return self._build_parquet_reader()
        if magic in _UNSUPPORTED_MAGICS:
            raise TrailcastError(f"{self.name} is a workbook or an archive; extract it, or save it as CSV")
        with source.open_text(encoding) as file:
            sample = file.read(_MAX_SAMPLE_CHARACTERS)
        lines = sample.split("\n")[:_MAX_SAMPLE_LINES]
        prefix = "".join("".join(lines).split())[:2]
        if not prefix or any(json_records.decode_object(line.strip().removesuffix(",")) is not None for line in lines):
            return self._build_json_reader(partial(json_records.read_lines, source, encoding), sample)
        if prefix in ("[{", "[]", '{"'):
            return self._build_json_reader(partial(json_records.read_values, source, encoding), sample)
        with source.open_lines(encoding) as reader:
            if reader.read_block()[0] is OVERSIZED_LINE:
                raise TrailcastError(f"{self.name} line 1: {build_line_limit_error().detail}")
        return self._build_delimited_reader(lines)

    def _build_parquet_reader(self) -> ChunkReader:
        column_pairs = [*self._settings.column_pairs, *self.preset.column_pairs]
        file = ParquetFile(self._source, [name for _, name in column_pairs if "." in name])
        self.column_names = file.column_names
        self._apply_column_mapping(column_indices := match_columns(self.column_names, column_pairs))
        return partial(file.read_chunks, column_indices)

    def _build_json_reader(self, read_documents: Callable[[], json_records.DocumentBlocks], sample: str) -> ChunkReader:
        column_pairs = [*self._settings.column_pairs, *self.preset.column_pairs]
        try:
            _, documents = next(read_documents(), ((), []))
        except TrailcastError:
            json_records.reject_wrapper_object(self.name, sample)
            raise
        mapper = RecordMapper(column_pairs)
        first_records = map(mapper.flatten_paths, filter(None, map(json_records.decode_object, documents)))
        self.column_names = list(dict.fromkeys(key for record in first_records for key in record))
        if json_records.TRAIL_KEYS.issubset(self.column_names):
            log.info("Reading %s: trails", self.name)
            return partial(json_records.read_trail_chunks, read_documents)
        column_indices = match_columns(self.column_names, column_pairs)
        if len(documents) == 1 and not column_indices.keys() & {"user", "poi"}:
            json_records.reject_wrapper_object(self.name, sample)
        self._apply_column_mapping(column_indices)
        return partial(json_records.read_chunks, read_documents, mapper)

    def _build_delimited_reader(self, lines: list[str]) -> ChunkReader:
        column_pairs = self._settings.column_pairs
        header = delimited.find_header(lines, lambda names: len(match_columns(names, column_pairs)))
        is_headerless = len(match_columns(header.column_names, column_pairs)) < 2
        if column_pairs and all(name.isdecimal() for _, name in column_pairs):  # --columns gives one-based indices.
            header = delimited.find_header(lines, len)
            column_numbers = [str(index + 1) for index in range(len(header.column_names))]
            header = header._replace(line_count=0, column_names=column_numbers)
        elif self.preset is presets.NO_PRESET:
            if is_headerless:
                self.preset = presets.detect_preset_by_rows(lines)
            else:
                self.preset = presets.detect_preset_by_header(header.column_names, self._source.path.parent)
        if is_headerless and self.preset.positional_fields:
            fields = self.preset.positional_fields.split()
            header = delimited.Header(line_count=0, delimiter=self.preset.delimiter, column_names=fields)
            column_indices = {field: index for index, field in enumerate(fields) if field != presets.IGNORED_COLUMN}
        else:
            column_indices = match_columns(header.column_names, [*column_pairs, *self.preset.column_pairs])
        self.column_names, self.is_delimited = header.column_names or [""], True
        self._apply_column_mapping(column_indices)
        return partial(delimited.read_chunks, self._source, self._settings.encoding, header, column_indices)

    def _apply_column_mapping(self, column_indices: dict[str, int]) -> None:
        """Classify the table and log its mapping. Raise `TrailcastError` if a required column is missing."""
        fields = column_indices.keys()
        has_time = bool(fields & {*TIME_FIELDS, "date"})
        # In a POI metadata table, `id` may be the POI id.
        self._is_poi_table = (
            bool(fields & {"poi", "id"}) and len(fields) > 1 and not fields & {"user", "type"} and not has_time
        )
        # App events need no POI, and the TalkingData preset derives it from the coordinates.
        has_poi = bool(fields & {"poi", "app_categories"}) or self.preset.name == "talkingdata"
        # A table with POI categories holds visits whose POI column was not recognized.
        if not has_poi and fields >= {"user", "lat", "lon"} and "poi_categories" not in fields:
            has_poi = self._is_position_table = True
        presence_by_field = {"user": "user" in fields, "poi": has_poi, "time": has_time}
        missing_fields = [field for field, is_present in presence_by_field.items() if not is_present]
        if self.column_names and missing_fields and not self._is_poi_table and "type" not in fields:
            actual_columns = ", ".join(repr(name[:40]) for name in self.column_names[:30])
            raise TrailcastError(
                f"{self.name} has no column for {' or '.join(missing_fields)} among {actual_columns}; "
                f"pass --columns {','.join(f'{field}=NAME' for field in missing_fields)}"
            )
        self._log_column_mapping(column_indices)

    def _log_column_mapping(self, column_indices: dict[str, int]) -> None:
        descriptions = [f"the {self.preset.name} preset"] if self.preset.name else []
        if self._is_poi_table:
            descriptions.append("POI metadata")
        if self._is_position_table:
            descriptions.append("GPS fixes, since no column is recognized as poi")
        for field, index in column_indices.items():
            if self.column_names[index] != field:
                descriptions.append(f"{field}={self.column_names[index]}")
        if descriptions:
            log.info("Reading %s: %s", self.name, ", ".join(descriptions))


@contextmanager
def open_tables(paths: Sequence[str | Path], settings: InputSettings) -> Iterator[list[InputTable]]:
    """Open all `paths` at once, so that an invalid path or column fails before any file is read in full."""
    files = presets.resolve_event_files([Path(path) for path in paths])
    if directory := next((path for path in files if path.is_dir()), None):
        raise TrailcastError(f"{directory} is a directory; pass the files that it contains")
    with ExitStack() as stack:
        tables = [InputTable(stack.enter_context(open_source(path)), settings) for path in files]
        _validate_column_pairs(tables, settings)
        if len({table.preset.collapses_repeated_visits for table in tables}) > 1:
            raise UsageError("the Tsinghua trace cannot be read together with files of another layout")
        yield tables


def _validate_column_pairs(tables: Sequence[InputTable], settings: InputSettings) -> None:
    """Check that each column named by `--columns` occurs in one of `tables`."""
    normalized_names = {normalize_column_name(name) for table in tables for name in table.column_names}
    for field, name in settings.column_pairs:
        if name and normalize_column_name(name) not in normalized_names:
            if all(table.is_delimited for table in tables):
                raise UsageError(f"--columns {field}={name}: no file has that column, only {tables[0].column_names}")
            log.warning("--columns %s=%s: none of the first records has that field", field, name)
