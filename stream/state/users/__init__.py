"""A user's state, and the events and corrections that change it."""
