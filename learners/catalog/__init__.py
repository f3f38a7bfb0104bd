"""POI metadata, statistics and visibility."""
