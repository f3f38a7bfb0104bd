"""Federated aggregation: model and update formats, validation, merge rules, rounds and site synchronization."""
