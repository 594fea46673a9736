"""The thread that moves chunks between stages. It knows no particular stage."""
