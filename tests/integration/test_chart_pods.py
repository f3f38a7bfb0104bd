"""The chart's rendered commands, environments and probes, run as processes on real Kafka."""

import itertools
import os
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event

import pytest

from tests.support.chart import Pod, build_environment
from tests.support.http import AUTH_HEADERS, build_user_path, send_request
from tests.support.service import FAST_OPTIONS
from trailcast.ops.settings import build_settings
from trailcast.stream.kafka.admin.partition_owners import fetch_worker_assignment

USERS = [f"user-{index}" for index in range(12)]
WORKER_NAMES = ("worker-0", "worker-1")
PREFIX = "chart."


@pytest.fixture(scope="module")
def pods(broker, tmp_path_factory):
    settings = FAST_OPTIONS | {"broker": broker.address, "prefix": PREFIX, "drain_delay": 2}
    values = {f"settings.{name}": value for name, value in settings.items()} | {"backup.enabled": "true"}
    with ExitStack() as stack:
        pods = {}
        for name in ("intake", *WORKER_NAMES, "learner", "aggregator"):
            pods[name] = Pod(name.partition("-")[0], values, tmp_path_factory.mktemp(name)).start(wait=False)
            stack.callback(pods[name].kill)
        for pod in pods.values():
            pod.wait_until(pod.is_ready, "the readiness probe to pass")
        yield pods


def wait_for_both_workers(pods, broker):
    """Wait until each worker owns partitions, under its pod's address and fixed port."""
    kafka = build_settings({"broker": broker.address, "prefix": PREFIX}).kafka
    expected_urls = {f"http://127.0.0.1:{pods[name].ports['worker']}" for name in WORKER_NAMES}
    pods["intake"].wait_until(
        lambda: set(fetch_worker_assignment(kafka).urls_by_partition.values()) == expected_urls, "both workers", 60
    )
    for name in WORKER_NAMES:
        pods[name].wait_until(pods[name].is_ready, "the worker to be ready")


def test_every_role_passes_its_probes(pods, broker):
    wait_for_both_workers(pods, broker)
    for name, pod in pods.items():
        assert pod.is_probe_passing("startupProbe")
        assert pod.is_probe_passing("livenessProbe")
        assert list(pod.get_json("/readyz")["roles"]) == [name.partition("-")[0]]
        assert send_request(pod, "/v1/users/nobody").status == 401
        assert send_request(pod, "/v1/users/nobody", **AUTH_HEADERS).status == 404


def test_rolling_restart_of_workers_fails_no_request_and_loses_no_visit(pods, broker):
    api, is_finished, statuses, posted_counts = pods["intake"], Event(), Counter(), Counter()

    def post_visits():
        for index, user in enumerate(itertools.cycle(USERS)):
            visit = {"user": user, "poi": f"poi-{index % 7}", "time": 1_700_000_000 + 60 * index}
            assert send_request(api, "/v1/events", "POST", visit, **AUTH_HEADERS).status == 202
            posted_counts[user] += 1
            if is_finished.wait(0.05):
                return

    def request_recommendations(users):
        results = []
        while not is_finished.wait(0.05):
            path = f"{build_user_path(users[len(results) % len(users)])}/recommendations"
            results.append(send_request(api, path, **AUTH_HEADERS).status)
        return results

    with ThreadPoolExecutor() as executor:
        posting = executor.submit(post_visits)
        queries = [executor.submit(request_recommendations, USERS[index::3]) for index in range(3)]
        try:
            for worker in (pods[name] for name in WORKER_NAMES):
                wait_for_both_workers(pods, broker)
                worker.process.terminate()
                worker.wait_until(lambda worker=worker: not worker.is_ready(), "the worker to drain")
                response = send_request(worker, f"{build_user_path(USERS[0])}/recommendations", **AUTH_HEADERS)
                assert (response.status, response.headers["Connection"]) == (200, "close")
                assert worker.process.wait() == 0
                worker.start()
            wait_for_both_workers(pods, broker)
        finally:
            is_finished.set()
    posting.result()
    statuses.update(status for query in queries for status in query.result())
    assert statuses.keys() == {200}

    def count_stored_visits():
        return {user: len(send_request(api, build_user_path(user), **AUTH_HEADERS).body["visits"]) for user in USERS}

    api.wait_until(lambda: count_stored_visits() == posted_counts, "every visit to be stored once", 60)


def test_backup_job_writes_a_backup_and_deletes_only_expired_ones(pods, tmp_path):
    manifests = pods["intake"].manifests
    [container] = manifests["CronJob", "backup"]["spec"]["jobTemplate"]["spec"]["template"]["spec"]["containers"]
    backup_directory = tmp_path / "backups"
    kept_names = {"trailcast-20240201T030000Z", "unrelated"}
    for name in (*kept_names, "trailcast-20240101T030000Z"):
        (backup_directory / name).mkdir(parents=True)
    for name in ("trailcast-20240101T030000Z", "unrelated"):
        os.utime(backup_directory / name, (0, 0))
    environment = build_environment(manifests, container, tmp_path / "data")
    subprocess.run(container["command"], env=environment, cwd=backup_directory, check=True, timeout=120)
    [new_backup] = [path for path in backup_directory.iterdir() if path.name not in kept_names]
    assert list(new_backup.iterdir())
    assert all((backup_directory / name).exists() for name in kept_names)
