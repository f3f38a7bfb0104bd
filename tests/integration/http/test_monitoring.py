"""Metrics, alerts and dashboard queries against Prometheus, and the Compose file as parsed by Docker Compose."""

import json
import math
import re
import subprocess
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest
import yaml

from tests.support.http import (
    EVENTS,
    PUBLISHED_EVENT_COUNT,
    ROOT,
    USER,
    build_user_path,
    get_http_port,
    require_program,
    send_request,
)
from tests.support.service import publish_events
from trailcast.ops.broker import find_free_port
from trailcast.stream.kafka.admin.topics import ROLES

DEPLOY_DIRECTORY = ROOT / "ops" / "deploy"


def run_promtool(*arguments, stdin=None):
    """Return promtool's output if it fails, or 0 if it succeeds."""
    result = subprocess.run([require_program("promtool"), *arguments], input=stdin, capture_output=True)
    return result.returncode and (result.stdout + result.stderr).decode()


def read_alert_rules():
    return [
        rule
        for group in yaml.safe_load((DEPLOY_DIRECTORY / "alerts.yml").read_text())["groups"]
        for rule in group["rules"]
    ]


def read_dashboard_queries():
    panels = json.loads((DEPLOY_DIRECTORY / "grafana" / "dashboard.json").read_text())["panels"]
    return [target["expr"].replace("$__rate_interval", "5m") for panel in panels for target in panel["targets"]]


@pytest.fixture
def prometheus(service, site, tmp_path):
    """Run Prometheus with the deployed configuration, scraping the two test instances every second."""
    config = yaml.safe_load((DEPLOY_DIRECTORY / "prometheus.yml").read_text())
    config["global"], config["rule_files"] = {"scrape_interval": "1s"}, [str(DEPLOY_DIRECTORY / "alerts.yml")]
    [job] = config["scrape_configs"]
    del job["dns_sd_configs"]
    job["static_configs"] = [{"targets": [f"127.0.0.1:{get_http_port(instance)}" for instance in (service, site)]}]
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{find_free_port()}"

    def has_data(query):
        try:
            with urlopen(f"http://{address}/api/v1/query?{urlencode({'query': query})}") as response:
                return any(math.isfinite(float(row["value"][1])) for row in json.load(response)["data"]["result"])
        except OSError:
            return False

    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    with subprocess.Popen([require_program("prometheus"), *flags, "--log.level=error"], cwd=tmp_path) as process:
        yield has_data
        process.terminate()


def test_dashboard_and_alert_queries_return_data(service, prometheus):
    send_request(service, f"{build_user_path(USER)}/recommendations")
    service.wait_until(lambda: prometheus("sum(up) == 2"), "a scrape of both instances")
    # A healthy service triggers no alert, so query each alert's expression without its threshold.
    empty_queries = read_dashboard_queries() + [
        re.fullmatch(r"(.+) (?:>|==) [\d.]+", rule["expr"])[1] for rule in read_alert_rules()
    ]
    remaining_events = EVENTS[PUBLISHED_EVENT_COUNT:]

    def all_have_data():
        publish_events(service, remaining_events[:100])
        del remaining_events[:100]
        send_request(service, f"{build_user_path(USER)}/recommendations")
        empty_queries[:] = [query for query in empty_queries if not prometheus(query)]
        return not empty_queries

    try:
        service.wait_until(all_have_data, "data", 90)
    finally:
        assert not empty_queries
    assert prometheus('max(trailcast_loss) > 0 and min(trailcast_role_ready{role="learner"}) == 1')


def test_metrics_follow_conventions_and_are_documented(service):
    send_request(service, build_user_path(USER))
    text = send_request(service, "/metrics").body
    assert not run_promtool("check", "metrics", stdin=text)
    documentation = (ROOT / "docs" / "monitoring.md").read_text()
    names = re.findall(r"# TYPE trailcast_(\w+)", text.decode()) + [rule["alert"] for rule in read_alert_rules()]
    assert not [name for name in names if f"`{name}`" not in documentation]


def test_configuration_and_alerts_pass_promtool():
    assert not run_promtool("check", "config", DEPLOY_DIRECTORY / "prometheus.yml")
    assert not run_promtool("test", "rules", DEPLOY_DIRECTORY / "alerts_test.yml")
    assert not [
        rule for rule in read_alert_rules() if rule["alert"] not in (DEPLOY_DIRECTORY / "alerts_test.yml").read_text()
    ]


def test_compose_defines_all_roles_with_one_named_volume_and_binds_only_loopback():
    command = [require_program("docker-compose"), "config", "--format", "json"]
    services = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)["services"]
    [job] = yaml.safe_load((DEPLOY_DIRECTORY / "prometheus.yml").read_text())["scrape_configs"]
    assert job["dns_sd_configs"][0]["names"] == list(ROLES)
    dockerfile = (ROOT / "Dockerfile").read_text()
    assert not re.search("^VOLUME", dockerfile, re.MULTILINE)
    for role in ROLES:
        assert (services[role]["command"], services[role]["read_only"]) == (["run", "--role", role], True)
        assert [(volume["source"], volume["target"]) for volume in services[role]["volumes"]] == [("data", "/data")]
        assert f" AS {services[role]['build']['target']}\n" in dockerfile
    for name, service in services.items():
        assert name in ROLES or service["healthcheck"]  # The roles' health check is in the Dockerfile.
        assert {port["host_ip"] for port in service.get("ports", [])} <= {"127.0.0.1"}
        assert all(Path(volume["source"]).is_file() for volume in service["volumes"] if volume["type"] == "bind")
