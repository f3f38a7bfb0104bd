"""End-to-end tests of the service on a Kafka broker, observed through confluent-kafka."""

import itertools
import json
import signal
import subprocess
import sys

import psutil
import pytest
from confluent_kafka import Producer

from tests.support.service import publish_events, read_json_values, read_latest_recommendations, read_records
from trailcast.ops.broker import JarsUnavailableError, find_free_port
from trailcast.ops.cli import main
from trailcast.ops.runtime.service_process import ServiceProcess
from trailcast.stream.kafka.client.writer_epoch import build_epoch_headers
from trailcast.stream.kafka.intake.backfill_pacer import MAX_PENDING_SLICES, MIN_SLICE_SIZE
from trailcast.stream.offline.replay import Replay
from trailcast.stream.schema.event_batches import EVENT_BATCH_CODEC, get_partition_index
from trailcast.stream.schema.events import Visit, encode_event
from trailcast.stream.schema.outputs import encode_json
from trailcast.stream.simulator import City, simulate_events
from trailcast.stream.state.storage.rows import ROW_HEADER

EVENTS = list(itertools.chain.from_iterable(simulate_events(City(users=30, days=12, places=60))))


def test_restart_preserves_trails_and_recommendations(start_service, tmp_path, capsys):
    service = start_service(grace=60)
    midpoint, kafka = len(EVENTS) // 2, service.settings.kafka
    publish_events(service, [b"not json", {"user": "u", "poi": "p"}, *EVENTS[:midpoint]])
    service.wait_until(lambda: service.get_metric("trailcast_model_number", role="worker") >= 2, "merged models")
    assert service.get_metric("trailcast_updates_total", outcome="merged") >= 3
    assert service.stop() == 0

    (tmp_path / "rest.jsonl").write_bytes(b"\n".join(map(encode_event, EVENTS[midpoint - 20 :])))
    flags = ["--broker", kafka.broker, "--prefix", kafka.prefix]
    assert main(["publish", str(tmp_path / "rest.jsonl"), *flags]) == 0
    service.start()
    last_visit_ids = {event.user: event.id for event in EVENTS if isinstance(event, Visit)}
    service.wait_until(
        lambda: (
            {user: value["after"] for user, value in read_latest_recommendations(service).items()} == last_visit_ids
        ),
        "latest recommendations",
    )
    assert min(recommendation["model"] for recommendation in read_latest_recommendations(service).values()) >= 2
    service.wait_until(
        lambda: service.get_metric("trailcast_accuracy_ratio", ranker="model", k="10") > 0.3, "live accuracy"
    )

    replay = Replay(service.settings, freeze_at=0)
    expected = [
        trail for event in EVENTS for trail in replay.process_event(event).trails
    ] + replay.finish_stream().trails
    last_trail_ids = {trail.user: trail.id for trail in sorted(expected, key=lambda trail: trail.day)}
    closed_trails = {
        trail.id: json.loads(encode_json(trail)) for trail in expected if trail.id != last_trail_ids[trail.user]
    }
    actual_trails = service.wait_until(
        lambda: len(trails := read_json_values(service, "trails")) >= len(closed_trails) and trails, "trails"
    )
    assert {trail["id"]: trail for trail in actual_trails if trail["id"] in closed_trails} == closed_trails
    assert len({trail["id"] for trail in actual_trails}) == len(actual_trails)
    for record in read_records(kafka.broker, kafka.prefix + "recommendations"):
        assert record.partition() == get_partition_index(record.key().decode(), 4)

    capsys.readouterr()
    assert main(["tail", "rejected", "--exit", *flags]) == 0
    rejected = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert {(record["reason"], record["field"]) for record in rejected} == {("malformed", None), ("missing", "time")}


def test_sigint_stops_local_broker_and_all_roles(tmp_path):
    service = ServiceProcess({"data_dir": tmp_path, "score": False}, log=tmp_path / "log")
    with service.log.open("wb") as log:
        command = [sys.executable, "-m", "trailcast.ops", "run", "--port", str(find_free_port()), *service.flags]
        service.process = subprocess.Popen(command, stderr=log)
    try:
        service.wait_until(service.is_ready, "readiness")
        children = psutil.Process(service.process.pid).children(recursive=True)
        assert any("kafka.Kafka" in child.cmdline() for child in children)
        service.process.send_signal(signal.SIGINT)
        assert service.process.wait(60) == 0
        assert not psutil.wait_procs(children, 10)[1]
        assert "Traceback" not in service.log.read_text()
    finally:
        service.kill()


def test_demo_reports_fallback_when_kafka_is_unavailable(monkeypatch, capsys):
    def raise_unavailable(*_, **__):
        raise JarsUnavailableError("no route to the repository")

    monkeypatch.setattr("trailcast.ops.demo.backends.LocalBroker", raise_unavailable)
    monkeypatch.setattr("trailcast.ops.commands.demo.CITY", City(users=30, days=4, places=60))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["demo"]) == 0
    stdout = capsys.readouterr().out
    assert "no route to the repository" in stdout
    assert "with no broker" in stdout
    assert "They went to" in stdout


@pytest.mark.parametrize("argv", [["run", "--site", "a"], ["run", "--top", "0"], ["model", "import"]])
def test_usage_error_exits_with_status_2(argv, capsys):
    assert main(argv) == 2
    assert f"trailcast {argv[0]}: " in capsys.readouterr().err


def test_withdrawn_stale_and_erased_recommendations_are_replaced(start_service, capsys):
    service = start_service(["intake", "worker"], partitions=2, min_visitors=1)
    kafka = service.settings.kafka
    visits = [
        {"user": user, "poi": poi, "time": 1_700_000_000 + index, "poi_categories": ["Cafe"]}
        for user in ("u1", "u2", "u3")
        for index, poi in enumerate(("closed", "open"))
    ]
    publish_events(service, visits)

    def list_recommended_pois():
        return {
            user: {scored["poi"] for scored in recommendation["pois"]}
            for user, recommendation in read_latest_recommendations(service).items()
        }

    def wait_for_recommended_pois(users, pois):
        service.wait_until(lambda: list_recommended_pois() == dict.fromkeys(users, pois), f"{pois} for {users}", 60)

    wait_for_recommended_pois(("u1", "u2", "u3"), {"closed", "open"})
    service.wait_until(lambda: service.get_metric("trailcast_pois", visibility="public") == 2, "the POI metric")
    stale_records = [
        record
        for topic in ("recommendations", "places")
        for record in read_records(kafka.broker, kafka.prefix + topic)
        if record.key() == b"u3" or topic == "places"
    ]
    publish_events(service, [{"type": "poi", "poi": "closed", "hidden": True}, {"type": "forget", "user": "u3"}])
    wait_for_recommended_pois(("u1", "u2"), {"open"})

    # A worker that had lost its partitions sends what it had buffered, and a tombstone for a current user.
    def read_poi_rows():
        records = read_records(kafka.broker, kafka.prefix + "places")
        return {(record.partition(), record.key()): (record.value() or b"")[ROW_HEADER.size :] for record in records}

    (correction,) = service.wait_until(lambda: read_json_values(service, "corrections"), "the correction")
    assert (correction["type"], correction["user"]) == ("forget", "u3")
    expected_rows = read_poi_rows()
    producer, headers = Producer({"bootstrap.servers": kafka.broker}), build_epoch_headers(1)
    for record in stale_records:
        producer.produce(record.topic(), record.value(), record.key(), record.partition(), headers=headers)
    producer.produce(kafka.prefix + "recommendations", None, b"u1", get_partition_index("u1", 2), headers=headers)
    assert producer.flush(60) == 0
    wait_for_recommended_pois(("u1", "u2"), {"open"})

    service.wait_until(lambda: read_poi_rows() == expected_rows, "the POI rows to be restored", 60)

    capsys.readouterr()
    assert main(["tail", "--exit", "--user=u3", "--broker", kafka.broker, "--prefix", kafka.prefix]) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == {"user": "u3", "deleted": True}


def test_live_events_overtake_backfill_and_outputs_follow_another_prefix(start_service, prefix, broker, tmp_path):
    output_prefix, flags = prefix + "old.", ["--broker", broker.address]
    assert main(["topics", "--create", "--role=worker", "--prefix", output_prefix, "--partitions=3", *flags]) == 0
    intake = start_service(["intake"], score=False, partitions=2, output_prefix=output_prefix)
    history = [{"user": f"u{index % 50}", "poi": "p", "time": 1_600_000_000 + index * 60} for index in range(10_001)]
    (tmp_path / "history.jsonl").write_text("\n".join(map(json.dumps, history)))
    assert main(["publish", str(tmp_path / "history.jsonl"), "--prefix", prefix, *flags]) == 0
    publish_events(intake, [{"user": "live", "poi": "p", "time": 1_700_000_000}])

    def read_batched_users():
        records = read_records(broker.address, prefix + "packs")
        entries = (entry for record in records for entry in EVENT_BATCH_CODEC.decode(record.value()).events)
        return [entry.user for entry in entries if isinstance(entry, Visit)]

    batched_users = intake.wait_until(lambda: "live" in (users := read_batched_users()) and users, "the live visit")
    assert len(batched_users) <= 2 * MAX_PENDING_SLICES * MIN_SLICE_SIZE + 1

    worker = start_service(["worker"], score=False, partitions=2, output_prefix=output_prefix)
    worker.wait_until(lambda: worker.get_metric("trailcast_input_records", outcome="applied") == 10_002, "all events")
    trails = read_records(broker.address, output_prefix + "trails")
    assert {record.partition() for record in trails} == {0, 1, 2}
    assert all(record.partition() == get_partition_index(record.key().decode(), 3) for record in trails)
