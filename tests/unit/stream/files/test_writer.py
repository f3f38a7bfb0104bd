from itertools import chain

import pytest

from tests.support.event_files import read_all_events
from trailcast.ops.cli import main
from trailcast.stream.simulator import City, simulate_events


@pytest.mark.parametrize("file_name", ["c.csv", "c.TSV", "c.csv.gz", "c.jsonl", "c.jsonl.gz", "c [1]*.parquet"])
def test_written_events_round_trip(tmp_path, file_name):
    assert main(["simulate", "--out", str(tmp_path / file_name), "--users", "9", "--days", "3"]) == 0
    expected = list(chain.from_iterable(simulate_events(City(users=9, days=3))))
    assert expected
    assert read_all_events(tmp_path / file_name) == expected


@pytest.mark.parametrize("file_name", ["c.csv", "c.parquet"])
@pytest.mark.parametrize(
    ("flag", "parameters"), [("--departures", {"departures": True}), ("--fix-minutes=30", {"fix_minutes": 30})]
)
def test_departures_and_fixes_round_trip(tmp_path, file_name, flag, parameters):
    assert main(["simulate", "--out", str(tmp_path / file_name), "--users", "3", "--days", "2", flag]) == 0
    expected = list(chain.from_iterable(simulate_events(City(users=3, days=2, **parameters))))
    assert read_all_events(tmp_path / file_name) == expected


def test_unknown_suffix_is_usage_error(tmp_path):
    assert main(["simulate", "--out", str(tmp_path / "c.xlsx")]) == 2
    assert not list(tmp_path.iterdir())
