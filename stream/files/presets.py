"""Layouts of public datasets, detected by header or, for headerless files, by row pattern."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from trailcast.stream.files import app_datasets
from trailcast.stream.files.chunk import ChunkTransform, RowChunk
from trailcast.stream.schema.columns import normalize_column_name
from trailcast.stream.schema.time_formats import DAY_FIRST

IGNORED_COLUMN = "-"

# Matches the hyphens between categories, but not those within names such as "Tex-Mex".
_CATEGORY_SEPARATOR_PATTERN = re.compile(r"(?<!\bNon)(?<!\bTex)(?<!\bPop)(?<!\bGluten)-(?![a-z])")


@dataclass(frozen=True)
class Preset:
    """The layout of one public dataset.

    Attributes:
        headers: Alternative sets of space-separated column names that identify the dataset.
        column_pairs: (field, column name) mappings that take precedence over the standard aliases.
        row_pattern: The regular expression that identifies a row of a headerless file.
        positional_fields: The space-separated fields of a headerless file; `IGNORED_COLUMN` skips a column.
        delimiter: The delimiter of a headerless file.
        timezone: The IANA time zone in which the data was collected.
        date_order: The date order to use if the file's dates are ambiguous.
        event_files: The possible names of the event table in the dataset's directory.
        lookup_files: The names of the lookup tables in the same directory.
        build_transform: Takes that directory, and returns a function that is applied to each chunk.
        collapses_repeated_visits: Whether consecutive visits to one POI on one day become app events.
    """

    name: str
    headers: tuple[str, ...] = ()
    column_pairs: tuple[tuple[str, str], ...] = ()
    row_pattern: str = ""
    positional_fields: str = ""
    delimiter: str = "\t"
    timezone: str = ""
    date_order: str = ""
    event_files: tuple[str, ...] = ()
    lookup_files: tuple[str, ...] = ()
    build_transform: Callable[[Path], ChunkTransform] | None = None
    collapses_repeated_visits: bool = False


def _transform_foursquare_chunk(chunk: RowChunk) -> RowChunk:
    """Decode surrogate-escaped category bytes as Latin-1. The published files use Latin-1, and many copies UTF-8."""
    chunk.columns["poi_categories"] = [
        re.sub("[\udc80-\udcff]", lambda match: chr(ord(match[0]) & 0xFF), cell)
        for cell in chunk.get_column("poi_categories")
    ]
    return chunk


def _transform_context_trails_chunk(chunk: RowChunk) -> RowChunk:
    """In the POI table, treat -1 as a missing value and split categories at hyphens."""
    if "user" in chunk.columns:
        return chunk
    for field in chunk.columns.keys() & {"lat", "lon", "poi_categories"}:
        chunk.columns[field] = ["" if re.fullmatch(r"-1([.,]0*)?", cell) else cell for cell in chunk.columns[field]]
    category_cells = chunk.get_column("poi_categories")
    chunk.columns["poi_categories"] = [_CATEGORY_SEPARATOR_PATTERN.sub("|", cell) for cell in category_cells]
    return chunk


NO_PRESET = Preset("")
PRESETS = (
    Preset(
        "foursquare",
        row_pattern=r"[^\t]+\t\w{24}\t\w{24}\t([^\t]*\t){3}-?\d+\t\w{3} \w{3} \d\d [\d:]{8} \+0000 \d{4}",
        positional_fields="user poi - poi_categories lat lon timezone utc_time",
        build_transform=lambda _: _transform_foursquare_chunk,
    ),
    Preset("getnext", headers=("POI_id POI_catname timezone UTC_time local_time",)),
    Preset(
        "mcmg",
        headers=("VenueId TimeZone Local_Time Local_Time_True",),
        column_pairs=(("time", "Local_Time_True"), ("date", "")),
        date_order=DAY_FIRST,
    ),
    Preset(
        "context-trails",
        headers=("trail_id user_id venue_id timestamp", "fsq_id category category_lvlFs"),
        build_transform=lambda _: _transform_context_trails_chunk,
    ),
    Preset(
        "gowalla",
        row_pattern=r"\d+\t\d{4}-\d\d-\d\dT[\d:]{8}Z(\t-?\d+\.\d+){2}\t\w+",
        positional_fields="user time lat lon poi",
    ),
    Preset(
        "tsinghua",
        headers=("user_id time location app_id app_cate_id",),
        column_pairs=(("app_categories", "app_cate_id"),),
        row_pattern=r"\d+ \d{14} \d+ \d+ [\d.]+",
        positional_fields="user time poi app -",
        delimiter=" ",
        timezone="Asia/Shanghai",
        event_files=("App_usage_trace.txt", "App_Usage_Trace.txt", "data_sample.csv"),
        lookup_files=("Categorys.txt", "base_poi.txt", "App2Category.txt"),
        build_transform=app_datasets.build_tsinghua_transform,
        collapses_repeated_visits=True,
    ),
    Preset(
        "talkingdata",
        headers=("event_id device_id timestamp longitude latitude",),
        timezone="Asia/Shanghai",
        event_files=("events.csv",),
        lookup_files=("app_events.csv", "app_labels.csv", "label_categories.csv"),
        build_transform=app_datasets.build_talkingdata_transform,
    ),
)
PRESETS_BY_NAME = {preset.name: preset for preset in (NO_PRESET, *PRESETS)}


def detect_preset_by_header(column_names: Sequence[str], directory: Path) -> Preset:
    """Return the first preset that matches the `column_names` of a file in `directory`, or `NO_PRESET`."""
    normalized_names = set(map(normalize_column_name, column_names))
    for preset in PRESETS:
        if any(normalized_names.issuperset(map(normalize_column_name, header.split())) for header in preset.headers):
            # Any GPS log may have TalkingData's header, so that preset also requires its lookup table.
            if preset.name == "talkingdata" and not (directory / "app_events.csv").is_file():
                return NO_PRESET
            return preset
    return NO_PRESET


def detect_preset_by_rows(lines: Sequence[str]) -> Preset:
    """Return the first preset whose `row_pattern` matches one of `lines`, or `NO_PRESET`."""
    for preset in PRESETS:
        if preset.row_pattern and any(re.fullmatch(preset.row_pattern, line.strip()) for line in lines):
            return preset
    return NO_PRESET


def resolve_event_files(paths: Sequence[Path]) -> list[Path]:
    """Replace each dataset directory in `paths` with its event table, and drop that table's lookup tables."""
    files = []
    for path in paths:
        event_files = (path / name for preset in PRESETS for name in preset.event_files if (path / name).is_file())
        files.append(next(event_files, path))
    lookup_files = {
        file.with_name(name)
        for file in files
        for preset in PRESETS
        if file.name in preset.event_files
        for name in preset.lookup_files
    }
    return [file for file in files if file not in lookup_files]
