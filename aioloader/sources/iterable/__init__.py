"""Iterables, iterators and queues, which are read from the start to the end."""
