"""The format of a backup, and the conversion of its state to another number of partitions."""
