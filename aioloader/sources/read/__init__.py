"""`files` and `read`: from files to records, streamed or by index."""
