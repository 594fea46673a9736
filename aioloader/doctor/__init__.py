"""What `aioloader doctor` looks at and tries."""
