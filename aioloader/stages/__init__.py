"""The sources and stages of a pipeline."""
