"""Pure numerics: LocationTrails, REVAMP and the habit head. No Kafka, files or clock."""
