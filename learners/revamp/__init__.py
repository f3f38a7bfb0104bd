"""REVAMP: the Embedding Initiator and the sequential recommender, for training and for inference."""
