"""The Helm chart's manifests, as checked by Helm and by a real Kubernetes API server with no nodes."""

import json
import ssl
import subprocess
import time
from contextlib import ExitStack, closing, suppress
from http.client import HTTPSConnection

import pytest
import trustme
import yaml

from tests.support.chart import CHART_DIRECTORY, render_manifests, run_helm
from tests.support.http import require_program
from trailcast.ops.broker import find_free_port
from trailcast.ops.settings import iter_settings

ALL_FEATURES = {
    "backup.enabled": "true",
    "monitoring.enabled": "true",
    "monitoring.labels.release": "prometheus",
    "secrets.filesSecret": "kafka-tls",
    "secrets.api_read_token": "read",
    "workerVolume.storageClassName": "ssd",
    "roles.worker.nodeSelector.pool": "memory",
    "roles.learner.podAnnotations.owner": "data",
}
OPERATOR_KINDS = ("ServiceMonitor", "PrometheusRule")
NAMESPACE_PATH = "/api/v1/namespaces"


@pytest.fixture
def post_resource(tmp_path):
    """A function that creates a resource with strict validation, and returns the status, the warnings and the body."""
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    context = ssl.create_default_context()
    authority.configure_trust(context)
    (tmp_path / "tokens.csv").write_text("test-token,admin,1,system:masters\n")
    client_url, peer_url, port = *(f"http://127.0.0.1:{find_free_port()}" for _ in range(2)), find_free_port()
    commands = [
        f"etcd --listen-client-urls={client_url} --advertise-client-urls={client_url} --listen-peer-urls={peer_url}",
        f"kube-apiserver --etcd-servers={client_url} --bind-address=127.0.0.1 --secure-port={port} "
        "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24 "
        "--tls-cert-file=server.pem --tls-private-key-file=server.pem --token-auth-file=tokens.csv "
        "--service-account-key-file=server.pem --service-account-signing-key-file=server.pem "
        "--service-account-issuer=https://127.0.0.1",
    ]

    def send_request(method, path, body=None):
        with closing(HTTPSConnection("127.0.0.1", port, context=context, timeout=30)) as connection:
            connection.request(method, path, body, {"Authorization": "Bearer test-token"})
            response = connection.getresponse()
            return response.status, response.headers.get_all("Warning", []), response.read().decode()

    with ExitStack() as stack:
        log_stream = stack.enter_context((tmp_path / "servers.log").open("w"))
        for program, *flags in map(str.split, commands):
            command = [require_program(program), *flags]
            process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, stderr=log_stream))
            stack.callback(process.kill)
        while process.poll() is None:
            with suppress(OSError):
                if send_request("GET", "/readyz")[0] == 200:
                    break
            time.sleep(0.2)
        assert process.poll() is None, (tmp_path / "servers.log").read_text()[-3000:]
        yield lambda path, resource: send_request("POST", f"{path}?fieldValidation=Strict", json.dumps(resource))


def get_collection_path(manifest, namespace):
    group_path = "/api/v1" if manifest["apiVersion"] == "v1" else f"/apis/{manifest['apiVersion']}"
    return f"{group_path}/namespaces/{namespace}/{manifest['kind'].lower().replace('policy', 'policie')}s"


def test_chart_passes_lint():
    for values in ({}, ALL_FEATURES):
        result = run_helm(["lint", "--strict"], values)
        assert result.returncode == 0, result.stdout


def test_api_server_accepts_manifests_under_restricted_policy(post_resource):
    labels = {"pod-security.kubernetes.io/warn": "restricted"}
    for namespace, values in {"minimal": {}, "full": ALL_FEATURES}.items():
        assert post_resource(NAMESPACE_PATH, {"metadata": {"name": namespace, "labels": labels}})[0] == 201
        for (kind, name), manifest in render_manifests(values).items():
            if kind not in OPERATOR_KINDS:  # Their definitions are part of the Prometheus Operator.
                manifest["metadata"]["namespace"] = namespace
                status, warnings, body = post_resource(get_collection_path(manifest, namespace), manifest)
                assert (status, warnings) == (201, []), (kind, name, body)
    misspelled = render_manifests({})["StatefulSet", "worker"]
    misspelled["spec"]["replica"] = 1
    assert post_resource(get_collection_path(misspelled, "default"), misspelled)[0] == 400


def test_monitoring_scrapes_every_pod_and_has_all_alerts():
    manifests = render_manifests(ALL_FEATURES)
    monitor, service = manifests["ServiceMonitor", "monitoring"], manifests["Service", "pods"]
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    for (kind, _), manifest in manifests.items():
        if kind in ("Deployment", "StatefulSet"):
            assert service["spec"]["selector"].items() <= manifest["spec"]["template"]["metadata"]["labels"].items()
    rules = manifests["PrometheusRule", "monitoring"]
    assert rules["spec"] == yaml.safe_load((CHART_DIRECTORY.parent / "alerts.yml").read_text())
    assert rules["metadata"]["labels"]["release"] == monitor["metadata"]["labels"]["release"] == "prometheus"


def test_values_of_every_type_become_settings():
    values = {"settings.retention": 31_536_000, "settings.input_topics": "{a,b}", "settings.score": "false"}
    variables = render_manifests(values)["ConfigMap", "settings"]["data"]
    declarations = {setting.environment_variable: setting for setting in iter_settings()}
    parsed = {declarations[name].name: declarations[name].parse_value(text) for name, text in variables.items()}
    assert (parsed["retention"], parsed["input_topics"], parsed["score"]) == (31_536_000, ("a", "b"), False)


def test_secrets_are_rejected_as_settings():
    for setting in iter_settings():
        if setting.is_secret:
            assert "is a secret" in run_helm(["template"], {f"settings.{setting.name}": "x"}).stderr


@pytest.mark.parametrize("name", ["images.serving", "images.training", "settings.broker", "secrets.api_token"])
def test_missing_value_is_named(name):
    result = run_helm(["template"], {name: ""})
    assert result.returncode
    assert name in result.stderr
