"""Renders the Helm chart, and runs its containers' commands as local processes."""

import base64
import os
import subprocess
import sys
from pathlib import Path

import yaml

from tests.support.http import ROOT, TOKEN, require_program
from trailcast.ops.broker import find_free_port
from trailcast.ops.runtime.service_process import ServiceProcess

CHART_DIRECTORY = ROOT / "ops" / "deploy" / "chart"
REQUIRED_VALUES = {
    "images.serving": "registry.example/trailcast:serving",
    "images.training": "registry.example/trailcast:training",
    "settings.broker": "kafka:9092",
    "secrets.api_token": TOKEN,
}


def run_helm(command, values):
    flags = [f"--set={name}={value}" for name, value in (REQUIRED_VALUES | values).items()]
    return subprocess.run([require_program("helm"), *command, CHART_DIRECTORY, *flags], capture_output=True, text=True)


def render_manifests(values):
    """Return the chart's manifests by kind and component."""
    result = run_helm(["template", "trailcast"], values)
    assert result.returncode == 0, result.stderr
    return {
        (manifest["kind"], manifest["metadata"]["name"].removeprefix("trailcast-")): manifest
        for manifest in yaml.safe_load_all(result.stdout)
        if manifest
    }


def build_environment(manifests, container, data_directory):
    """Return the variables that the kubelet would set, with /data mounted at `data_directory`."""
    environment = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for source in container["envFrom"]:
        [(reference_type, reference)] = source.items()
        name = reference["name"].removeprefix("trailcast-")
        if reference_type == "configMapRef":
            environment |= manifests["ConfigMap", name]["data"]
        else:
            environment |= {
                key: base64.b64decode(text).decode() for key, text in manifests["Secret", name]["data"].items()
            }
    for variable in container.get("env", []):
        environment[variable["name"]] = {"status.podIP": "127.0.0.1"}[variable["valueFrom"]["fieldRef"]["fieldPath"]]
    return dict(os.environ) | {
        name: str(data_directory) if text == "/data" else text for name, text in environment.items()
    }


class Pod(ServiceProcess):
    """A role's rendered container. All pods share this machine's address, so each is rendered with its own ports."""

    def __init__(self, role, values, directory):
        self.manifests = render_manifests(values | {"ports.http": find_free_port(), "ports.worker": find_free_port()})
        workload = self.manifests["StatefulSet" if role == "worker" else "Deployment", role]
        [self.container] = workload["spec"]["template"]["spec"]["containers"]
        self.ports = {port["name"]: port["containerPort"] for port in self.container["ports"]}
        self._directory = directory
        super().__init__({"http": f"127.0.0.1:{self.ports['http']}"}, log=directory / "pod.log")

    def start(self, wait=True):
        environment = build_environment(self.manifests, self.container, self._directory / "data")
        with self.log.open("ab") as log_stream:
            self.process = subprocess.Popen(
                self.container["command"], env=environment, cwd=self._directory, stdout=log_stream, stderr=log_stream
            )
        if wait:
            self.wait_until(self.is_ready, "the readiness probe to pass")
        return self

    def is_ready(self):
        return self.is_probe_passing("readinessProbe")

    def is_probe_passing(self, probe_name):
        request = self.container[probe_name]["httpGet"]
        assert request["port"] == "http"
        return self.get(request["path"])[0] == 200
