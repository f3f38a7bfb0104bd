"""The pipeline without Kafka: replay, embed and saved models."""
