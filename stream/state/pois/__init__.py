"""A partition's POI rows, and the users' contributions that they sum."""
