"""Faults during a backup, a restore, a cut-over and a merge of users."""

import signal
import subprocess
import sys
from functools import partial

from tests.faults.harness import COMMAND_TIMEOUT_SECONDS
from trailcast.stream.schema.event_batches import get_partition_index


def run_command(instance, *arguments, expected_status=0):
    """Run `trailcast` with the settings and the hooks of `instance`, and return its output."""
    variables = {f"TRAILCAST_{name.upper()}": str(value) for name, value in instance.options.items()}
    process = subprocess.run(
        [sys.executable, "-P", "-m", "trailcast.ops", *map(str, arguments)],
        env=instance.environment | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=COMMAND_TIMEOUT_SECONDS,
    )
    assert process.returncode == expected_status, f"{arguments} exited with {process.returncode}: {process.stdout}"
    return process.stdout


def kill_command(hook_name, harness, instance, *arguments):
    harness.arm_hook(hook_name)
    run_command(instance, *arguments, expected_status=-signal.SIGKILL)
    harness.wait_for_hook(hook_name)


def take_backup(harness, fault=None):
    """Hold the trails, and return the directory of a backup. `fault(harness, directory)` precedes the backup."""
    directory = harness.directory / harness.traffic.generate_id("backup")
    run_command(harness.service, "cutover", "hold")
    if fault:
        fault(harness, directory)
    run_command(harness.service, "backup", "--out", directory)
    return directory


def kill_backup(harness, directory):
    kill_command("amid backup", harness, harness.service, "backup", "--out", directory)
    assert "was interrupted" in run_command(harness.service, "restore", directory, expected_status=1)


def kill_worker_before_backup(harness, _directory):
    """Leave the changelog with rows that are ahead of its cursor, so that the backup runs during the recovery."""
    harness.arm_hook("amid state")
    harness.wait_for_hook("amid state")


def kill_restore(hook_name, harness, successor, directory):
    kill_command(hook_name, harness, successor, "restore", directory)
    assert "was interrupted" in run_command(successor, "run", expected_status=2)


def cut_over(harness, backup_fault=None, restore_fault=None):
    """Replace the service with one that has another partition count, by the procedure in docs/lifecycle.md."""
    directory = take_backup(harness, backup_fault)
    prefix = harness.traffic.generate_id("successor") + "."
    successor_options = {
        "prefix": prefix,
        "partitions": harness.rng.randint(1, 7),
        "input_topics": harness.prefix + "events",
        "output_prefix": prefix,
    }
    successor = harness.create_instance(**successor_options)
    if restore_fault:
        restore_fault(harness, successor, directory)
    run_command(successor, "restore", directory)
    harness.extra_instances.append(successor.start(wait=False))
    harness.wait_until(successor.is_ready, "the successor to be ready")
    assert harness.extra_instances.pop().stop() == 0
    assert harness.service.stop() == 0
    harness.replace_service(**successor_options | {"output_prefix": harness.prefix})
    run_command(harness.service, "cutover", "release")


def kill_worker_amid_merge(hook_name, harness):
    """Merge two users of different partitions. The target must end with each visit of both exactly once."""
    traffic, partition_count = harness.traffic, harness.service.settings.windows.partitions
    target = traffic.generate_id("target")
    user = traffic.generate_id("merged")
    while partition_count > 1 and len({get_partition_index(name, partition_count) for name in (user, target)}) == 1:
        user = traffic.generate_id("merged")
    visits = traffic.send_user_visits(user, 6) + traffic.send_user_visits(target, 6)
    harness.output.merge_targets[user] = target
    harness.arm_hook(hook_name)
    traffic.send_fixed_events([{"type": "merge", "user": user, "into": target}])
    harness.wait_for_hook(hook_name)
    visits += traffic.send_user_visits(user, 2)

    def read_visit_times():
        return sorted(
            visit["time"] for visit in (harness.service.get_json(f"/v1/users/{target}") or {}).get("visits", ())
        )

    expected_times = sorted(visit["time"] for visit in visits)
    harness.wait_until(lambda: read_visit_times() == expected_times, lambda: f"{expected_times}: {read_visit_times()}")


MERGE_FAULTS = {
    "kill worker before a merge is forwarded": partial(kill_worker_amid_merge, "before packs"),
    "kill worker after a merge is forwarded": partial(kill_worker_amid_merge, "after packs"),
}
CUTOVER_FAULTS = {
    "kill backup": partial(cut_over, backup_fault=kill_backup),
    "kill worker amid backup": partial(cut_over, backup_fault=kill_worker_before_backup),
    "kill restore amid state": partial(cut_over, restore_fault=partial(kill_restore, "amid restore")),
    "kill restore before commit": partial(cut_over, restore_fault=partial(kill_restore, "before restore's commit")),
}
