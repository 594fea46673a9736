"""Serving a pipeline over a socket, and reading from one."""
