"""Models of the time until the next visit and until the departure."""
