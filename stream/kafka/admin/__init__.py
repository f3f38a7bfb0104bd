"""Topics, ACLs and operator requests."""
