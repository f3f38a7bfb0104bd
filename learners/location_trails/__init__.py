"""LocationTrails: skip-gram embeddings of POIs."""
