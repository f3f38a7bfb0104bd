import json
import stat
from itertools import chain

from trailcast.ops.cli import main
from trailcast.stream.schema.events import encode_event
from trailcast.stream.simulator import City, simulate_events

VISIT_FIELDS = {"user": "u", "poi": "p", "time": "2024-03-04T09:00:00+01:00"}


def replay_records(directory, records, *flags):
    """Run `trailcast replay` on `records`, and return its output directory."""
    (path := directory / "events.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    assert main(["replay", str(path), "--out", str(directory / "out"), "--text-encoder", "none", *flags]) == 0
    return directory / "out"


def read_trail_visits(output_directory):
    trails = map(json.loads, (output_directory / "trails.jsonl").read_text().splitlines())
    return [(visit["poi"], visit["time"], visit.get("end")) for trail in trails for visit in trail["visits"]]


def test_summary_has_true_counts_that_add_up(tmp_path, capsys):
    later_fields = VISIT_FIELDS | {"time": "2024-03-04T10:00:00+01:00"}
    records = [
        *[VISIT_FIELDS | {"id": 1}] * 2,
        later_fields | {"id": 1, "poi": "conflict", "end": "2024-03-04T10:30:00+01:00"},
        later_fields | {"user": "v", "poi": "q", "end": "2024-03-04T11:00:00+01:00"},
        VISIT_FIELDS | {"time": "never"},
        VISIT_FIELDS | {"type": "departure", "user": "w"},
        VISIT_FIELDS | {"type": "forget", "user": "x"},
        VISIT_FIELDS | {"user": "x"},
    ]
    output_directory = replay_records(tmp_path, records, "--no-score")
    assert capsys.readouterr().out.splitlines()[:2] == [
        "2 visits by 2 users to 2 POIs; 2 trails, 2 rejected, 0 models",
        "8 input records: 3 applied, 1 duplicate, 1 erased, 1 skipped, 2 rejected",
    ]
    assert sorted(read_trail_visits(output_directory)) == [
        ("p", VISIT_FIELDS["time"], None),
        ("q", "2024-03-04T10:00:00+01:00", "2024-03-04T11:00:00+01:00"),
    ]


def test_fixes_become_visits_to_operator_pois(tmp_path):
    records = [{"type": "poi", "poi": f"p{index}", "lat": 48 + index / 100, "lon": 11} for index in range(6)]
    records += [
        {"user": "u", "time": f"2024-03-04T1{index}:{minute}:00Z", "lat": 48.0001 + index / 100, "lon": 11}
        for index in range(6)
        for minute in (10, 20, 30)
    ]
    assert read_trail_visits(replay_records(tmp_path, records, "--no-score")) == [
        (f"p{index}", f"2024-03-04T1{index + 1}:10:00+01:00", f"2024-03-04T1{index + 1}:30:00+01:00")
        for index in range(6)
    ]


def test_outputs_are_private_and_vectors_omit_homes(tmp_path):
    events = chain.from_iterable(simulate_events(City(users=30, days=7, places=20, apps_per_visit=0)))
    records = [json.loads(encode_event(event)) for event in events]
    # The simulator's public POIs start with p, and its homes with h.
    for flags, expected in (([], {"p"}), (["--include-private"], {"h", "p"})):
        output_directory = replay_records(tmp_path, records, *flags)
        assert {line[0] for line in (output_directory / "vectors.txt").read_text().splitlines()[1:]} == expected
    for name in ("recommendations.jsonl", "trails.jsonl", "rejected.jsonl", "vectors.txt"):
        assert stat.S_IMODE((output_directory / name).stat().st_mode) == 0o600
