"""Which sample comes when, and how far a run has got. No I/O."""
