"""The one source of time. Whatever needs the time is given a Clock."""

import asyncio
import time


class Clock:
    def now(self) -> float:
        """Seconds since the epoch, for what is stored or shown. It can jump, so do not use it for delays."""
        return time.time()

    def monotonic(self) -> float:
        """Seconds from an arbitrary start, for delays and time limits. It is the event loop's, as sleeps are."""
        return asyncio.get_running_loop().time()
