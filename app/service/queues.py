"""The one way for a call to wait in a queue: for a bounded time, and only while its caller does."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from ...base import Queue, Reason
from .metrics import Metrics

_UNWATCHED_SECONDS = 0.05
"""Most waits end sooner than this, and so never pay for a task that watches their caller."""


class Queues:
    """Counts the calls that have waited a while in each queue. Use it on the event loop."""

    def __init__(self, metrics: Metrics, limit: int) -> None:
        self._metrics, self._limit = metrics.queues, limit
        self._depths = Counter[Queue]()

    async def wait(
        self,
        queue: Queue,
        work: Future[Any],
        seconds: float,
        until_gone: Callable[[], Awaitable[object]],
    ) -> Reason | None:
        """Wait for `work`. Cancel it after `seconds`, when the caller leaves, or if too many wait.

        Returns why it was cancelled, which is "late" if someone else did that. Work that has begun
        cannot be cancelled, and is waited for. If it fails, its error is raised.
        """
        loop = asyncio.get_running_loop()
        deadline = loop.time() + seconds
        reason: Reason = "late"
        watcher: asyncio.Task[None] | None = None

        def drop(why: Reason) -> None:
            nonlocal reason
            if not work.done() and work.cancel():
                reason = why

        async def watch() -> None:
            await until_gone()
            drop("left")

        def linger() -> None:
            nonlocal timer, watcher
            if self._depths[queue] >= self._limit:
                drop("full")
            self._count(queue, 1)
            watcher = loop.create_task(watch())
            timer = loop.call_at(deadline, drop, "late")

        timer = loop.call_later(min(seconds, _UNWATCHED_SECONDS), linger)
        try:
            await _end_of(work, loop)
        except asyncio.CancelledError:
            work.cancel()
            raise
        finally:
            timer.cancel()
            if watcher is not None:
                watcher.cancel()
                self._count(queue, -1)
        if work.cancelled():
            return reason
        work.result()
        return None

    def _count(self, queue: Queue, change: int) -> None:
        self._depths[queue] += change
        self._metrics.set_depth(queue, self._depths[queue])


def _end_of(work: Future[Any], loop: asyncio.AbstractEventLoop) -> asyncio.Future[None]:
    """Return what is done once `work` is. `asyncio.wrap_future` would also copy its outcome."""
    ended: asyncio.Future[None] = loop.create_future()

    def wake() -> None:
        if not ended.done():
            ended.set_result(None)

    def tell_loop(_: object) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(wake)

    work.add_done_callback(tell_loop)
    return ended
