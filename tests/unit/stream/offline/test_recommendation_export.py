"""The three formats of `trailcast export`."""

import csv
import json

import msgspec
import pyarrow.parquet
import pytest

from tests.support.fixtures import read_json_lines
from trailcast.errors import UsageError
from trailcast.stream.offline.recommendation_export import write_recommendations
from trailcast.stream.schema.outputs import Recommendation, ScoredCategory, ScoredPoi, encode_json

TIME = "2024-01-10T12:00:00+01:00"
RECOMMENDATIONS = [
    Recommendation("007", "v1", TIME, 3, [ScoredPoi("p1", 0.5), ScoredPoi('a,"b"', 0.25)], [], []),
    Recommendation("=1+1", "v2", TIME, 3, [], [ScoredCategory("@home", 1.0)], []),
]


@pytest.mark.parametrize("recommendations", [RECOMMENDATIONS, []])
def test_parquet_and_json_lines_have_the_records_of_the_topic(tmp_path, recommendations):
    expected = [json.loads(encode_json(recommendation)) for recommendation in recommendations]
    for name in ("out.jsonl", "out.parquet"):
        assert write_recommendations(tmp_path / name, [list(map(encode_json, recommendations))]) == len(recommendations)
    table = pyarrow.parquet.read_table(tmp_path / "out.parquet")
    assert read_json_lines(tmp_path / "out.jsonl") == table.to_pylist() == expected
    assert table.column_names == [field.encode_name for field in msgspec.structs.fields(Recommendation)]
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}


def test_csv_has_one_row_per_item_and_no_formula(tmp_path):
    write_recommendations(tmp_path / "out.csv", [list(map(encode_json, RECOMMENDATIONS))])
    with (tmp_path / "out.csv").open(newline="") as file:
        rows = [(row["user"], row["list"], row["rank"], row["item"], row["score"]) for row in csv.DictReader(file)]
    assert rows == [
        ("007", "pois", "1", "p1", "0.5"),
        ("007", "pois", "2", 'a,"b"', "0.25"),
        ("'=1+1", "poi_categories", "1", "'@home", "1.0"),
    ]


def test_failed_export_keeps_the_previous_file(tmp_path):
    def fail_after_one_batch():
        yield list(map(encode_json, RECOMMENDATIONS))
        raise ConnectionError

    (path := tmp_path / "out.jsonl").write_text("previous")
    with pytest.raises(ConnectionError):
        write_recommendations(path, fail_after_one_batch())
    assert [(path, path.read_text()) for path in tmp_path.iterdir()] == [(path, "previous")]


def test_unknown_suffix_is_rejected(tmp_path):
    with pytest.raises(UsageError, match=r"\.parquet, \.csv, \.jsonl"):
        write_recommendations(tmp_path / "out.txt", [])
