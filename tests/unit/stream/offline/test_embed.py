import json

import pytest
from gensim.models import KeyedVectors

from trailcast.learners.core.keys import hash_id
from trailcast.ops.cli import main
from trailcast.stream.files import read_visits
from trailcast.stream.offline.embed import build_trails
from trailcast.stream.settings.input import InputSettings

EVENTS = [
    {"id": 1, "user": "a", "poi": "late", "time": "2024-01-05T23:30:00-05:00"},
    {"id": 2, "user": "a", "poi": "early bar", "time": "2024-01-05T08:00:00-05:00"},
    {"id": 2, "user": "a", "poi": "early bar", "time": "2024-01-05T08:00:00-05:00"},
    {"id": 3, "user": "a", "poi": "park", "time": "2024-01-06T00:30:00-05:00"},
    {"id": 1, "user": "b", "poi": "secret", "time": "2024-01-05T09:00:00+09:00"},
    {"type": "forget", "user": "b", "time": "2024-01-05T10:00:00+09:00"},
    {"id": 2, "user": "b", "poi": "park", "time": "2024-01-08T01:00:00+09:00"},
]


@pytest.fixture
def events_path(tmp_path):
    (path := tmp_path / "events.jsonl").write_text("".join(json.dumps(event) + "\n" for event in EVENTS))
    return str(path)


def test_trails_group_local_days_and_omit_duplicate_and_erased_visits(events_path):
    trails = build_trails(read_visits([events_path], InputSettings()))
    assert trails.users.tolist() == list(map(hash_id, "aab"))
    assert (trails.lengths.tolist(), trails.weekends.tolist()) == ([2, 1, 1], [False, True, False])
    assert trails.pois.tolist() == list(map(hash_id, ["early bar", "late", "park", "park"]))


@pytest.mark.parametrize("flags", [[], ["--shards", "20", "--merge-rule", "average"], ["--threads", "8"]])
def test_embed_writes_one_vector_per_poi(events_path, tmp_path, flags):
    assert main(["embed", events_path, "--out", str(tmp_path / "v.txt"), "--dimension", "24", *flags]) == 0
    vectors = KeyedVectors.load_word2vec_format(tmp_path / "v.txt")
    assert vectors.index_to_key == ["early%20bar", "late", "park"] and vectors.vector_size == 24


@pytest.mark.parametrize(
    "flags", [["--threads", "0"], ["--shards", "0"], ["--out", "no/v.txt"], ["--out", "events.jsonl"]]
)
def test_usage_error_names_invalid_flag(events_path, tmp_path, monkeypatch, capsys, flags):
    monkeypatch.chdir(tmp_path)
    assert main(["embed", events_path, "--out", "v.txt", *flags]) == 2
    assert flags[0] in capsys.readouterr().err


def test_embed_fails_on_input_without_visits(tmp_path):
    (tmp_path / "none.csv").write_text("user,poi,time\n")
    assert main(["embed", str(tmp_path / "none.csv"), "--out", str(tmp_path / "v.txt")]) == 1
    assert not (tmp_path / "v.txt").exists()
