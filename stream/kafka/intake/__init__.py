"""The intake role on Kafka."""
