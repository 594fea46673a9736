"""`cache`: keeping what the stages before it have made."""
