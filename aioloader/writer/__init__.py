"""Sharded output files that can be resumed."""
