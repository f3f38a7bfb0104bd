"""Numba primitives that take arrays and know nothing of ids, topics or settings."""
