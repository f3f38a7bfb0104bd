"""Rows, their stores, and the write-back cache over a store."""
