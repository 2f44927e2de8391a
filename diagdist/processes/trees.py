"""Find and end the processes of a job.

torchrun's workers leave its process group and can outlive it, so membership goes by an environment
variable that every descendant inherits, and by parentage for those that dropped it.
"""

import contextlib
import time
from collections.abc import Callable, Collection

import psutil

MARKER = "DIAGDIST_JOB"
GRACE_SECONDS = 2
KILL_SECONDS = 5  # a process stuck in a driver cannot be killed, and must not hold us


class ProcessFinder:
    """Lists marked processes. It leaves out those that were there before it, to save reading their variables."""

    def __init__(self, looks_at_all: bool = False) -> None:
        self._older = set() if looks_at_all else set(psutil.pids())

    def find(self, belongs: Callable[[int, str], bool]) -> list[psutil.Process]:
        """The live processes for which `belongs(pid, marker)` holds, and their descendants."""
        pids = set(psutil.pids())
        self._older &= pids
        found, children = [], dict[int, list[psutil.Process]]()
        for pid in pids - self._older:
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                if is_alive(process):
                    children.setdefault(process.ppid(), []).append(process)
                    if belongs(pid, _marker(process)):
                        found.append(process)
        for process in found:  # grows as it goes
            found.extend(child for child in children.pop(process.pid, []) if child not in found)
        return found


def marked_with(marker: str, finder: ProcessFinder, command: int = 0) -> Callable[[], list[psutil.Process]]:
    """A function that finds the command, the processes that have inherited its marker, and their descendants."""
    return lambda: finder.find(lambda pid, found: found == marker or pid == command)


def lineage(pid: int) -> list[int]:
    """The process and its ancestors, as far as they are known."""
    found: list[int] = []
    with contextlib.suppress(psutil.Error):
        while pid > 0 and pid not in found:
            found.append(pid)
            pid = psutil.Process(pid).ppid()
    return found


def descendants(roots: Collection[psutil.Process]) -> list[psutil.Process]:
    found = []
    for root in roots:
        with contextlib.suppress(psutil.Error):
            found += root.children(recursive=True)
    return found


def _marker(process: psutil.Process) -> str:
    try:
        return process.environ().get(MARKER, "")
    except (psutil.Error, OSError):
        return ""


def is_alive(process: psutil.Process) -> bool:
    try:
        # A dead main thread shows as a zombie while the other threads still hold ports and files.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.Error:
        return False


def end(members: Callable[[], Collection[psutil.Process]]) -> None:
    """Terminate, wait, kill. The wait lets multiprocessing's tracker remove its semaphores."""
    began = time.monotonic()
    known: set[psutil.Process] = set()
    while time.monotonic() - began < GRACE_SECONDS + KILL_SECONDS:
        new = set(members()) - known
        known = {process for process in known | new if is_alive(process)}
        if not known and not new:
            return
        late = time.monotonic() - began > GRACE_SECONDS
        for process in known if late else new:
            with contextlib.suppress(psutil.Error):
                process.kill() if late else process.terminate()
        time.sleep(0.02)
