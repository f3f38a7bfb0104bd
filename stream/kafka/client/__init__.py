"""Kafka connections, authentication and producers."""
