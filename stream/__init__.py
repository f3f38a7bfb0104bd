"""Events, day windows, user state and the roles of the service."""
