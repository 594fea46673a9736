"""Worker processes: starting, supervising and talking to them."""
