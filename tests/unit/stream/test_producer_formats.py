"""Input as common producers write it. A record must mean the same in a file, on a topic, over HTTP and in Python."""

import csv
import gzip
import json
import uuid
from datetime import UTC, datetime
from decimal import Decimal
from types import SimpleNamespace

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.event_files import read_all_events
from tests.support.partition import NOW_MS, SOURCE
from trailcast.errors import TrailcastError
from trailcast.stream.decoding import EventParser, build_decoder
from trailcast.stream.files import RejectedRow, read_visits, source
from trailcast.stream.intake import Intake
from trailcast.stream.offline.replay import Replay
from trailcast.stream.schema.events import encode_event
from trailcast.stream.schema.outputs import encode_json
from trailcast.stream.settings import Settings
from trailcast.stream.settings.input import InputSettings

LOS_ANGELES = {"timezone": "America/Los_Angeles"}
VISIT_FIELDS = {"user": "u", "poi": "p", "time": "2024-03-04T09:00:00-08:00"}
SAN_FRANCISCO = {"lat": 37.77, "lon": -122.42}
UTC_TIME = "2024-03-04 17:00:00+00:00"


def write_csv(path, records):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for record in records for key in record)))
        writer.writeheader()
        writer.writerows(records)
    return path


def write_json_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def parse_everywhere(directory, fields, **input_settings):
    """Return the event for `fields`, after checking that every input path gives the same."""
    record, parser = VISIT_FIELDS | fields, EventParser(InputSettings(**input_settings))
    raw, decode_record = json.dumps(record).encode(), build_decoder(InputSettings(**input_settings))
    event = parser.parse_fields(record)
    assert parser.parse_json(raw) == event
    for value in (raw, b"\xef\xbb\xbf" + raw, b"\0\0\0\0\7" + raw, encode_event(event)):
        assert decode_record(value) == event
    for write_file in (write_csv, write_json_lines):
        assert read_all_events(write_file(directory / "events", [record]), **input_settings) == [event]
    return event


def replay_trails(events):
    replay = Replay(Settings(recommendations=type(Settings().recommendations)(score=False)))
    trails = [trail for event in events for trail in replay.process_event(event).trails]
    return sorted(trails + replay.finish_stream().trails, key=lambda trail: trail.id)


@pytest.mark.parametrize(
    "categories",
    [
        ["Home (private)", "Doctor's Office"],
        "Home (private)|Doctor's Office",
        """['Home (private)' "Doctor's Office"]""",
        """['Home (private)'\n "Doctor's Office"]""",
        """[np.str_('Home (private)'), np.str_("Doctor's Office"), None]""",
        """array(['Home (private)', "Doctor's Office"], dtype=object)""",
        """('Home (private)', "Doctor's Office")""",
        """{"Home (private)","Doctor's Office",NULL}""",
        r"['Home (private)','Doctor\'s Office']",
        "ARRAY['Home (private)', 'Doctor''s Office']",
        "[Home (private), Doctor's Office]",
        "WrappedArray(Home (private), Doctor's Office)",
        """c("Home (private)", "Doctor's Office")""",
    ],
)
def test_printed_list_gives_its_categories(tmp_path, categories):
    visit = parse_everywhere(tmp_path, {"poi_categories": categories})
    assert visit.poi_categories == ("Home (private)", "Doctor's Office")


@pytest.mark.parametrize(
    ("fields", "input_settings", "expected"),
    [
        ({"time": UTC_TIME}, LOS_ANGELES, {}),
        ({"time": UTC_TIME} | LOS_ANGELES, {"timezone": "Asia/Tokyo"}, {}),
        ({"time": UTC_TIME} | SAN_FRANCISCO, {}, {}),
        ({"time": UTC_TIME} | SAN_FRANCISCO, {"timezone": "UTC"}, {"time": "2024-03-04T17:00:00+00:00"}),
        ({"time": UTC_TIME, "lat": 0, "lon": 0}, {}, {"time": "2024-03-04T17:00:00+00:00", "lat": None}),
        ({"time": UTC_TIME, "timezone": -480}, {}, {}),
        (
            {"time": "2024-03-04 09:00"} | SAN_FRANCISCO,
            {},
            {"time": "2024-03-04T09:00:00+00:00", "has_assumed_zone": True},
        ),
        ({"time": 1709571600000000} | SAN_FRANCISCO, {}, {}),
        ({"time": "20240601"}, LOS_ANGELES, {"time": "2024-06-01T00:00:00-07:00"}),
        ({"time": "04/03/2024 09:00"}, LOS_ANGELES | {"time_format": "%d/%m/%Y %H:%M"}, {}),
        ({"time": "9:00 AM", "date": "March 4, 2024"}, LOS_ANGELES, {}),
        ({"poi": 7.0}, {}, {"poi": "7"}),
        ({"latitude": "52.52", "lng": "13,40"}, {}, {"lat": 52.52, "lon": 13.4}),
        ({"lat": "#DIV/0!", "lon": 13.4}, {}, {"lat": None, "lon": None}),
        ({"lat": float("nan"), "lon": float("nan")}, {}, {"lat": None, "lon": None}),
        ({"finished_at": "2024-03-04T17:40:00Z"}, {}, {"end_ms": 1709574000000}),
        ({"end": "08:00"}, LOS_ANGELES, {"end_ms": 1709654400000}),
        ({"end": "NaT", "accuracy": "high", "tags": {"a": 1}, "to": True}, {}, {"end_ms": None}),
    ],
)
def test_record_means_the_same_on_every_input(tmp_path, fields, input_settings, expected):
    visit = parse_everywhere(tmp_path, fields, **input_settings)
    expected = {"time": VISIT_FIELDS["time"]} | expected
    assert {name: getattr(visit, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("fields", "expected_type"),
    [
        ({"poi": None, "accuracy": 20} | SAN_FRANCISCO, "Position"),
        ({"type": "departure"}, "Departure"),
        (
            {"type": "poi", "visibility": "public", "tags": ["wifi"], "opening_hours": "24/7", "radius": 40},
            "PoiMetadataEvent",
        ),
        ({"type": "poi", "deleted": True}, "PoiMetadataEvent"),
        ({"type": "retract", "ids": ["v17", 3]}, "Retraction"),
        ({"type": "retract", "from": "2024-03-04T00:00:00Z", "to": "2024-03-05T00:00:00Z"}, "Retraction"),
        ({"type": "merge", "poi": None, "into": "v"}, "UserMerge"),
        ({"type": "merge", "user": None, "into": "q"}, "PoiMerge"),
    ],
)
def test_event_types_are_read_on_every_input(tmp_path, fields, expected_type):
    assert type(parse_everywhere(tmp_path, fields)).__name__ == expected_type


def test_python_values_equal_their_json_form():
    parser, user = EventParser(InputSettings()), uuid.UUID(int=1)
    fields = {"user": user, "poi": np.float64(7), "time": pd.Timestamp(UTC_TIME), "end": pd.NaT, "id": pd.NA}
    fields |= {"categories": np.array(["Café"]), "lat": Decimal("37.77"), "lon": np.float64(-122.42), 1: object()}
    expected = VISIT_FIELDS | SAN_FRANCISCO | {"user": str(user), "poi": "7", "poi_categories": ["Café"]}
    assert parser.parse_fields(fields) == parser.parse_json(json.dumps(expected).encode())


def test_decoder_that_returns_none_skips_record():
    intake = Intake(build_decoder(InputSettings(decoder="json:loads")), 1)
    records = [SimpleNamespace(offset=0, timestamp=NOW_MS, value=b"null")]
    assert (intake.route_records(SOURCE, records, NOW_MS), intake.skipped_count) == (({}, []), 1)


def test_parquet_int96_is_utc_and_binary_is_text(tmp_path):
    columns = {"user": ["zoë".encode()], "poi": [b"p"], "time": [datetime(2024, 3, 5, 3, 30)]}
    table = pa.table(columns | {"categories": [["Café".encode()]]})
    pq.write_table(table, path := tmp_path / "spark.parquet", use_deprecated_int96_timestamps=True)
    [visit] = read_all_events(path, **LOS_ANGELES)
    assert (visit.user, visit.time, visit.poi_categories) == ("zoë", "2024-03-04T19:30:00-08:00", ("Café",))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["7.0", "", "8.0"], ["7", None, "8"]),
        (["7.0", "8.0", "9007199254740992.0", "1.2345678901234568e+18"], ["7", "8", None, None]),
        (["7.0", "7.0", "7.0", "7.1"], ["7.0", "7.0", "7.0", "7.1"]),
    ],
)
def test_column_of_float_ids_means_integers(tmp_path, monkeypatch, cells, expected):
    monkeypatch.setattr(source, "BLOCK_CHARACTERS", 1)
    path = write_csv(tmp_path / "events", [VISIT_FIELDS | {"poi": cell} for cell in cells])
    assert [getattr(event, "poi", None) for event in read_all_events(path)] == expected


@pytest.mark.parametrize("indent", [None, 1])
def test_wrapped_records_raise_error_that_names_the_list(tmp_path, indent):
    (path := tmp_path / "export.json").write_text(json.dumps({"count": 2, "items": [VISIT_FIELDS] * 2}, indent=indent))
    with pytest.raises(TrailcastError, match=r"is one JSON object.*jq -c '\.items\[\]'"):
        read_all_events(path)
    path.write_text(json.dumps(VISIT_FIELDS, indent=1) * 2)
    assert len(read_all_events(path)) == 2


def test_timezone_utc_takes_precedence_over_preset(tmp_path):
    path = write_csv(tmp_path / "events", [VISIT_FIELDS | {"time": UTC_TIME}])
    times = [read_all_events(path, preset="tsinghua", timezone=zone)[0].time for zone in ("", "UTC")]
    assert times == ["2024-03-05T01:00:00+08:00", "2024-03-04T17:00:00+00:00"]


@pytest.mark.parametrize(
    "prefix", ["", "user,poi,time\n", '{"user": "', '[{"user": "', json.dumps(VISIT_FIELDS) + "\n"]
)
def test_huge_line_raises_before_it_is_fully_read(tmp_path, monkeypatch, prefix):
    monkeypatch.setattr(source, "MAX_SKIPPED_CHARACTERS", 2**22)
    # A reader that reached the end would report the corrupt trailer instead.
    (path := tmp_path / "huge.gz").write_bytes(gzip.compress(prefix.encode()) + gzip.compress(b"a" * 2**20) * 9 + b"x")
    with pytest.raises(TrailcastError, match="maximum 1048576 characters"):
        read_all_events(path)


@pytest.mark.parametrize("write_file", [write_csv, write_json_lines])
def test_long_line_is_a_rejected_row(tmp_path, write_file):
    path = write_file(tmp_path / "events", [VISIT_FIELDS, VISIT_FIELDS | {"poi": "p" * 2**21}, VISIT_FIELDS])
    assert [row.reason if isinstance(row, RejectedRow) else row.poi for row in read_all_events(path)] == [
        "p",
        "limit",
        "p",
    ]


def test_trails_are_read_as_their_visits(tmp_path):
    records = [VISIT_FIELDS | {"category": "Bar"}, VISIT_FIELDS | {"user": "v", "time": UTC_TIME}]
    trails = replay_trails(read_all_events(write_json_lines(tmp_path / "events", records)))
    (path := tmp_path / "trails.jsonl").write_bytes(b"\n".join(map(encode_json, trails)))
    assert len(trails) == 2 and replay_trails(read_all_events(path, **LOS_ANGELES)) == trails


def test_read_visits_applies_retractions_and_merges(tmp_path):
    records = [
        {"id": number, "user": user, "poi": poi, "time": number}
        for number, (user, poi) in enumerate(["ua", "ub", "vc", "ud"])
    ]
    records += [{"type": "retract", "user": "u", "ids": [0]}, {"type": "retract", "user": "u", "from": 3, "to": 4}]
    records += [{"type": "merge", "user": "v", "into": "u"}, {"type": "merge", "poi": "c", "into": "e"}]
    records += [{"type": "merge", "user": "u", "into": "v"}, {"id": 0, "user": "v", "poi": "f", "time": 9}]
    visits = read_visits([write_json_lines(tmp_path / "events", records)], InputSettings())
    assert (visits.users, visits.pois) == (["u"], ["b", "e", "f"])


names = st.text("ab é,'\"\\[]{}()", min_size=1, max_size=6).map(lambda text: f"x{text}x")
visit_rows = st.fixed_dictionaries(
    {
        "user": st.sampled_from(["007", "u,1", "é"]),
        "poi": st.integers(1, 2**40),
        "time": st.integers(1_709_900_000, 1_710_200_000).map(lambda seconds: datetime.fromtimestamp(seconds, UTC)),
        "poi_categories": st.lists(names, max_size=3),
        "lat": st.floats(37.7, 37.78),
        "lon": st.just(-122.45),
    }
)


@settings(derandomize=True, deadline=None, max_examples=5)
@given(st.lists(visit_rows, min_size=4, max_size=12, unique_by=lambda row: row["time"]))
def test_all_writers_and_formats_give_the_same_trails(tmp_path_factory, rows):
    directory = tmp_path_factory.mktemp("writers")
    # The app event has no POI, so pandas stores that column as floats.
    rows = [row | {"app_categories": []} for row in sorted(rows, key=lambda row: row["time"])]
    rows.append(rows[-1] | {"poi": None, "app_categories": ["Music"], "lat": None, "lon": None})
    json_rows, table = [row | {"time": row["time"].isoformat()} for row in rows], pa.Table.from_pylist(rows)
    write_csv(directory / "stdlib.csv", rows)
    write_json_lines(directory / "stdlib.jsonl", json_rows)
    frame = table.to_pandas()  # Its lists are NumPy arrays.
    frame.to_csv(directory / "pandas.csv")
    frame.to_json(directory / "pandas.jsonl", orient="records", lines=True, date_format="iso")
    frame.to_parquet(directory / "pandas.parquet")
    pq.write_table(table, directory / "pyarrow.parquet")
    pq.write_table(table, directory / "pyarrow-int96.parquet", use_deprecated_int96_timestamps=True)
    text_rows = [row | {name: "|".join(row[name]) for name in ("poi_categories", "app_categories")} for row in rows]
    pyarrow.csv.write_csv(pa.Table.from_pylist(text_rows), directory / "pyarrow.csv")
    with duckdb.connect() as database:
        database.execute("SET TimeZone = 'UTC'")
        database.register("events", table)
        for suffix in ("csv", "jsonl", "parquet"):
            database.execute(f"COPY events TO '{directory / f'duckdb.{suffix}'}'")

    expected = replay_trails(map(EventParser(InputSettings()).parse_fields, rows))
    assert sum(len(trail.visits) for trail in expected) == len(rows) - 1
    assert {visit.time[-6:] for trail in expected for visit in trail.visits} <= {"-08:00", "-07:00"}
    for path in directory.iterdir():
        assert replay_trails(read_all_events(path)) == expected, path.name
        if path.suffix == ".jsonl":
            assert replay_trails(map(build_decoder(InputSettings()), path.read_bytes().splitlines())) == expected
