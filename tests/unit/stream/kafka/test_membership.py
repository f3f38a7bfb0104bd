import shutil
import stat

import pytest

from trailcast.errors import UsageError
from trailcast.learners.core.keys import hash_id
from trailcast.ops.cli import main
from trailcast.ops.settings import build_settings
from trailcast.stream.kafka.admin import topics
from trailcast.stream.kafka.aggregator.membership import load_membership


@pytest.fixture
def options(tmp_path, monkeypatch):
    """The settings of the site north, with paths relative to the working directory."""
    monkeypatch.chdir(tmp_path)
    for name in ("hub", "north", "south"):
        assert main(["keygen", "--out", f"keys/{name}"]) == 0
    (tmp_path / "pois.csv").write_text("poi,poi_categories\np9,Café\np1,Home\np5,\n")
    return {"site": "north", "identity_key": "keys/north.key", "trusted_keys": "keys", "poi_directory": "pois.csv"}


def test_keygen_writes_owner_only_key_and_never_overwrites(options, tmp_path, capsys):
    key_path = tmp_path / "keys" / "north.key"
    key = key_path.read_bytes()
    assert stat.S_IMODE(key_path.stat().st_mode) == 0o600
    assert main(["keygen", "--out", "keys/north"]) == 2
    assert "exists" in capsys.readouterr().err
    assert key_path.read_bytes() == key


def test_directory_keeps_file_order_and_marks_private_categories(options):
    identity, agreement = load_membership(build_settings(options))
    assert (identity.name, identity.site_names) == ("north", ["north", "south"])
    assert agreement.poi_keys.tolist() == [hash_id(poi) for poi in ("p9", "p1", "p5")]
    assert agreement.is_private.tolist() == [False, True, False]
    assert load_membership(build_settings({})) is None


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"identity_key": "", "poi_directory": ""}, "a site requires --identity-key and --poi-directory"),
        ({"identity_key": "keys/south.key"}, "does not match north.pub"),
        ({"identity_key": "keys/north.pub"}, "expected a .key file"),
        ({"site": "east"}, "east.pub cannot be read"),
        ({"site": "hub"}, "reserved"),
        ({"trusted_keys": "missing"}, "has 0 site keys"),
        ({"trusted_keys": "copied"}, "one key under two names"),
        ({"poi_directory": "missing.csv"}, "--poi-directory missing.csv"),
        ({"poi_directory": "repeated.csv"}, "1 rows that repeat"),
        ({"poi_directory": "visits.csv"}, "is not a POI"),
    ],
)
def test_invalid_settings_are_rejected(options, tmp_path, changes, reason):
    shutil.copytree(tmp_path / "keys", tmp_path / "copied")
    shutil.copy(tmp_path / "keys" / "south.pub", tmp_path / "copied" / "west.pub")
    (tmp_path / "repeated.csv").write_text("poi,poi_categories\np1,Café\np1,Bar\n")
    (tmp_path / "visits.csv").write_text("user,poi,time\nu1,p1,2024-03-04T09:00:00Z\n")
    with pytest.raises(UsageError, match=reason):
        load_membership(build_settings(options | changes))


def test_site_may_write_only_its_own_topic_on_the_hub(options):
    site_acls = topics.list_hub_acls(build_settings(options | {"hub": "hub.example.com:9092"}).kafka)
    assert [str(acl) for acl in site_acls] == [
        "Read and Write on topic trailcast.site.north",
        "Read on topic trailcast.models",
        "Write on transactional id trailcast.site-north",
    ]
    hub_topics = topics.plan_topics(build_settings(options | {"site": ""}), ["aggregator"])
    assert {topic.name.removeprefix("trailcast.") for topic in hub_topics} == {
        "updates",
        "models",
        "site.north",
        "site.south",
    }
