"""Running a stage on the actors of a Ray cluster."""
