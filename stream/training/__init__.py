"""Training on one shard of users."""
