"""Batching the requests of a serving app."""
