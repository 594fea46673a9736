"""Images, sounds and videos as tensors, decoded no further than what is asked for."""
