from datetime import timedelta

import pytest

from tests.support.fixtures import V1_DIRECTORY
from tests.support.site import START_TIME, Site
from trailcast.ops.settings import build_settings
from trailcast.stream.offline import saved_model
from trailcast.stream.offline.replay import Replay
from trailcast.stream.serving.queries import QueryService


def test_version_1_home_is_described_only_to_its_visitor():
    model, state = saved_model.load_model(V1_DIRECTORY / "replay" / "output")
    replay = Replay.from_saved_state(build_settings(state.settings), model, state.partitions)
    queries = QueryService(replay.settings, replay.partitions.__getitem__, replay.recommender)

    home = next(visit for visit in queries.get_user("u0")["visits"] if visit["poi"] == "h0")

    assert home["poi_categories"] == ("Home (private)",) and home["lat"] is not None and home["id"] is None
    assert queries.get_poi("h0", "u1") is None and queries.get_poi_status("h0")["rule"] == "private_category"


@pytest.mark.parametrize("score", [True, False])
def test_user_description_has_id_and_end_of_each_stored_visit(score):
    site, expected = Site(history=50, score=score), []
    for index in [*range(40), *range(41, 70), 40]:  # The last is late, and belongs among the archived visits.
        time = START_TIME + timedelta(hours=index)
        end = (time + timedelta(minutes=5)).isoformat() if index % 2 else None
        site.send_visit("u", f"p{index % 7}", id=f"v{index}", time=time, end=end)
        expected.append((time.isoformat(), f"v{index}", f"p{index % 7}", end))

    visits = site.queries.get_user("u")["visits"]

    assert [(visit["time"], visit["id"], visit["poi"], visit["end"]) for visit in visits] == sorted(expected)[-50:]
