"""The ranker of POIs that the user has not visited, with its own retrieval."""
