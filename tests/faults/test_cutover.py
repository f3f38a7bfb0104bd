"""A service under load moves to a second broker and more partitions, with a killed backup, restore and merge."""

import json
from itertools import chain

import pytest

from tests.faults import lifecycle_injectors
from tests.faults.harness import FaultHarness
from tests.faults.lifecycle_injectors import kill_backup, kill_restore, run_command, take_backup
from tests.support.fixtures import V1_DIRECTORY, read_json_lines
from trailcast.ops.broker import LocalBroker
from trailcast.stream.offline import saved_model
from trailcast.stream.schema.events import encode_event
from trailcast.stream.simulator import City, simulate_events

ROLES_WITHOUT_LEARNER = ("intake", "worker", "aggregator")


def simulate_city():
    """Return simulated visits, with ids that the harness's traffic does not use, and each user's following POI."""
    visits = chain.from_iterable(simulate_events(City(users=200, days=6, places=80, app_events=False)))
    records = [json.loads(encode_event(visit)) for visit in visits]
    records = [record | {name: f"city-{record[name]}" for name in ("id", "user", "poi")} for record in records]
    last_records = {record["user"]: record for record in records}
    history = [record for record in records if record is not last_records[record["user"]]]
    return history, {user: record["poi"] for user, record in last_records.items()}


def compute_accuracy(recommendations, next_pois):
    hits = [user for user, poi in next_pois.items() if recommendations[user]["pois"][0]["poi"] == poi]
    return len(hits) / len(next_pois)


def export_recommendations(harness):
    run_command(harness.service, "export", "--out", path := harness.directory / "export.jsonl")
    return {record["user"]: record for record in read_json_lines(path)}


@pytest.mark.timeout(900)
def test_cutover_to_second_broker_with_more_partitions(broker, prefix, tmp_path):
    model = saved_model.load_model(V1_DIRECTORY / "replay" / "output")[0]
    saved_model.save_model(tmp_path / "weights", model)
    history, next_pois = simulate_city()
    options = model.header.model_config | {"session_timeout": 3}
    with (
        LocalBroker(tmp_path / "kafka", port=0) as second_broker,
        FaultHarness([broker], prefix, tmp_path, score=True, roles=ROLES_WITHOUT_LEARNER, **options) as harness,
    ):
        traffic, predecessor = harness.traffic, harness.service
        run_command(predecessor, "model", "import", tmp_path / "weights")
        traffic.send_fixed_events(history)
        erased_users = ["erased before the backup", "erased after the backup"]
        erased_visits = [visit for user in erased_users for visit in traffic.send_user_visits(user, 3)]
        lifecycle_injectors.kill_worker_amid_merge("after packs", harness)
        harness.wait_until_consistent()
        expected_accuracy = compute_accuracy(export_recommendations(harness), next_pois)
        traffic.send_fixed_events([{"type": "forget", "user": erased_users[0]}])

        successor_options = {"broker": second_broker.address, "partitions": 7}
        successor = harness.create_instance(**successor_options)
        run_command(successor, "topics", "--create")
        traffic.switch_cluster(second_broker.address)
        directory = take_backup(harness, kill_backup)
        traffic.send_fixed_events([{"type": "forget", "user": erased_users[1]}])
        kill_restore("amid restore", harness, successor, directory)
        run_command(successor, "restore", directory)
        assert predecessor.is_ready()
        assert predecessor.stop() == 0
        harness.switch_cluster([second_broker], **successor_options)
        run_command(harness.service, "cutover", "release")

        traffic.send_fixed_events([visit | {"duplicate": True} for visit in erased_visits])
        harness.verify_final_output()
        published = harness.output.recommendations
        exported = export_recommendations(harness)
        assert exported.keys() == {user for user, recommendation in published.items() if recommendation}
        assert not exported.keys() & {*erased_users}
        assert expected_accuracy > 0.2
        for recommendations in (published, exported):
            assert compute_accuracy(recommendations, next_pois) == pytest.approx(expected_accuracy, abs=0.01)
            assert {recommendations[user]["model"] for user in next_pois} == {1}
