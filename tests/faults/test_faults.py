"""The short fault injection run, and the schedule of the long run."""

import pytest

from tests.faults import injectors
from tests.faults.harness import FaultHarness
from tests.faults.scenarios import SCENARIO_GROUPS, build_schedule

SHORT_RUN_FAULTS = (
    "kill service",
    "kill worker amid state",
    "pause worker before state",
    "truncate changelog",
    "recreate input",
)


@pytest.mark.timeout(900)
def test_each_visit_is_in_one_trail_after_faults(broker, prefix, tmp_path):
    with FaultHarness([broker], prefix, tmp_path, seed=1, score=False, session_timeout=3) as harness:
        for codec in injectors.COMPRESSION_CODECS:
            injectors.send_compressed_input(codec, harness)
        injectors.send_transactional_input(harness)
        for fault_name in SHORT_RUN_FAULTS:
            injectors.inject_fault(fault_name, harness)
        harness.verify_final_output()
    assert len(harness.output.trail_id_by_visit_id) == len(harness.traffic.visits) > 400


def test_long_run_schedules_every_fault():
    fault_names = [name for group in SCENARIO_GROUPS for name in build_schedule(group, 200, seed=1)]
    assert len(fault_names) == 200
    assert set(fault_names) == set(injectors.ALL_FAULTS)
