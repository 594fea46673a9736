"""aioloader beside its peers on the same work. Run `python -m bench`."""
