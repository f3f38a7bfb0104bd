import csv
import gzip
import io
import json
import sys
from datetime import UTC, datetime

import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.event_files import read_all_events
from trailcast.errors import TrailcastError, UsageError
from trailcast.stream.files import RejectedRow, read_events, read_visits, reader, source
from trailcast.stream.schema.events import ErasureEvent, PoiMetadataEvent, Visit
from trailcast.stream.schema.validation import parse_event
from trailcast.stream.settings.input import InputSettings

deterministic = settings(derandomize=True, deadline=None, max_examples=80)
CANONICAL_CSV = """user,poi,time,poi_categories,lat
007,p1,2012-04-03T14:00:00Z,Café|Bar,40.5
-9223372036854775807,NA,2012-04-13T09:05:00Z,,
"""


@pytest.fixture(scope="module")
def write_file(tmp_path_factory):
    def write_temporary_file(content, name="visits.csv"):
        path = tmp_path_factory.mktemp("files") / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_temporary_file


def test_ids_are_read_as_strings(write_file):
    assert [(visit.user, visit.poi) for visit in read_all_events(write_file(CANONICAL_CSV))] == [
        ("007", "p1"),
        ("-9223372036854775807", "NA"),
    ]


@pytest.mark.parametrize(
    "content",
    [
        CANONICAL_CSV.replace("\n", "\r"),
        CANONICAL_CSV.replace("\n", "\r\n", 1).rstrip(),
        CANONICAL_CSV.replace(",", ";").replace("40.5", "40,5"),
        CANONICAL_CSV.replace(",", "\t").encode("utf-16"),
        CANONICAL_CSV.replace(",", " , "),
        CANONICAL_CSV.replace("\n", ",\n") + ",,,,,\n  \n\n",
        CANONICAL_CSV.replace(",,\n", "\n"),
        CANONICAL_CSV.replace(",,\n", ",NULL,n/a\n"),
        CANONICAL_CSV.replace("Café|Bar", "\"['Café', 'Bar']\""),
        CANONICAL_CSV.replace("user,poi,time,poi_categories,lat", "User ID,VENUE_ID,Timestamp,Category,Latitude"),
        "\ufeffsep=,\nVisits by user, place and time\n\n" + CANONICAL_CSV,
        gzip.compress(CANONICAL_CSV.encode()),
    ],
    ids=range(12),
)
def test_csv_dialects_yield_equal_events(write_file, content):
    assert read_all_events(write_file(content)) == read_all_events(write_file(CANONICAL_CSV))


@pytest.mark.parametrize(
    "format_time",
    [
        *(
            lambda utc_time, time_format=time_format: utc_time.strftime(time_format)
            for time_format in (
                "%d/%m/%Y %H:%M",
                "%m/%d/%y %I:%M %p",
                "%d.%m.%Y %H:%M:%S",
                "%Y/%m/%d %H:%M",
                "%Y%m%d%H%M%S",
                "%d-%b-%y %H:%M",
                "%A %B %d %Y at %I:%M%p",
                "%a %b %d %H:%M:%S +0000 %Y",
                "%Y-%m-%d %H:%M:%S UTC",
                "%Y-%m-%dt%H:%M:%Sz",
            )
        ),
        lambda utc_time: f"{utc_time.timestamp():.0f}",
        lambda utc_time: f"{utc_time.timestamp() * 1e6:.0f}",
        lambda utc_time: f"{utc_time.timestamp() / 86_400 + 25_569:.6f}",
    ],
)
def test_time_formats_are_detected(write_file, format_time):
    utc_times = datetime(2012, 4, 3, 14, tzinfo=UTC), datetime(2012, 4, 13, 0, 5, tzinfo=UTC)
    path = write_file("user,poi,time\n" + "".join(f"u,p,{format_time(utc_time)}\n" for utc_time in utc_times))
    assert [visit.time for visit in read_all_events(path)] == [utc_time.isoformat() for utc_time in utc_times]


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("date,time", "2012-04-03,2:00 PM"),
        ("date,time", "41002,0.583333333"),
        ("utc_time", "2012-04-03 18:00"),
        ("utc_time", "2012-04-03 18:00:00+00:00"),
        ("time,timezone", "2012-04-03 14:00,−240"),
        ("time,timezone", "1333476000,-4"),
        ("time,timezone", "2012-04-03T18:00:00Z,-0400"),
        ("local_time,utc_time,timezone", "2012-04-03 14:00+00:00,2012-04-03 18:00,-04:00"),
    ],
)
def test_time_columns_combine_to_local_time(write_file, header, cells):
    zone = "Asia/Tokyo" if "timezone" in header else "America/New_York"
    assert (
        read_all_events(write_file(f"user,poi,{header}\nu,p,{cells}"), timezone=zone)[0].time
        == "2012-04-03T14:00:00-04:00"
    )


def test_ambiguous_date_order_is_an_error(write_file):
    text = "user,poi,time\n" + "u,p,3/4/2012 14:00\n" * 1500
    with pytest.raises(TrailcastError, match=r"line 2: the date '3/4/2012' .*--time-format"):
        read_all_events(write_file(text))
    assert read_all_events(write_file(text), time_format="%m/%d/%Y %H:%M")[0].time[:10] == "2012-03-04"
    assert read_all_events(write_file(text + "u,p,13/4/2012 14:00"))[0].time[:10] == "2012-04-03"
    with pytest.raises(TrailcastError, match="inconsistent day and month order"):
        read_all_events(write_file(text + "u,p,13/4/2012 14:00\nu,p,4/13/2012 14:00"))


@pytest.mark.parametrize(
    ("row", "field", "expected_message"),
    [
        (b"u,p,31/31/2012,", "time", "--time-format"),
        (b"u,p,2012-04-03 14:00 EST,", "time", "--time-format"),
        (b"u,p,2099-01-01T00:00:00Z,", "time", "ahead of the clock"),
        (b",p,5,", "user", "missing"),
        (b"2.91827E+16,p,5,", "user", "spreadsheet"),
        (b"u,caf\xe9,5,", "poi", "--encoding"),
        (b"u,p,5,91", "lat", "90"),
        (b"u,p,5,40,5", None, "5 cells"),
        (b'u,"p,5,', None, "quote"),
    ],
)
def test_invalid_row_is_reported_and_other_rows_are_kept(write_file, caplog, row, field, expected_message):
    path = write_file(b'Title\nuser,poi,time,lat\nu,"two\nlines",1,\n\n' + row + b'\nu,p,2,\nu,"p",3,\n')
    actual = read_all_events(path)
    [rejected_row] = [event for event in actual if isinstance(event, RejectedRow)]
    assert (rejected_row.line, rejected_row.field, len(actual)) == (6, field, 4)
    assert (
        expected_message in rejected_row.detail
        and str(rejected_row).startswith(f"{path} line 6: ")
        and str(rejected_row) in caplog.text
    )
    assert len(read_visits([path], InputSettings())) == 3


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("user,poi,time\nu,p,1\nu,p,x\nu,p,y\n", "2 of 3 rows are invalid"),
        ("who,poi,time\nu,p,1\n", "--columns user=NAME"),
        ("user,time,category,lat,lon\nu,1,Bar,2,3\n", "no column for poi"),
        ("wer,wann,poi,lat\n" + "u,1,p,2\n" * 9, "no column for user or time"),
        ("", "no events"),
        ("user,poi,time\n", "no events"),
        (gzip.compress(CANONICAL_CSV.encode())[:-12], "truncated"),
        (b"PK\x03\x04", "save it as CSV"),
        (b"PAR1 and no more", "Parquet"),
        ("[{}\n", "JSON array"),
    ],
    ids=range(10),
)
def test_unreadable_file_fails_before_first_event(write_file, content, expected_message):
    with pytest.raises(TrailcastError, match=expected_message):
        next(read_events([write_file(content)], InputSettings()))


def test_columns_and_encoding_settings_apply(write_file):
    assert read_all_events(write_file(CANONICAL_CSV.encode("cp1252")), encoding="cp1252") == read_all_events(
        write_file(CANONICAL_CSV)
    )
    path = write_file('"a\'); --",poi,user,time\nu,p,other,1\n')
    assert read_all_events(path, columns=("user=a'); --",))[0].user == "u"
    assert read_all_events(write_file("x;u;1;p\n"), columns=("user=2", "time=3", "poi=4"))[0].poi == "p"
    with pytest.raises(UsageError, match="no file has that column"):
        read_all_events(path, columns=("lat=y",))


def test_poi_metadata_table_is_sorted_first(write_file):
    actual = read_all_events(write_file(CANONICAL_CSV), write_file("id,Name,category,hidden\np1,Corner,Bar,Yes\n"))
    assert actual[0] == PoiMetadataEvent("p1", "Corner", ("Bar",), hidden=True)


def test_visit_after_full_chunk_of_poi_metadata_is_a_visit(write_file):
    metadata_lines = "".join(f'{{"type": "poi", "poi": {number}, "lat": 1}}\n' for number in range(1000))
    assert (
        read_all_events(write_file(metadata_lines + '{"who": "u", "poi": 1, "time": 1}'), columns=("user=who",))[
            -1
        ].user
        == "u"
    )


def test_json_lines_array_and_stdin_yield_equal_events(write_file, monkeypatch):
    records = [{"userId": 2**63, "venue": {"id": "p"}, "time": 5, "lat": float("nan"), "categories": ["A|B"]}] * 2
    lines = "\n".join(map(json.dumps, records))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(lines.encode()))))
    expected = parse_event(b'{"user": "9223372036854775808", "poi": "p", "time": 5, "poi_categories": ["A|B"]}')
    for path in (write_file(lines), write_file(json.dumps(records, indent=1)), write_file(json.dumps(records)), "-"):
        assert read_all_events(path, columns=("poi=venue.id",)) == [expected] * 2
    assert read_all_events(write_file(lines + "\n[1]"), columns=("poi=venue.id",))[2].line == 3


def test_parquet_converts_types_and_escapes_glob_characters(tmp_path):
    row = """SELECT {}::DECIMAL(20, 0) AS user_id, {{'id': 7}} AS venue, ['Bar'] AS categories,
        40.5::DECIMAL(8, 6) AS lat, TIMESTAMPTZ '2012-04-03 18:00:00+00' AS time"""
    (directory := tmp_path / "user_id=1").mkdir()
    for name, user in (("it's*.parquet", 2**63 + 1), ("it's other.parquet", 2)):
        duckdb.sql(row.format(user)).write_parquet(str(directory / name))
    [visit] = read_all_events(directory / "it's*.parquet", columns=("poi=venue.id",), timezone="America/New_York")
    assert (visit.user, visit.poi, visit.poi_categories, visit.lat) == (str(2**63 + 1), "7", ("Bar",), 40.5)
    assert visit.time == "2012-04-03T14:00:00-04:00"


def test_erasure_without_time_is_sorted_after_preceding_rows(write_file):
    first_path = write_file("type,user,poi,time\n,u,b,9\n,u,a,5\nForget,u,,\n,u,c,9\npoi,,a,7\n")
    actual = read_all_events(first_path, write_file("type,user\nforget,v\n"))
    assert [(type(event), getattr(event, "poi", None) or event.user) for event in actual] == [
        *((Visit, "a"), (PoiMetadataEvent, "a"), (Visit, "b"), (ErasureEvent, "u"), (Visit, "c"), (ErasureEvent, "v"))
    ]


ids = st.text('ab0 ,;"\t\n|é', min_size=1, max_size=4).filter(lambda text: text == text.strip())


@deterministic
@given(
    st.lists(st.lists(st.tuples(ids, ids, st.integers(1, 4)), min_size=1, max_size=8), min_size=1, max_size=3),
    st.sampled_from(",;\t|"),
    st.integers(1, 4),
)
def test_csv_round_trips_in_stable_time_order(write_file, files, delimiter, chunk_row_count):
    paths = []
    for rows in files:
        csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([("user", "poi", "time"), *rows])
        paths.append(write_file(text.getvalue()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "BLOCK_CHARACTERS", 8 * chunk_row_count)
        patch.setattr(reader, "MAX_RUN_ROWS", chunk_row_count)
        actual = [(visit.user, visit.poi, visit.timestamp_ms // 1000) for visit in read_all_events(*paths)]
    assert actual == sorted((row for rows in files for row in rows), key=lambda row: row[2])


@deterministic
@given(
    st.lists(
        st.tuples(*map(st.sampled_from, (["", "1", "2"], [*"uvuv", ""], "pq", [*"1234", "x"], ["", "", "1", "99"]))),
        max_size=12,
    ),
    st.none() | st.sampled_from(["", "2"]),
    st.integers(1, 4),
)
def test_visit_arrays_match_events(write_file, rows, erasure_time, chunk_row_count):
    lines = ["id,user,poi,time,lat", *map(",".join, rows), *[",w,p,3,"] * 12]
    paths = [write_file("\n".join(lines))]
    if erasure_time is not None:
        paths += [write_file(f"type,user,time\nforget,u,{erasure_time}\n"), paths[0]]
    expected = {}
    for event in read_all_events(*paths):
        if isinstance(event, ErasureEvent):
            expected = {key: visit for key, visit in expected.items() if key[0] != event.user}
        elif isinstance(event, Visit):
            expected.setdefault((event.user, event.id), (event.user, event.poi, event.timestamp_ms))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "BLOCK_CHARACTERS", 8 * chunk_row_count)
        patch.setattr(reader, "MAX_RUN_ROWS", chunk_row_count)
        actual = read_visits(paths, InputSettings())
    columns = zip(actual.user_indices, actual.poi_indices, actual.timestamps_ms, strict=True)
    assert [(actual.users[user], actual.pois[poi], timestamp_ms) for user, poi, timestamp_ms in columns] == list(
        expected.values()
    )
    assert actual.users == list(dict.fromkeys(user for user, _, _ in expected.values()))


@deterministic
@given(
    st.sampled_from([b"", CANONICAL_CSV.encode(), b'{"user": 1, "poi": 2, "time": 3}\n']),
    st.binary(max_size=40),
    st.data(),
)
def test_corrupt_input_raises_only_trailcast_error(write_file, content, noise, data):
    index = data.draw(st.integers(0, len(content)))
    try:
        assert read_all_events(write_file(content[:index] + noise + content[index:]))
    except TrailcastError as error:
        assert "visits.csv" in str(error)
