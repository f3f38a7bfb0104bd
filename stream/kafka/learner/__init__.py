"""The learner role on Kafka."""
