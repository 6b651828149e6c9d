"""An event loop whose clock jumps to the next timer whenever nothing else is going on."""

import asyncio
import threading
import time
from unittest import mock

EPOCH = 1_800_000_000
LONGEST_TEST_S = 24 * 3600
WAITED_FOR = ("asyncrunner-resolver", "asyncrunner-config")
HUNG = "hung"  # a resolver thread that takes this name is no longer waited for


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__()
        self._now = 0.0
        self._in_threads = 0
        self._real_select = self._selector.select
        self._selector.select = self._select

    def time(self):
        return self._now

    def run_in_executor(self, executor, *args):
        future = super().run_in_executor(executor, *args)
        if getattr(executor, "_name", None) not in WAITED_FOR:  # those are known by their threads' names
            self._in_threads += 1
            future.add_done_callback(self._thread_done)
        return future

    async def shutdown_default_executor(self, timeout=None):
        await super().shutdown_default_executor()  # the clock would jump past any timeout

    def _thread_done(self, _):
        self._in_threads -= 1

    def _select(self, timeout):
        if timeout == 0:
            return self._real_select(0)
        if self._in_threads or timeout is None or any(t.name in WAITED_FOR for t in threading.enumerate()):
            return self._real_select(0.001)
        if events := self._real_select(0):
            return events
        self._now += timeout
        assert self._now < LONGEST_TEST_S, "the test waits for something that does not happen"
        return []


def run(coroutine, loop_factory=VirtualLoop):
    with asyncio.Runner(loop_factory=loop_factory) as runner:
        loop = runner.get_loop()
        with mock.patch.object(time, "time", lambda: EPOCH + loop.time()):
            return runner.run(coroutine)
