"""The aggregator role on Kafka."""
