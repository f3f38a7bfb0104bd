"""Ranking with a trained model."""
