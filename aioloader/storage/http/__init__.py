"""The HTTP(S) store, and the client under it."""
