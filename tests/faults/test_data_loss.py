"""When Kafka has lost data that the service needs, the service stops and logs how to recover."""

import os
import shutil

import pytest
from confluent_kafka import Producer

from tests.faults.harness import FaultHarness
from tests.support.service import create_service, publish_events, read_json_values, read_records
from trailcast.ops.broker import LocalBroker
from trailcast.stream.state.storage.rows import ROW_HEADER

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def harness(broker, prefix, tmp_path):
    """A harness whose service has processed some visits and then stopped."""
    with FaultHarness([broker], prefix, tmp_path, seed=3, score=False, session_timeout=3) as harness:
        harness.wait_until(lambda: len(harness.traffic.visits) > 20, "traffic")
        harness.traffic.stop()
        harness.wait_until_consistent()
        assert harness.service.stop() == 0
        yield harness


def assert_startup_fails(harness, expected_message):
    harness.service.start(wait=False)
    harness.wait_for_log_message(expected_message)
    assert not harness.service.is_ready()
    assert harness.service.stop() == 0


def start_with_accept_loss(harness):
    harness.service.options["accept_loss"] = True
    harness.service.start()
    wait_for_rejected_record(harness, "reason", "expired")


def wait_for_rejected_record(harness, field, expected_value):
    harness.wait_until(
        lambda: any(record[field] == expected_value for record in harness.output.rejected_records),
        f"a rejected record with {field}={expected_value}",
    )


def wait_for_intake(instance, record_count):
    instance.wait_until(lambda: instance.get_metric("trailcast_records_total") >= record_count, "intake to read input")


def read_first_state_partition(harness):
    records = read_records(harness.address, harness.prefix + "state")
    return [record.value() for record in records if record.partition() == 0]


def test_deleted_event_batches_are_rebuilt_from_input(harness):
    with harness.create_instance(["intake"]) as intake:
        harness.traffic.send_events(50)
        wait_for_intake(intake, 50)
    harness.delete_topic("packs")
    assert_startup_fails(harness, "was recreated or truncated")

    harness.delete_topic("packs")
    harness.delete_group("intake")
    start_with_accept_loss(harness)
    harness.verify_final_output()
    assert harness.service.stop() == 0


def test_state_in_newer_format_is_not_modified(harness):
    producer = Producer({"bootstrap.servers": harness.address})
    cursor_row = ROW_HEADER.pack(2**60, 0) + bytes([99]) + b" from a later release"
    producer.produce(harness.prefix + "state", cursor_row, b"c", partition=0)
    assert producer.flush(60) == 0
    expected_rows = read_first_state_partition(harness)
    assert_startup_fails(harness, "is in format 99")
    assert read_first_state_partition(harness) == expected_rows


def test_expired_event_batches_are_reported_and_lost_state_requires_accept_loss(harness):
    with harness.create_instance(["intake"]) as intake:
        harness.traffic.send_discarded_visits(20)
        wait_for_intake(intake, 20)
    harness.truncate_topic("packs")
    harness.service.start()
    harness.traffic.send_events(50)
    wait_for_rejected_record(harness, "topic", harness.prefix + "packs")
    harness.verify_final_output()
    assert harness.service.get_metric("trailcast_input_records", outcome="lost") == 20

    assert harness.service.stop() == 0
    harness.truncate_topic("state")
    shutil.rmtree(harness.data_directory)
    assert_startup_fails(harness, "is incomplete, and the event batches needed to rebuild it have expired")
    harness.output.rejected_records.clear()
    harness.output.add_trail = lambda *_: None  # The state that prevented the reuse of trail ids is lost.
    start_with_accept_loss(harness)


def test_event_batches_that_a_regrown_log_hides_are_reported_and_counted(tmp_path):
    def send_visits(instance, visit_ids):
        for count, visit_id in enumerate(visit_ids, 1):  # Each becomes a batch of its own.
            publish_events(instance, [{"id": visit_id, "user": "u", "poi": "p", "time": "2020-01-01T12:00:00Z"}])
            wait_for_intake(instance, count)

    def create_instance(*roles):
        return create_service(broker.address, "regrown.", tmp_path, roles, partitions=1, score=False)

    def count_outcomes(instance):
        return [instance.get_metric("trailcast_input_records", outcome=name) for name in ("applied", "lost")]

    with LocalBroker(tmp_path / "kafka", port=0) as broker:
        with create_instance() as service:
            send_visits(service, "abc")
            service.wait_until(lambda: count_outcomes(service) == [3, 0], "the first visits")
        batch_count = len(read_records(broker.address, "regrown.packs"))
        broker.kill()
        for path in broker.data_dir.glob("log/regrown.packs-0/*.log"):
            os.truncate(path, 0)
        broker.start()
        with create_instance("intake") as intake:
            send_visits(intake, map(str, range(batch_count + 1)))
        with create_instance() as service:
            service.wait_until(lambda: sum(count_outcomes(service)) == batch_count + 4, "an outcome for each record")
            assert count_outcomes(service)[1] > 0
            (rejected,) = service.wait_until(lambda: read_json_values(service, "rejected"), "the report")
            assert (rejected["reason"], rejected["topic"]) == ("lost", "regrown.events")
