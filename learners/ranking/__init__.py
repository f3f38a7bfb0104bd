"""Candidate retrieval, candidate features, and the network that ranks the candidates."""
