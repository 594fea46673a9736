"""Warnings about a file, which is parsed again in every epoch and by every lane."""

from functools import lru_cache

from aioloader.log import log


@lru_cache(1 << 16)
def warn_once(message: str, *values: str) -> None:
    log.warning(message, *values)
