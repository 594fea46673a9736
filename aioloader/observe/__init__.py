"""What a loader tells its user about a run."""
