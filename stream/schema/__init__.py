"""Events, outputs and internal records, with their encodings."""
