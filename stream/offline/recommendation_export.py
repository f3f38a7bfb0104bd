"""Writing of recommendations to one file for a data warehouse."""

import csv
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import inspect

from trailcast.errors import UsageError
from trailcast.stream.schema.outputs import Recommendation

_CSV_COLUMNS = ("user", "after", "time", "model", "list", "rank", "item", "score")
_FORMULA_PATTERN = re.compile(r"[=+@\t\r]|-(?!\d+$)")
_SQL_TYPES = {inspect.StrType: "VARCHAR", inspect.IntType: "BIGINT", inspect.FloatType: "DOUBLE"}
_DUCKDB_CONFIG = {"memory_limit": "400MB", "threads": "2"}
_ROW_GROUP_SIZE = 20_000


def write_recommendations(path: Path, batches: Iterable[Sequence[bytes]]) -> int:
    """Write JSON recommendations in the format that the suffix of `path` names, and return their number.

    The file appears only when it is complete, with mode 0600.
    """
    recommendation_count = 0

    def iterate_recommendations() -> Iterator[bytes]:
        nonlocal recommendation_count
        for batch in batches:
            recommendation_count += len(batch)
            yield from batch

    writers = {".parquet": _write_parquet, ".csv": _write_csv, ".jsonl": _write_json_lines}
    if not (write_file := writers.get(path.suffix.lower())):
        raise UsageError(f"--out {path}: the suffix must be one of {', '.join(writers)}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".trailcast-", dir=path.parent) as directory:
        temporary_path = Path(directory, "export" + path.suffix)
        write_file(temporary_path, iterate_recommendations())
        temporary_path.chmod(0o600)
        temporary_path.replace(path)
    return recommendation_count


def _write_json_lines(path: Path, recommendations: Iterable[bytes]) -> None:
    with path.open("wb") as file:
        file.writelines(recommendation + b"\n" for recommendation in recommendations)


def _write_csv(path: Path, recommendations: Iterable[bytes]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(_CSV_COLUMNS)
        for recommendation in map(msgspec.json.Decoder(Recommendation).decode, recommendations):
            writer.writerows(_build_csv_rows(recommendation))


def _build_csv_rows(recommendation: Recommendation) -> Iterator[tuple[object, ...]]:
    """Yield one row for each ranked POI or category."""
    user, after = _escape_formula(recommendation.user), _escape_formula(recommendation.after or "")
    ranked_lists = {
        "pois": [(item.poi, item.score) for item in recommendation.pois],
        "poi_categories": [(item.category, item.score) for item in recommendation.poi_categories],
        "app_categories": [(item.category, item.score) for item in recommendation.app_categories],
    }
    for list_name, items in ranked_lists.items():
        for rank, (item, score) in enumerate(items, 1):
            yield user, after, recommendation.time, recommendation.model, list_name, rank, _escape_formula(item), score


def _escape_formula(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate.

    >>> _escape_formula("=1+1"), _escape_formula("-12")
    ("'=1+1", '-12')
    """
    return "'" + text if _FORMULA_PATTERN.match(text) else text


def _write_parquet(path: Path, recommendations: Iterable[bytes]) -> None:
    import duckdb

    _write_json_lines(json_path := path.with_suffix(".jsonl"), recommendations)
    fields = msgspec.structs.fields(Recommendation)
    columns = {field.encode_name: _format_sql_type(inspect.type_info(field.type)) for field in fields}
    with duckdb.connect(config={**_DUCKDB_CONFIG, "temp_directory": str(path.parent)}) as database:
        rows = database.read_json(str(json_path.absolute()), columns=columns, format="newline_delimited")
        rows.write_parquet(str(path.absolute()), row_group_size=_ROW_GROUP_SIZE)


def _format_sql_type(value_type: inspect.Type) -> str:
    """Return DuckDB's name of a type. An explicit schema keeps the columns the same in every export.

    >>> _format_sql_type(inspect.type_info(list[str] | None))
    'VARCHAR[]'
    """
    match value_type:
        case inspect.UnionType(types=types):
            return next(_format_sql_type(member) for member in types if not isinstance(member, inspect.NoneType))
        case inspect.CollectionType(item_type=item_type):
            return _format_sql_type(item_type) + "[]"
        case inspect.StructType(fields=fields):
            members = (f'"{field.encode_name}" {_format_sql_type(field.type)}' for field in fields)
            return f"STRUCT({', '.join(members)})"
    return _SQL_TYPES[type(value_type)]
