"""The two app usage datasets of the REVAMP paper (section 5.1), which require joins with lookup tables."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path

from trailcast.errors import TrailcastError
from trailcast.stream.files import delimited
from trailcast.stream.files.chunk import ChunkTransform, RejectedRow, RowChunk
from trailcast.stream.files.source import FileSource
from trailcast.stream.schema.columns import normalize_column_name
from trailcast.stream.schema.events import MAX_CATEGORIES, AppUse, Event, Visit

log = logging.getLogger(__name__)


def build_tsinghua_transform(directory: Path) -> ChunkTransform:
    """Return a transform that makes each row a visit to a base station, using the lookup tables in `directory`.

    A station's categories are those of the surrounding POIs, by descending count.
    """
    category_names = {
        int(number): name.strip("' ").replace("\\_", " ")
        for number, name in _read_numbered_lines(directory / "Categorys.txt")
    }
    categories_by_station = {}
    for row in _read_lookup_table(directory / "base_poi.txt", "BaseID"):
        station = row.pop("BaseID")
        poi_counts = Counter({category: int(cell) for category, cell in row.items() if cell.isdecimal()})
        # A station in a residential area is not a home, so it must not match `private_categories`.
        categories_by_station[station] = tuple(
            category.replace("Residence", "Housing area") for category, count in poi_counts.most_common() if count
        )
    # The sample has a column of one-based category numbers. The full trace has a table of zero-based numbers.
    category_by_sample_number = {str(number + 1): name for number, name in category_names.items()}
    category_by_app: dict[str, str] = {}

    def transform_chunk(chunk: RowChunk) -> RowChunk:
        if "app" in chunk.columns:
            if not category_by_app:
                category_by_app[""] = ""  # Marks the table as loaded, even if it is missing.
                for app, number in _read_numbered_lines(directory / "App2Category.txt"):
                    if number.isdecimal():
                        category_by_app[app] = category_names.get(int(number), number)
            app_categories = [category_by_app.get(app, "") for app in chunk.columns.pop("app")]
        else:
            app_categories = [category_by_sample_number.get(cell, cell) for cell in chunk.get_column("app_categories")]
        chunk.columns["app_categories"] = app_categories
        chunk.columns["poi_categories"] = [categories_by_station.get(poi, ()) for poi in chunk.get_column("poi")]
        return chunk

    return transform_chunk


def collapse_repeated_visits(batches: Iterator[list[Event | RejectedRow]]) -> Iterator[list[Event | RejectedRow]]:
    """Convert each visit with the same POI and date as the user's previous visit to an app event.

    `batches` must be in time order. A repeated visit without app categories is dropped.
    """
    last_poi_and_date: dict[str, tuple[str, str]] = {}
    for batch in batches:
        events: list[Event | RejectedRow] = []
        for event in batch:
            if not isinstance(event, Visit):
                events.append(event)
            elif last_poi_and_date.get(event.user) != (poi_and_date := (event.poi, event.time[:10])):
                last_poi_and_date[event.user] = poi_and_date
                events.append(event)
            elif event.app_categories:
                app_use = AppUse(
                    user=event.user,
                    id=event.id,
                    time=event.time,
                    timestamp_ms=event.timestamp_ms,
                    app_categories=event.app_categories,
                )
                events.append(app_use)
        if events:
            yield events


def build_talkingdata_transform(directory: Path) -> ChunkTransform:
    """Return a transform that adds the labels of each row's active apps, using the lookup tables in `directory`.

    A row with coordinates becomes a visit whose POI id is the rounded coordinates. Other rows become app events,
    or are dropped if they have no labels.
    """
    label_rows = _read_lookup_table(directory / "label_categories.csv", "label_id", "category")
    label_names = {row["label_id"]: row["category"] for row in label_rows}
    labels_by_app = defaultdict(list)
    for row in _read_lookup_table(directory / "app_labels.csv", "app_id", "label_id"):
        if name := label_names.get(row["label_id"]):
            labels_by_app[row["app_id"]].append(name)
    labels_by_event: dict[str, tuple[str, ...]] = {}
    app_rows = _read_lookup_table(directory / "app_events.csv", "event_id", "app_id", "is_active")
    for event_id, rows in groupby(app_rows, itemgetter("event_id")):
        counts = Counter(labels_by_event.get(event_id, ()))
        counts.update(name for row in rows if row["is_active"] == "1" for name in labels_by_app.get(row["app_id"], ()))
        labels_by_event[event_id] = tuple(name for name, _ in counts.most_common(MAX_CATEGORIES))

    def transform_chunk(chunk: RowChunk) -> RowChunk:
        pois = list(map(_format_poi_id, chunk.get_column("lat"), chunk.get_column("lon")))
        app_categories = [labels_by_event.get(event_id, ()) for event_id in chunk.get_column("id")]
        chunk.columns["poi"], chunk.columns["app_categories"] = pois, app_categories
        return chunk.filter_rows([poi or labels for poi, labels in zip(pois, app_categories, strict=True)])

    return transform_chunk


def _format_poi_id(lat_cell: str, lon_cell: str) -> str:
    """Return the rounded coordinates as a POI id, or "" for (0, 0), which denotes a missing location."""
    try:
        lat, lon = (float(cell.replace(",", ".") or 0) for cell in (lat_cell, lon_cell))
    except ValueError:
        return ""
    return f"{lat:.2f},{lon:.2f}" if lat or lon else ""


def _check_lookup_table_exists(path: Path) -> bool:
    """Return whether `path` is a file, and log a warning if it is not."""
    if path.is_file():
        return True
    log.warning("Lookup table %s is missing; its categories are omitted from events", path)
    return False


def _read_numbered_lines(path: Path) -> list[tuple[str, str]]:
    """Return (number, remaining text) for each line that starts with a number."""
    if not _check_lookup_table_exists(path):
        return []
    with FileSource(name=str(path), path=path).open_text("") as file:
        return re.findall(r"^(\d+)[ \t,]+(.*\S)", file.read(), re.MULTILINE)


def _read_lookup_table(path: Path, *required_columns: str) -> Iterator[dict[str, str]]:
    """Yield the valid rows of a delimited lookup table, keyed by column name."""
    if not _check_lookup_table_exists(path):
        return
    source = FileSource(name=str(path), path=path)
    required_names = {normalize_column_name(name): name for name in required_columns}
    with source.open_text("") as file:
        lines = list(islice(file, delimited.MAX_LINES_PER_ROW)) or [""]
    header = delimited.find_header(lines, lambda names: len(required_names.keys() & map(normalize_column_name, names)))
    column_indices = {
        required_names.get(normalize_column_name(name), name): index for index, name in enumerate(header.column_names)
    }
    if not column_indices.keys() >= set(required_columns):
        raise TrailcastError(f"{path} must have the columns {', '.join(required_columns)}, as in the published dataset")
    for chunk in delimited.read_chunks(source, "", header, column_indices):
        for row_index, error in chunk.errors.items():
            log.warning("%s line %d: %s", path, chunk.line_numbers[row_index], error.detail)
        for row_index, row in enumerate(zip(*chunk.columns.values(), strict=True)):
            if row_index not in chunk.errors:
                yield dict(zip(column_indices, row, strict=True))
