"""Faults of the network between one role and the broker. They require a harness with `use_proxies`."""

from functools import partial

DELAY_SECONDS = 1.0
BYTES_PER_SECOND = 20_000
DEGRADATION_SECONDS = 5


def delay_network(role, harness):
    harness.proxies[role].delay_seconds = DELAY_SECONDS
    harness.wait_seconds(DEGRADATION_SECONDS)
    harness.proxies[role].delay_seconds = 0


def limit_bandwidth(role, harness):
    harness.proxies[role].bytes_per_second = BYTES_PER_SECOND
    harness.traffic.send_events(300)
    harness.wait_seconds(DEGRADATION_SECONDS)
    harness.proxies[role].bytes_per_second = None


def reset_connections(role, harness):
    """Reset the connections three times. The delay makes it likely that a request has not been answered."""
    proxy = harness.proxies[role]
    proxy.delay_seconds = 0.1
    for _ in range(3):
        harness.wait_seconds(harness.rng.random())
        harness.wait_until(proxy.reset_connections, f"a connection of the {role}")
    proxy.delay_seconds = 0


def silence_connections(role, harness):
    harness.wait_until(harness.proxies[role].silence_connections, f"a connection of the {role}")
    harness.traffic.send_events(20)


_INJECTORS = {
    "delay {}'s network": delay_network,
    "limit {}'s bandwidth": limit_bandwidth,
    "reset {}'s connections": reset_connections,
    "silence {}'s connections": silence_connections,
}


def build_network_faults(*roles):
    """Return each type of network fault for each of `roles`, by name."""
    return {name.format(role): partial(injector, role) for role in roles for name, injector in _INJECTORS.items()}
