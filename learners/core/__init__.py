"""Weights, keys, seeds and visit records that every learner shares."""
