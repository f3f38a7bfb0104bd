"""Dataset presets, tested on synthetic rows, and the examples in docs/files.md."""

from pathlib import Path

import pytest

from tests.support.event_files import read_all_events
from trailcast.errors import TrailcastError
from trailcast.stream.files import read_visits
from trailcast.stream.files.presets import PRESETS_BY_NAME
from trailcast.stream.schema.columns import COLUMN_ALIASES
from trailcast.stream.schema.events import AppUse, PoiMetadataEvent, Visit
from trailcast.stream.settings.input import PRESET_NAMES, InputSettings

FILES_DOCUMENTATION = (Path(__file__).parents[4] / "docs" / "files.md").read_text(encoding="utf-8")
VENUE = "a" * 24
FOURSQUARE_ROW = f"1\t{VENUE}\t{VENUE}\tCafé\t40.5\t-74.5\t-240\tWed Apr 04 02:00:00 +0000 2012\n"


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).write_text(text, encoding="utf-8")
    return [directory / name for name in files]


@pytest.mark.parametrize(
    ("preset", "content"),
    [
        ("foursquare", FOURSQUARE_ROW.encode("latin-1")),
        ("foursquare", FOURSQUARE_ROW.encode()),
        (
            "getnext",
            "user_id,POI_id,POI_catid,POI_catname,latitude,timezone,UTC_time,local_time\n"
            f"1,{VENUE},c,Café,40.5,-240,2012-04-04 02:00:00+00:00,2012-04-03 22:00:00+00:00\n".encode(),
        ),
        (
            "mcmg",
            ",UserId,VenueId,TimeZone,Latitude,Category,Time,Date,Local_Time,Local_Time_True\r\n"
            f"9,1,{VENUE},-240,40.5,Café,02:00:00,2012404,4/4/2012 2:00,3/4/2012 22:00\r\n".encode(),
        ),
    ],
    ids=range(4),
)
def test_check_in_preset_is_detected(tmp_path, preset, content):
    (path := tmp_path / "data").write_bytes(content)
    [visit] = read_all_events(path)
    assert (visit.user, visit.poi, visit.poi_categories, visit.lat) == ("1", VENUE, ("Café",), 40.5)
    assert visit.time == "2012-04-03T22:00:00-04:00"
    assert read_all_events(path, preset=preset.upper()) == [visit]


def test_gowalla_preset_parses_headerless_rows(tmp_path):
    [visit] = read_all_events(
        *write_files(tmp_path, {"g": "3\t2010-01-02T03:00:00Z\t30.5\t-97.5\t88\n"}), timezone="America/Chicago"
    )
    assert (visit.user, visit.poi, visit.time, visit.lon) == ("3", "88", "2010-01-01T21:00:00-06:00", -97.5)


def test_context_trails_preset_splits_categories(tmp_path):
    trails = "trail_id;user_id;venue_id;timestamp\n1;2;a;2018-01-01T10:00:00-05:00\n"
    pois = "fsq_id,latitude,longitude,category,category_lvlFs\na,1.5,2.5,Bar-Tex-Mex Grill,x\nb,-1.0,-1.0,-1,x\n"
    *metadata_events, visit = read_all_events(*write_files(tmp_path, {"trails": trails, "pois": pois}))
    assert metadata_events == [PoiMetadataEvent("a", None, ("Bar", "Tex-Mex Grill"), 1.5, 2.5), PoiMetadataEvent("b")]
    assert visit.poi == "a"


@pytest.mark.parametrize("is_sample", [True, False])
def test_tsinghua_preset_collapses_repeated_visits(tmp_path, is_sample):
    rows = [("20160101080500", 7, 11, 2), ("20160101080000", 7, 10, 1), ("20160101090000", 8, 10, 1)]
    files = {
        "Categorys.txt": "0\t'Tools'\n1\t'Board\\_Games '\n'a note'\n",
        "base_poi.txt": "BaseID\tHotel\tResidence\tSports\n7\t1\t5\t0\n",
    }
    if is_sample:
        lines = [f"1,{time},{station},{app},{category}\n" for time, station, app, category in rows]
        files["data_sample.csv"] = "user_id,time,location,app_id,app_cate_id\n" + "".join(lines)
    else:
        files["App_usage_trace.txt"] = "".join(f"1 {time} {station} {app} 99\n" for time, station, app, _ in rows)
        files["App2Category.txt"] = "10\t0\n11\t1\n"
    paths = write_files(tmp_path, files)
    actual = read_all_events(tmp_path)
    assert [(type(event), *event.app_categories) for event in actual] == [
        (Visit, "Tools"),
        (AppUse, "Board Games"),
        (Visit, "Tools"),
    ]
    assert (actual[0].time, actual[0].poi_categories) == ("2016-01-01T08:00:00+08:00", ("Housing area", "Hotel"))
    assert read_all_events(*paths) == actual
    assert read_visits([tmp_path], InputSettings()).pois == ["7", "8"]


def test_talkingdata_preset_joins_active_app_labels(tmp_path):
    rows = "1,-9000000000000000001,2016-01-01 08:00:00,100.50,30.25\n2,5,2016-01-01 09:00:00,0.00,0.00\n"
    header = "event_id,device_id,timestamp,longitude,latitude\n"
    [events_path] = write_files(tmp_path, {"events.csv": header + rows + "3,5,2016-01-01 10:00:00,0.00,0.00\n"})
    with pytest.raises(TrailcastError, match="a position event requires"):
        read_all_events(events_path)
    lookup_tables = {
        "app_events.csv": "event_id,app_id,is_installed,is_active\n1,-7,1,1\n1,8,1,0\n2,8,1,1\n",
        "app_labels.csv": "app_id,label_id\n-7,1\n-7,2\n8,3\n",
        "label_categories.csv": "label_id,category\n1,\n2,chess\n3,maps\n",
    }
    write_files(tmp_path, lookup_tables)
    visit, app_use = read_all_events(tmp_path)
    assert (visit.user, visit.poi, visit.app_categories) == ("-9000000000000000001", "30.25,100.50", ("chess",))
    assert (type(app_use), app_use.time, app_use.app_categories) == (AppUse, "2016-01-01T09:00:00+08:00", ("maps",))


def test_documentation_lists_all_aliases_and_presets():
    assert set(PRESETS_BY_NAME) == {"", *PRESET_NAMES}
    assert all(f"| `{name}` | `trailcast replay" in FILES_DOCUMENTATION for name in PRESETS_BY_NAME if name)
    for field, *aliases in map(str.split, COLUMN_ALIASES.values()):
        assert not aliases or f"| `{field}` | {', '.join(aliases)} |" in FILES_DOCUMENTATION
