"""The `aioloader` command."""
