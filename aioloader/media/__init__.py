"""Images, sounds and videos as tensors, decoded no further than what is asked for."""

from aioloader.media.audio import load_audio
from aioloader.media.image import load_image
from aioloader.media.video import load_video

__all__ = ["load_audio", "load_image", "load_video"]
