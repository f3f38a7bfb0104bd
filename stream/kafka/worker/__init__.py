"""The worker role on Kafka."""
