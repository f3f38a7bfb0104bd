import os
import shutil
from contextlib import closing

import pytest

from trailcast.errors import TrailcastError
from trailcast.ops.settings import build_settings
from trailcast.stream.kafka.worker.state_directory import StateDirectory


@pytest.fixture
def settings(tmp_path):
    return build_settings({"data_dir": str(tmp_path)})


def create_state(settings, topic_id="topic"):
    directory = StateDirectory(settings, topic_id)
    directory.path.mkdir(exist_ok=True)
    return directory


def test_concurrent_workers_lock_separate_directories(settings):
    with closing(create_state(settings)) as first, closing(create_state(settings)) as second:
        assert [first.path.parent.name, second.path.parent.name] == ["trailcast.worker-0", "trailcast.worker-1"]


@pytest.mark.parametrize(("topic_id", "is_preserved"), [("topic", True), ("recreated", False)])
def test_restart_preserves_state_only_for_same_topic_id(settings, topic_id, is_preserved):
    (previous := create_state(settings)).close()
    with closing(StateDirectory(settings, topic_id)) as current:
        assert current.path.parent == previous.path.parent
        assert previous.path.exists() == is_preserved


def test_only_idle_unlocked_state_is_deleted(settings):
    locked, abandoned, recent = (create_state(settings) for _ in range(3))
    for directory in (locked, abandoned, recent):
        os.utime(directory.path.parent / "lock", (0, 0))
    recent.record_heartbeat()
    abandoned.close()
    recent.close()
    with closing(locked):
        locked.delete_abandoned_state()
    assert [directory.path.exists() for directory in (locked, abandoned, recent)] == [True, False, True]


def test_deleted_directory_is_detected_and_successor_state_is_preserved(settings):
    with closing(create_state(settings)) as original:
        shutil.rmtree(original.path.parent)
        with closing(create_state(settings)) as successor:
            assert successor.path == original.path
            with pytest.raises(TrailcastError, match="was deleted"):
                original.record_heartbeat()
            original.delete_state()
            assert successor.path.exists()
