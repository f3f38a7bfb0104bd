"""Recommendations and queries."""
