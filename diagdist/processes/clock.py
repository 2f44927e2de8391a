"""Processor time: which processes are busy, and a deadline that allows for a busy machine."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterable

import psutil

BUSY_SHARE = 0.05  # of one core; a heartbeat takes far less
SAMPLE_SECONDS = 0.5
UNWATCHED_SECONDS = 1  # most waits are over by then, and sampling is not free
MAX_STRETCH = 8
_WAITING = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)


def busy(processes: Iterable[psutil.Process], seconds: float = SAMPLE_SECONDS) -> set[int]:
    """Wait for that long, and return the ids of those that have computed meanwhile."""
    before = {process: _processor_seconds(process) for process in processes}
    time.sleep(seconds)
    return {
        each.pid for each, used in before.items() if _processor_seconds(each) - used > BUSY_SHARE * seconds
    }


def _processor_seconds(process: psutil.Process) -> float:
    try:
        return sum(process.cpu_times()[:2])
    except psutil.Error:
        return 0


class Clock:
    """Counts the time since a job last made progress, less its waits for a processor or a disk.

    A job that sleeps or spins is charged in full. A starved one is charged what it got to use, but
    at least 1/MAX_STRETCH of the wall time, so that every deadline comes.
    """

    def __init__(self, members: Callable[[], list[psutil.Process]]) -> None:
        self._members = members
        self._used: dict[int, tuple[float, int]] = {}
        self._machine = psutil.cpu_times()
        self.reset()

    def reset(self) -> None:
        self._charged = 0.0
        self._sampled = time.monotonic() + UNWATCHED_SECONDS

    def elapsed(self) -> float:
        now = time.monotonic()
        if now - self._sampled >= SAMPLE_SECONDS:
            # A long gap means that we were suspended or starved ourselves.
            wall = min(now - self._sampled, 2 * SAMPLE_SECONDS)
            worked, waiting = self._sample()
            self._charged += min(wall, max(worked, wall / MAX_STRETCH)) if waiting else wall
            self._sampled = now
        return self._charged

    def _sample(self) -> tuple[float, bool]:
        """The most processor time that one member used, and whether any seems held back."""
        worked, waiting = 0.0, False
        for process in self._members():
            with contextlib.suppress(psutil.Error, OSError):
                cpu, memory = sum(process.cpu_times()[:2]), process.memory_info().rss
                cpu_before, memory_before = self._used.get(process.pid, (cpu, memory))
                self._used[process.pid] = cpu, memory
                worked = max(worked, cpu - cpu_before)
                waiting |= memory - memory_before > 2**20  # still loading a library
                waiting |= sys.platform == "linux" and process.status() in _WAITING
        # Only Linux tells a runnable process from a sleeping one.
        return worked, waiting or (sys.platform != "linux" and self._machine_is_saturated())

    def _machine_is_saturated(self) -> bool:
        before, self._machine = self._machine, psutil.cpu_times()
        idle = self._machine.idle - before.idle
        busy = self._machine.user + self._machine.system - before.user - before.system
        return bool(busy > 9 * idle)
