"""Whether and when a failed request is tried again. The caller does the trying and the waiting."""

import asyncio
import math
import random
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import TypeVar

from aioloader.errors import FetchError, FetchTimeout
from aioloader.storage.addresses import redact
from aioloader.storage.store import TimedOut, Transient

T = TypeVar("T")

LONGEST_RETRY_AFTER = 300.0
_QUOTA_FIELD = re.compile(r";\s*([rt])\s*=\s*(\d{1,9})\b")


class RetryPolicy:
    """Allows `retries` failures in a row. Each waits for the server's pause, plus about 0.1 s doubling up to 10 s."""

    def __init__(self, retries: int, wait: Callable[[Transient, float], Awaitable[None]]) -> None:
        self._retries = retries
        self._wait = wait
        self._jitter = random.Random()

    async def run(self, location: str, attempt: Callable[[], Awaitable[T]]) -> T:
        retry = 0
        while True:
            try:
                return await attempt()
            except Transient as failure:
                await self._wait(failure, self.delay(location, failure, retry))
            retry += 1

    def delay(self, location: str, failure: Transient, retry: int) -> float:
        """The seconds before retry number `retry`, counted from zero. Raises the final error if there is to be none."""
        pause = failure.pause or 0
        too_long = pause > LONGEST_RETRY_AFTER
        if retry >= self._retries or too_long:
            when = f"and asks for a pause of {pause:.0f} s" if too_long else f"on try {retry + 1}, the last"
            kind = FetchTimeout if isinstance(failure, TimedOut) else FetchError
            error = kind(f"cannot fetch {redact(location)}: {failure} {when}", redact(location))
            error.status = failure.status
            raise error from None
        return pause + min(10.0, 0.1 * 2.0 ** min(retry, 16)) * self._jitter.uniform(0.5, 1.0)


async def unless_silent(timeout: float | None, attempt: Callable[[Callable[[], None]], Awaitable[T]]) -> T:
    """One try, which gets a function, for any thread, that starts its timeout again."""
    loop = asyncio.get_running_loop()

    def extend() -> None:
        with suppress(RuntimeError):  # the try is over
            limit.reschedule(timeout and loop.time() + timeout)

    def progressed() -> None:
        loop.call_soon_threadsafe(extend)

    try:
        async with asyncio.timeout(timeout) as limit:
            return await attempt(progressed)
    except TimeoutError:
        raise TimedOut(f"nothing came within timeout={timeout:g} s") from None


def retry_after(header: str | None, now: float) -> float | None:
    """The seconds that a Retry-After header asks for. `now` is Unix time."""
    if not header:
        return None
    try:
        delay = float(header)
    except ValueError:
        try:
            date = parsedate_to_datetime(header)
        except ValueError:
            return None
        delay = (date if date.tzinfo else date.replace(tzinfo=UTC)).timestamp() - now
    return None if math.isnan(delay) else max(0.0, delay)


def rate_limit_reset(header: str | None) -> float | None:
    """The seconds until every quota that a RateLimit header, such as `"api";r=0;t=55`, says is used up begins anew."""
    quotas = [dict(_QUOTA_FIELD.findall(quota)) for quota in (header or "").split(",")]
    waits = [float(quota["t"]) for quota in quotas if "t" in quota and quota.get("r") == "0"]
    if not waits:
        return None
    # It gives whole seconds, which may be rounded down.
    return max(waits) + (max(waits) < LONGEST_RETRY_AFTER)
