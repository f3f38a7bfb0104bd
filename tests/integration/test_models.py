"""`trailcast model` on a running service: import, rollback and configuration errors."""

import json
from itertools import chain

import pytest
from msgspec.structs import replace

from tests.support.service import publish_events, read_latest_recommendations
from tests.support.weights import assert_weights_equal
from trailcast.fed_agg.messages import Model
from trailcast.ops.cli import main
from trailcast.stream.offline import saved_model
from trailcast.stream.schema.events import Visit, encode_event
from trailcast.stream.simulator import City, simulate_events

HISTORY_VISIT_COUNT = 800
ROLES_WITHOUT_LEARNER = ["intake", "worker", "aggregator"]


@pytest.fixture(scope="module")
def visits():
    return list(chain.from_iterable(simulate_events(City(users=30, days=14, places=60, app_events=False))))


@pytest.fixture(scope="module")
def replay_directory(visits, tmp_path_factory):
    """The output directory of a replay of the first `HISTORY_VISIT_COUNT` visits."""
    directory = tmp_path_factory.mktemp("replay")
    history_path = directory / "history.jsonl"
    history_path.write_bytes(b"\n".join(map(encode_event, visits[:HISTORY_VISIT_COUNT])))
    assert main(["replay", str(history_path), "--out", str(directory / "out"), "--text-encoder", "none"]) == 0
    return directory / "out"


@pytest.fixture(scope="module")
def replay_model(replay_directory):
    return saved_model.load_model(replay_directory)[0]


@pytest.fixture
def run_model_command(broker, prefix, capsys):
    """A function that runs `trailcast model`, checks the exit status and returns stdout plus stderr."""

    def run_command(*arguments, expected_status=0):
        capsys.readouterr()
        assert main(["model", *map(str, arguments), "--broker", broker.address, "--prefix", prefix]) == expected_status
        return "".join(capsys.readouterr())

    return run_command


@pytest.fixture
def export_served_model(run_model_command, tmp_path):
    def export_model():
        run_model_command("export", "--include-private", "--out", tmp_path / "exported")
        return saved_model.load_model(tmp_path / "exported")[0]

    return export_model


def get_recommendation(service, user):
    return service.get_json(f"/v1/users/{user}/recommendations?top=100") or {}


def test_import_serves_replay_weights_and_users(
    start_service, run_model_command, export_served_model, visits, replay_directory, replay_model
):
    service = start_service(ROLES_WITHOUT_LEARNER, grace=600)
    assert run_model_command("import", replay_directory).startswith("serving model 1\nusers: 30 new, 0 merged")
    history = visits[:HISTORY_VISIT_COUNT]
    user = history[-1].user
    home_pois = {visit.poi for visit in history if visit.user == user and visit.poi.startswith("h")}
    assert home_pois

    def is_import_served():
        recommendation = get_recommendation(service, user)
        return recommendation.get("after") == history[-1].id and recommendation["model"] == 1

    service.wait_until(is_import_served, "a recommendation from the imported model and history")
    service.wait_until(
        lambda: home_pois <= {scored["poi"] for scored in get_recommendation(service, user)["pois"]}, "the user's home"
    )
    assert_weights_equal(export_served_model().weights, replay_model.weights)


@pytest.mark.timeout(600)
def test_rollback_restores_earlier_weights_after_training(
    start_service, run_model_command, export_served_model, visits, replay_directory, replay_model
):
    service = start_service(grace=600, round_deadline=600, round_visits=150, keep_models=20)
    run_model_command("import", replay_directory)
    last_imported_visit = visits[HISTORY_VISIT_COUNT - 1]
    user = last_imported_visit.user
    service.wait_until(lambda: get_recommendation(service, user).get("after") == last_imported_visit.id, "the import")
    publish_events(service, visits[HISTORY_VISIT_COUNT:])
    service.wait_until(lambda: json.loads(run_model_command("show"))["weights_of"] > 1, "a training round")
    service.stop()
    service = start_service(ROLES_WITHOUT_LEARNER)

    rollback_version = int(run_model_command("rollback").split()[2].rstrip(","))
    lines = run_model_command("list").splitlines()
    trained_versions = [int(line.split()[0]) for line in lines if line.endswith(("import", "merge"))]
    assert export_served_model().header.weights_version == trained_versions[-2]
    assert trained_versions[-2] < trained_versions[-1] < rollback_version

    assert f"serving model {rollback_version + 1}, with the weights of 1" in run_model_command("rollback", 1)
    assert_weights_equal(export_served_model().weights, replay_model.weights)
    assert "rollback to 1" in run_model_command("list").splitlines()[-1]
    publish_events(service, [Visit(user, "last", "p1", visits[-1].time, visits[-1].timestamp_ms, 3600)])
    service.wait_until(lambda: get_recommendation(service, user).get("model") == rollback_version + 1, "the rollback")
    service.wait_until(lambda: read_latest_recommendations(service)[user]["after"] == "last", "a new recommendation")


def test_rollback_without_earlier_model_fails(start_service, run_model_command):
    start_service(["aggregator"])
    assert "those kept are: none" in run_model_command("rollback", expected_status=1)


def test_import_with_other_model_config_is_rejected(
    start_service, run_model_command, export_served_model, replay_model, tmp_path
):
    start_service(["aggregator"])
    saved_model.save_model(tmp_path / "matching", replay_model)
    run_model_command("import", tmp_path / "matching")
    header = replace(replay_model.header, model_config=replay_model.header.model_config | {"dimension": "64"})
    saved_model.save_model(tmp_path / "other", Model(header, replay_model.weights))
    assert "--dimension '64', not '128'" in run_model_command("import", tmp_path / "other", expected_status=2)
    assert_weights_equal(export_served_model().weights, replay_model.weights)


def test_import_of_replay_on_hub_is_rejected(start_service, run_model_command, replay_directory):
    start_service(["aggregator"])
    assert "import it on a site" in run_model_command("import", replay_directory, expected_status=2)


def test_restart_with_changed_settings_exits_and_preserves_model(
    start_service, run_model_command, export_served_model, replay_directory, replay_model
):
    service = start_service(ROLES_WITHOUT_LEARNER)
    run_model_command("import", replay_directory)
    service.stop()
    for role, setting, value in [("aggregator", "dimension", 64), ("worker", "partitions", 3)]:
        service = start_service([role], wait=False, **{setting: value})
        assert service.process.wait(120) == 2
        assert f"--{setting}" in service.log.read_text()
    assert_weights_equal(export_served_model().weights, replay_model.weights)


@pytest.mark.parametrize("action", ["list", "rollback"])
def test_command_fails_when_models_topic_is_missing(action, run_model_command, prefix):
    assert f"there is no topic {prefix}models" in run_model_command(action, expected_status=1)
