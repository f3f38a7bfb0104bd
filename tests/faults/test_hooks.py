"""The fault hooks patch service code by name, so a rename must fail these tests instead of disabling a hook."""

import os
import subprocess
import sys

import pytest

from tests.faults.harness import build_hook_environment


def run_role_stub(role, hook_directory, code="print('started')"):
    """Run `code` in a process whose command line the hooks recognize as that of `role`."""
    environment = build_hook_environment(hook_directory)
    command = [sys.executable, "-c", code, environment["FAULT_ROLE_MODULE"], role, "heartbeat"]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.parametrize("role", ["intake", "worker", "learner", "aggregator"])
def test_hook_targets_exist(role, tmp_path):
    result = run_role_stub(role, tmp_path)
    assert (result.returncode, result.stdout) == (0, "started\n"), result.stderr
    assert (tmp_path / f"{role}.installed").exists()


def test_missing_hook_target_terminates_process(tmp_path):
    code = (
        "import kafka, sitecustomize; del kafka.KafkaProducer.commit_transaction; "
        "sitecustomize.install_role_hooks('aggregator'); print('started')"
    )
    result = run_role_stub("intake", tmp_path, code)
    assert (result.returncode, result.stdout) == (2, "")
    assert "has no attribute 'commit_transaction'" in result.stderr
    assert not (tmp_path / "aggregator.installed").exists()
