"""Turn Ctrl-C and termination signals into a cancellation, so that clean-up is never cut short."""

import asyncio
import signal
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def run_interruptibly(work: Coroutine[Any, Any, T]) -> T:
    """Run `work`. After a signal, let it unwind and then raise KeyboardInterrupt."""
    received: list[int] = []

    async def watch() -> T:
        task = asyncio.ensure_future(work)
        while not task.done() and not received:
            await asyncio.wait([task], timeout=0.1)
        task.cancel()
        return await task

    previous = {number: signal.signal(number, lambda got, _: received.append(got)) for number in _signals()}
    try:
        return asyncio.run(watch())
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        if received:
            raise KeyboardInterrupt


def _signals() -> list[signal.Signals]:
    if threading.current_thread() is not threading.main_thread():
        return []
    optional = [getattr(signal, name) for name in ("SIGHUP", "SIGQUIT", "SIGBREAK") if hasattr(signal, name)]
    # Under nohup a hang-up stays ignored.
    return [signal.SIGINT, signal.SIGTERM, *(s for s in optional if signal.getsignal(s) != signal.SIG_IGN)]
