"""Seeded fault injection against the service on real Kafka. `python -m tests.faults` starts the long run."""
