"""The memory that a process may use, and whether the kernel has killed anything over it."""

import contextlib
import re
from pathlib import Path

import psutil

from diagdist.model.report import Memory

_CGROUPS = Path("/sys/fs/cgroup")


class Gauge:
    """Follows one process, so that its last figures are known if it is killed."""

    def __init__(self, process: psutil.Process) -> None:
        self._process, self._group = process, _cgroup_of(process.pid)
        self._kills_before = self._kills()
        self.used = 0

    def read(self) -> None:
        with contextlib.suppress(psutil.Error):
            self.used = self._process.memory_info().rss or self.used

    def at_death(self) -> Memory:
        limit = psutil.virtual_memory().total
        for folder in (self._group, *self._group.parents) if self._group else ():
            for name in ("memory.max", "memory.limit_in_bytes"):
                with contextlib.suppress(OSError, ValueError):
                    limit = min(limit, int((folder / name).read_text()))
        kills, before = self._kills(), self._kills_before
        return Memory(
            used=self.used, limit=limit, oom_kills=None if kills is None or before is None else kills - before
        )

    def _kills(self) -> int | None:
        for name in ("memory.events", "memory.oom_control") if self._group else ():
            with contextlib.suppress(OSError):
                assert self._group
                if found := re.search(r"(?m)^oom_kill (\d+)", (self._group / name).read_text()):
                    return int(found[1])
        return None


def _cgroup_of(pid: int) -> Path | None:
    """Its folder, in version 1 or 2. A container may see its own cgroup as the root."""
    try:
        listed = Path(f"/proc/{pid}/cgroup").read_text()
    except OSError:
        return None
    for pattern, root in ((r"(?m)^\d+:memory:/(.*)", _CGROUPS / "memory"), (r"(?m)^0::/(.*)", _CGROUPS)):
        if found := re.search(pattern, listed):
            return root / found[1] if (root / found[1]).is_dir() else root
    return None
