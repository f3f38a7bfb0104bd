"""The state of one partition: users, day windows and POI statistics."""
