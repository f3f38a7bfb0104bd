"""Reading of Parquet columns as the JSON values that they are equivalent to."""

import glob
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from trailcast.errors import TrailcastError
from trailcast.stream.files.cells import ID_FIELDS
from trailcast.stream.files.chunk import RowChunk
from trailcast.stream.files.source import FileSource

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_CHUNK_ROW_COUNT = 2048
_FROM_CLAUSE = "FROM read_parquet($path, hive_partitioning = false)"
_INTEGER_TYPES = frozenset(
    prefix + name for prefix in ("", "u") for name in ("tinyint", "smallint", "integer", "bigint")
)
_UNCONVERTED_TYPES = _INTEGER_TYPES | {"varchar", "boolean", "struct", "map"}
_LIST_FIELDS = ("poi_categories", "app_categories", "tags", "ids")
_MAX_EXACT_FLOAT32 = 2**24


class ParquetFile:
    """One Parquet file.

    Args:
        paths: Dotted paths of nested values. Those that the file has are added to `column_names`.
    """

    def __init__(self, source: FileSource, paths: Iterable[str]) -> None:
        import duckdb

        self._name = source.name
        self._parameters = {"path": glob.escape(str(source.path.absolute()))}
        with self._open_database() as database:
            columns = database.execute(f"DESCRIBE SELECT * {_FROM_CLAUSE}", self._parameters).fetchall()
            self._columns = {name: (_quote_identifier(name), type_name) for name, type_name, *_ in columns}
            for path in set(paths) - self._columns.keys():
                expression = _build_path_expression(path)
                with suppress(duckdb.BinderException):
                    row = database.execute(f"DESCRIBE SELECT {expression} {_FROM_CLAUSE}", self._parameters).fetchall()
                    self._columns[path] = expression, row[0][1]
            query = "SELECT name FROM parquet_schema($path) WHERE type = 'INT96'"
            self._int96_names = {name for (name,) in database.execute(query, self._parameters).fetchall()}
        self.column_names = list(self._columns)

    def read_chunks(self, column_indices: Mapping[str, int]) -> Iterator[RowChunk]:
        """Yield the rows, with one column per field in `column_indices`."""
        expressions = [self._build_expression(field, self.column_names[i]) for field, i in column_indices.items()]
        with self._open_database() as database:
            result = database.execute(f"SELECT {', '.join(expressions)} {_FROM_CLAUSE}", self._parameters)
            row_count = 0
            while rows := result.fetchmany(_CHUNK_ROW_COUNT):
                line_numbers = range(row_count + 1, row_count + len(rows) + 1)
                yield RowChunk(line_numbers, dict(zip(column_indices, zip(*rows, strict=True), strict=True)))
                row_count += len(rows)

    def _build_expression(self, field: str, column_name: str) -> str:
        column, type_name = self._columns[column_name]
        type_name = type_name.lower()
        # Spark and Impala write instants as INT96, which carries no annotation that says so.
        is_int96 = bool(self._int96_names & {column_name, column_name.rpartition(".")[2]})
        if type_name == "timestamp with time zone" or (is_int96 and type_name.startswith("timestamp")):
            return f"make_timestamp(epoch_us({column}))::VARCHAR || 'Z'"
        if type_name == "blob":
            return f"coalesce(try(decode({column})), {column}::VARCHAR)"
        if type_name.endswith("]") and field in _LIST_FIELDS:
            # JSON text is faster to fetch than a list, and repeated values are parsed once.
            items = f"list_transform({column}, lambda item: decode(item))" if type_name == "blob[]" else column
            return f"to_json({items})::VARCHAR"
        if type_name.endswith("]"):
            return column
        if type_name == "float" and field in ID_FIELDS:
            # Infinity is rejected like a double that has lost digits.
            return f"if(abs({column}) >= {_MAX_EXACT_FLOAT32}, 'inf'::DOUBLE, {column})"
        if type_name in ("float", "double"):
            return f"nullif({column}{'::VARCHAR::DOUBLE' * (type_name == 'float')}, 'nan'::DOUBLE)"
        if type_name.startswith("decimal"):
            return rf"regexp_replace({column}::VARCHAR, '\.0+$', '')"
        if type_name == "json":
            return f"{column} ->> '$'"
        return column if type_name.partition("(")[0] in _UNCONVERTED_TYPES else f"{column}::VARCHAR"

    @contextmanager
    def _open_database(self) -> Iterator["DuckDBPyConnection"]:
        import duckdb

        try:
            with duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1}) as database:
                database.execute("SET enable_progress_bar = false")
                yield database
        except (duckdb.Error, UnicodeDecodeError) as error:
            raise TrailcastError(f"{self._name} cannot be read as Parquet: {str(error).splitlines()[0]}") from None


def _quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _build_path_expression(path: str) -> str:
    """Return the SQL for a dotted path. Its list indices start at 0, and SQL's at 1."""
    column_name, *segments = path.split(".")
    subscripts = (int(key) + 1 if key.isdecimal() else "'" + key.replace("'", "''") + "'" for key in segments)
    return _quote_identifier(column_name) + "".join(f"[{subscript}]" for subscript in subscripts)
