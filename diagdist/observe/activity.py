"""Tell a process that works from one that stands still, by when it has used the processor, files or network."""

from dataclasses import dataclass

RECENT_SECONDS = 30  # work that comes in bursts may pause for this long


@dataclass
class Activity:
    """One process's work and rest, together with those of the processes under it."""

    _rested: float = 0.0  # since it last worked
    _pause: float = 0.0  # the longest rest that has ended since it last surely worked
    _resumed_for: float = 0.0  # from the end of that pause to its latest work

    def add_rest(self, seconds: float) -> None:
        self._rested += seconds

    def add_work(self, seconds: float, is_sure: bool) -> None:
        """`is_sure` says that the job's own code did it: the main thread computed, or issued a call."""
        if is_sure:
            self._pause = self._resumed_for = 0
        elif self._rested > self._pause:
            self._pause, self._resumed_for = self._rested, seconds
        else:
            self._resumed_for += self._rested + seconds
        self._rested = 0

    def is_working(self, longest_wait: float) -> bool:
        """Whether it has worked during the later part of a wait that has lasted this long."""
        is_recent = not self._rested or self._rested < min(longest_wait / 2, RECENT_SECONDS)
        return is_recent and not self._has_only_stirred(longest_wait)

    def _has_only_stirred(self, longest_wait: float) -> bool:
        """Whether its latest work was brief, and came after it had stood still for most of the wait until then.

        At a timeout, a thread of torch's writes a dump on every rank, also on one that has stalled. The wait
        then goes on until the watchdog aborts, so the time after that work must not count in its favour.
        """
        waited_by_then = longest_wait - self._rested
        is_brief = self._resumed_for < min(self._pause, RECENT_SECONDS)
        return is_brief and self._pause > waited_by_then / 2
