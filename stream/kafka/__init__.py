"""The roles' Kafka drivers, and the clients, stores and administration that they share."""
