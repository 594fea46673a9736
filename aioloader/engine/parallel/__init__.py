"""The one parallel map, which runs every stage's functions."""
