"""Models, updates and the catalog as stored on Kafka topics."""
