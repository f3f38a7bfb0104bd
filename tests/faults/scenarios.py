"""The scenario groups of the long run, and their seeded schedules."""

import itertools
import random
from typing import NamedTuple

from tests.faults import injectors


class ScenarioGroup(NamedTuple):
    """A service with its own brokers, and the faults that are injected into it.

    The group receives `fault_fraction` of the run's faults: each of `single_faults` once, and `repeated_faults` in
    shuffled cycles for the remainder. `score` is the service's setting of that name. `use_proxies` is required by
    network faults, and `auto_create_topics` is the brokers' setting.
    """

    name: str
    fault_fraction: float
    broker_count: int
    score: bool
    repeated_faults: tuple[str, ...]
    single_faults: tuple[str, ...] = ()
    use_proxies: bool = False
    auto_create_topics: bool = False


_SLOW_FAULTS = ("broker down for a minute", "freeze intake")
SCENARIO_GROUPS = (
    ScenarioGroup(
        name="learning",
        fault_fraction=0.165,
        broker_count=1,
        score=True,
        repeated_faults=(
            *injectors.TRAINING_FAULTS,
            *injectors.SERVING_FAULTS,
            "kill worker amid state",
            "kill worker before RocksDB",
            "kill service",
            "wipe data",
            "kill intake",
        ),
        single_faults=(
            *injectors.TRAINING_NETWORK_FAULTS,
            "pause worker before state",
            "worker joins and leaves",
            "truncate changelog",
        ),
        use_proxies=True,
    ),
    ScenarioGroup(
        name="worker",
        fault_fraction=0.23,
        broker_count=1,
        score=False,
        repeated_faults=tuple(injectors.WORKER_FAULTS),
    ),
    ScenarioGroup(
        name="input",
        fault_fraction=0.375,
        broker_count=1,
        score=False,
        repeated_faults=tuple(
            name for name in injectors.INPUT_FAULTS | injectors.BROKER_FAULTS if name not in _SLOW_FAULTS
        ),
        single_faults=_SLOW_FAULTS,
    ),
    ScenarioGroup(
        name="lifecycle",
        fault_fraction=0.04,
        broker_count=1,
        score=False,
        repeated_faults=(*injectors.MERGE_FAULTS, *injectors.CUTOVER_FAULTS),
    ),
    ScenarioGroup(
        name="network",
        fault_fraction=0.12,
        broker_count=1,
        score=False,
        repeated_faults=(*injectors.SERVING_NETWORK_FAULTS, *injectors.AUTO_CREATION_FAULTS),
        use_proxies=True,
        auto_create_topics=True,
    ),
    ScenarioGroup(
        name="cluster",
        fault_fraction=0.07,
        broker_count=3,
        score=False,
        repeated_faults=(*injectors.CLUSTER_FAULTS, "kill worker", "kill intake", "transactional input"),
    ),
)
"""In order of duration, because the groups start in this order."""


def build_schedule(group, total_fault_count, seed):
    """Return the names of the faults that `group` runs out of `total_fault_count`, in injection order."""
    rng = random.Random(f"{seed} {group.name}")
    cycles = (rng.sample(group.repeated_faults, len(group.repeated_faults)) for _ in itertools.count())
    candidates = itertools.chain(group.single_faults, itertools.chain.from_iterable(cycles))
    fault_names = list(itertools.islice(candidates, round(group.fault_fraction * total_fault_count)))
    return rng.sample(fault_names, len(fault_names))
