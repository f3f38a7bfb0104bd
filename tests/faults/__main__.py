"""Run the long fault injection test and print a Markdown report. Exits with 1 on lost or conflicting output."""

import argparse
import os
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tests.faults import injectors
from tests.faults.cluster import create_brokers, start_brokers
from tests.faults.harness import FaultHarness
from tests.faults.scenarios import SCENARIO_GROUPS, build_schedule

GROUPS_PER_CORE = 2
"""A group spends over half of its time waiting for timeouts."""


class GroupResult(NamedTuple):
    """The outcome of a scenario group whose output passed every check."""

    group_name: str
    fault_names: list[str]
    visit_count: int
    trail_count: int
    resent_trail_count: int
    model_count: int
    elapsed_seconds: float


def run_group(group, fault_names, seed, directory):
    """Inject `fault_names` in order. Return a `GroupResult`, or None after printing the failure."""
    brokers = create_brokers(directory, group.broker_count, group.auto_create_topics)
    start_time, stage = time.monotonic(), "startup"
    try:
        start_brokers(brokers)
        with FaultHarness(brokers, "faults.", directory, seed, group.score, group.use_proxies) as harness:
            harness.wait_until_consistent(check_training=group.score)
            for fault_number, fault_name in enumerate(fault_names, 1):
                fault_start_time, stage = time.monotonic(), fault_name
                injectors.inject_fault(fault_name, harness)
                progress = f"{time.strftime('%X')} {group.name} {fault_number}/{len(fault_names)}"
                print(f"{progress}: {fault_name}, {time.monotonic() - fault_start_time:.0f} s", file=sys.stderr)
            stage = "final verification"
            harness.verify_final_output()
    except Exception:
        print(f"{group.name} FAILED at {stage!r}\n{traceback.format_exc()}", file=sys.stderr)
        return None
    finally:
        for broker in brokers:
            broker.kill()
    return GroupResult(
        group_name=group.name,
        fault_names=fault_names,
        visit_count=len(harness.traffic.visits),
        trail_count=len(harness.output.trails),
        resent_trail_count=harness.output.resent_trail_count,
        model_count=len(harness.merges.model_manifests),
        elapsed_seconds=time.monotonic() - start_time,
    )


def format_result(result):
    return (
        f"| {result.group_name} | {len(result.fault_names):,} | {result.visit_count:,} | {result.trail_count:,} "
        f"| {result.resent_trail_count:,} | {result.model_count:,} | {result.elapsed_seconds / 60:.1f} |"
    )


def print_report(results, elapsed_seconds):
    print("| Group | Faults | Visits | Trails | Trails sent again | Models | Minutes |\n|---" + "|--:" * 6 + "|")
    print("\n".join(map(format_result, results)))
    fault_counts = Counter(name for result in results for name in result.fault_names)
    print(
        f"\n{fault_counts.total()} faults of {len(fault_counts)} types in {elapsed_seconds / 60:.1f} minutes: "
        "no lost or conflicting output.\n"
    )
    print("\n".join(f"- {name}: {count}" for name, count in sorted(fault_counts.items())))


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    parser.add_argument("--faults", type=int, default=200, help="number of faults over all scenario groups [200]")
    parser.add_argument("--seed", type=int, default=1, help="seed of the fault order and of the events [1]")
    parser.add_argument(
        "--jobs",
        type=int,
        default=GROUPS_PER_CORE * len(os.sched_getaffinity(0)),
        help=f"number of concurrent scenario groups [{GROUPS_PER_CORE} per core]",
    )
    parser.add_argument("--lane", choices=[group.name for group in SCENARIO_GROUPS], help="run one scenario group")
    parser.add_argument(
        "--only", action="append", choices=injectors.ALL_FAULTS, metavar="FAULT", help="inject these faults, in order"
    )
    arguments = parser.parse_args()
    if arguments.only and not arguments.lane:
        parser.error("--only requires --lane")
    return arguments


def main():
    arguments = parse_arguments()
    groups = [group for group in SCENARIO_GROUPS if arguments.lane in (None, group.name)]
    directory = Path(tempfile.mkdtemp(prefix="trailcast-faults-"))
    print(f"Logs are in {directory}, which is kept if a scenario group fails", file=sys.stderr)

    def run_schedule(group):
        fault_names = arguments.only or build_schedule(group, arguments.faults, arguments.seed)
        if result := run_group(group, fault_names, arguments.seed, directory / group.name):
            print(f"{time.strftime('%X')} {group.name} PASSED {format_result(result)}", file=sys.stderr)
        return result

    start_time = time.monotonic()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = list(pool.map(run_schedule, groups))
    if None in results:
        return 1
    print_report(results, time.monotonic() - start_time)
    shutil.rmtree(directory)
    return 0


if __name__ == "__main__":
    sys.exit(main())
