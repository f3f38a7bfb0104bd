"""The commands of docs/lifecycle.md, run in their order on one broker."""

import json
import shlex
from contextlib import ExitStack
from itertools import chain

import pyarrow.parquet
import pytest

import trailcast
from tests.integration.test_docs import LIFECYCLE_PAGE, find_code_blocks, find_commands
from tests.support.service import create_service, publish_events, read_json_values, read_latest_recommendations
from trailcast.ops.cli import main
from trailcast.stream.files.writer import write_events
from trailcast.stream.simulator import City, simulate_events

HISTORY = list(chain.from_iterable(simulate_events(City(users=24, days=8, places=30, app_events=False))))
USERS = {visit.user for visit in HISTORY}
ROLES_WITHOUT_LEARNER = ("intake", "worker", "aggregator")


class PageRunner:
    """Runs the page's commands one at a time. Services get short timeouts and free ports."""

    def __init__(self, address, directory, capsys, stack):
        self.commands = [shlex.split(line)[1:] for line in find_commands(LIFECYCLE_PAGE)]
        self._address, self._directory, self._capsys, self._stack = address, directory, capsys, stack

    def run_command(self, expected_name):
        """Run the next command, and return its output."""
        assert (arguments := self.commands.pop(0))[0] == expected_name
        self._capsys.readouterr()
        assert main(arguments) == 0, self._capsys.readouterr().err
        return self._capsys.readouterr().out

    def start_service(self, roles=ROLES_WITHOUT_LEARNER):
        name, *flags = self.commands.pop(0)
        assert name == "run"
        options = {flag[2:].replace("-", "_"): value for flag, value in zip(flags[::2], flags[1::2], strict=True)}
        options.pop("http", None)
        service = create_service(self._address, options.pop("prefix", "trailcast."), self._directory, roles, **options)
        return self._stack.enter_context(service)


@pytest.fixture
def page(broker, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRAILCAST_BROKER", broker.address)
    monkeypatch.setenv("TRAILCAST_TEXT_ENCODER", "none")
    write_events(tmp_path / "history.csv", [HISTORY])
    (tmp_path / "corrections.jsonl").write_text(*find_code_blocks(LIFECYCLE_PAGE, "json"))
    with ExitStack() as stack:
        yield PageRunner(broker.address, tmp_path, capsys, stack)


def send_visit(service, user, visit_id):
    publish_events(service, [{"id": visit_id, "user": user, "poi": "p1", "time": "2024-02-01T12:00:00+01:00"}])


def wait_for_recommendation(service, user, visit_id):
    """Wait for the recommendation on the topic that consumers of the first deployment read."""
    service.wait_until(lambda: read_latest_recommendations(service).get(user, {}).get("after") == visit_id, visit_id)


def count_visits(service, user):
    return len((service.get_json(f"/v1/users/{user}") or {}).get("visits", ()))


@pytest.mark.timeout(600)
def test_documented_life_cycle(page, tmp_path, capsys):
    # Going live: one user is already active, and another has been erased.
    page.run_command("replay")
    old = page.start_service()
    publish_events(old, [{"type": "forget", "user": "u5"}])
    send_visit(old, "u6", "before import")
    wait_for_recommendation(old, "u6", "before import")
    erased_count, expected_count = (sum(visit.user == user for visit in HISTORY) for user in ("u5", "u6"))
    assert page.run_command("model").splitlines()[1:] == [
        f"users: {len(USERS) - 2} new, 1 merged, 1 erased",
        f"visits: {len(HISTORY) - erased_count} added, 0 duplicate, 0 conflicting, {erased_count} erased, 0 retracted",
    ]
    assert count_visits(old, "u6") == expected_count + 1
    old.wait_until(lambda: read_latest_recommendations(old).keys() == USERS - {"u5"}, "all recommendations")
    assert min(len(record["pois"]) for record in read_latest_recommendations(old).values()) == 10

    page.run_command("publish")
    old.wait_until(lambda: len(read_json_values(old, "corrections")) == 5, "the corrections")
    remaining_users = USERS - {"u5", "u3"}
    page.run_command("export")
    exported = pyarrow.parquet.read_table(tmp_path / "recommendations.parquet").to_pylist()
    assert sorted(record["user"] for record in exported) == sorted(remaining_users)

    page.run_command("backup")
    assert trailcast.load(tmp_path / "nightly").predict("u6").after == "before import"
    output = page.run_command("restore")
    assert f"restored {len(remaining_users)} users" in output
    assert "--input-topics=trailcast.backfill,trailcast.events" in output
    for used_prefix in ("restored.", "trailcast."):
        assert main(["restore", "nightly", "--prefix", used_prefix]) == 2
        assert "is in use" in capsys.readouterr().err

    # The cut-over, with a visit or an erasure between every two steps.
    page.run_command("cutover")
    send_visit(old, "u7", "after hold")
    page.run_command("backup")
    send_visit(old, "u8", "after backup")
    publish_events(old, [{"type": "forget", "user": "u9"}])
    assert "will train a new model" in page.run_command("restore")
    new = page.start_service(roles=())
    new.wait_until(lambda: new.get_metric("trailcast_model_number", role="worker"), "a model of the new shape")
    send_visit(old, "u10", "both running")
    wait_for_recommendation(old, "u10", "both running")
    assert (new.stop(), old.stop()) == (0, 0)
    send_visit(old, "u11", "both stopped")
    new = page.start_service()
    page.run_command("cutover")
    assert not page.commands

    def list_trail_visit_ids():
        return sorted(visit["id"] for trail in read_json_values(old, "trails") for visit in trail["visits"])

    expected_ids = ["after backup", "after hold", "before import", "both running", "both stopped"]
    new.wait_until(lambda: len(list_trail_visit_ids()) >= len(expected_ids), "the released trails")
    assert list_trail_visit_ids() == expected_ids
    assert read_latest_recommendations(old)["u11"]["after"] == "both stopped"
    assert read_latest_recommendations(old).keys() == remaining_users - {"u9"}
    assert [count_visits(new, user) for user in ("u5", "u9", "u6")] == [0, 0, expected_count + 1]
    assert main(["model", "show", "--prefix", "v2."]) == 0
    assert json.loads(capsys.readouterr().out)["shape"]["dimension"] == "64"


@pytest.mark.timeout(300)
def test_import_and_publish_may_precede_the_first_run(broker, prefix, tmp_path, capsys):
    write_events(tmp_path / "history.csv", [HISTORY[:-20]])
    write_events(tmp_path / "live.csv", [HISTORY[-40:]])
    trailcast.replay(tmp_path / "history.csv", tmp_path / "replay", text_encoder="none")
    flags = [f"--broker={broker.address}", f"--prefix={prefix}"]
    assert main(["publish", str(tmp_path / "live.csv"), *flags]) == 0
    assert main(["model", "import", str(tmp_path / "replay"), *flags]) == 0
    assert "it completes the import when it starts" in capsys.readouterr().out
    with create_service(broker.address, prefix, tmp_path, ROLES_WITHOUT_LEARNER) as service:
        service.wait_until(lambda: f"import: users: {len(USERS)} new" in service.log.read_text(), "the counts")
        expected = {visit.user: (visit.id, 1, 10) for visit in HISTORY}

        def summarize_recommendations():
            records = read_latest_recommendations(service).items()
            return {user: (record["after"], record["model"], len(record["pois"])) for user, record in records}

        service.wait_until(lambda: summarize_recommendations() == expected, "full recommendations")
        assert sum(count_visits(service, user) for user in USERS) == len(HISTORY)
