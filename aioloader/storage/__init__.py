"""From a URL or a path to bytes."""
