"""Where a stage's function runs."""
