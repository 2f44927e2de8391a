"""Which of a job's processes compute, read, write or use the network, as the kernel has counted it.

A process's own I/O counters leave out recv() and send(), which is how most downloads arrive.
"""

import contextlib
import os
import re
import socket
import struct
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import psutil

from diagdist.observe.workers import Worker, Workers
from diagdist.processes.clock import BUSY_SHARE

# A heartbeat or a progress bar writes less. Only on Linux can the agent's own writing be taken out.
BYTES_A_SECOND = 4000 if sys.platform == "linux" else 100_000
# torch's own threads, which serve the store and watch NCCL. They never rest, whatever the job does.
_HOUSEKEEPERS = ("pt_tcpstore", "pt_nccl", "NCCL")
# Likewise Ray's own processes, by their command lines.
_DAEMONS = re.compile(
    r"/ray/(core/src|dashboard|autoscaler|_private/log_monitor)"
    r"|^ray::(DashboardAgent|RuntimeEnvAgent|TrainController|_Autoscaling|PlacementGroupCleaner|PreemptionWatcher)"
)
_PAGE_BYTES = 4096
_STARVED_SHARE = 0.8  # of its time in the queue for a processor. A thread that polls spends less there.
RECENT_SECONDS = 30  # work that comes in bursts may pause for this long
# From linux/sock_diag.h, inet_diag.h and tcp.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST = 4, 20, 0x301
_ESTABLISHED, _INET_DIAG_INFO = 1, 2
_HEADER = struct.Struct("=IHHII")
_PORTS = struct.Struct("!4xHH")
_INODE_OFFSET, _ATTRIBUTES_OFFSET, _BYTES_ACKED_OFFSET = 68, 72, 120


@dataclass(frozen=True, kw_only=True)
class Usage:
    """What one process did during one window of time."""

    is_computing: bool = False
    is_main_busy: bool = False
    are_others_busy: bool = False  # its other threads
    has_main_run: bool = False  # at all. Where the system does not tell, this is whether it was busy.
    uses_files: bool = False
    touches_files: bool = False  # if only by a byte
    uses_network: bool = False

    @property
    def is_working(self) -> bool:
        return self.is_computing or self.uses_files or self.uses_network


@dataclass
class _Totals:
    seconds: float = 0.0
    bytes: int = 0
    main_seconds: float | None = None
    main_switches: int = 0
    main_queued: float = 0.0  # the seconds for which it has waited for a processor
    main_state: str = ""  # R if it runs or could, and D in a system call that waits for a disk


class Meter:
    def __init__(self) -> None:
        self._totals: dict[int, _Totals] = {}
        self._traffic: dict[int, int] | None = None
        self._thread_names: dict[str, str] = {}  # by folder

    def measure(
        self, processes: Sequence[psutil.Process], workers: Workers, window: float, with_network: bool
    ) -> dict[int, Usage]:
        """What has been used since the last call, `window` seconds ago. At the first call, all have worked."""
        before, self._totals, usage = self._totals, {}, {}
        for process in processes:
            with contextlib.suppress(psutil.Error, OSError):
                if workers.rank_of(process.pid) is None and _DAEMONS.search(" ".join(process.cmdline()[:3])):
                    continue
                totals = self._totals[process.pid] = self._totals_of(process, workers.get(process.pid))
                usage[process.pid] = _between(before.get(process.pid, _Totals()), totals, window)
        store_ports = {worker.store[1] for worker in workers.ranks if worker.store}
        for pid in self._users_of_network(usage, window, store_ports) if with_network else ():
            usage[pid] = replace(usage[pid], uses_network=True)
        if not with_network:
            self._traffic = None
        return usage

    def _users_of_network(self, pids: Collection[int], window: float, store_ports: set[int]) -> list[int]:
        """Traffic with the store does not count. Every NCCL rank polls it, also when the job hangs."""
        before, self._traffic = self._traffic, traffic(but_for_ports=store_ports)
        if before is None:
            return []
        carried = {inode: total - before.get(inode, 0) for inode, total in self._traffic.items()}
        return [
            pid
            for pid in pids
            if sum(carried.get(inode, 0) for inode in set(inodes_of(pid))) > BYTES_A_SECOND * window
        ]

    def _totals_of(self, process: psutil.Process, worker: Worker | None) -> _Totals:
        totals = _Totals(seconds=sum(process.cpu_times()[:4]))  # short-lived children's time too
        if sys.platform == "win32":
            counters = process.io_counters()
            totals.bytes = counters.read_bytes + counters.write_bytes + counters.other_bytes
        elif sys.platform == "linux":
            main = f"/proc/{process.pid}/task/{process.pid}"
            totals.bytes = _bytes(f"/proc/{process.pid}")
            totals.main_seconds, totals.main_switches = _seconds(main), sum(process.num_ctx_switches())
            totals.main_queued, totals.main_state = _queued_seconds(main), _stat(main)[0]
            for thread in self._housekeepers(worker) if worker else ():
                with contextlib.suppress(OSError):
                    totals.seconds -= _seconds(thread)
                    totals.bytes -= _bytes(thread)
        return totals

    def _housekeepers(self, worker: Worker) -> list[str]:
        found = []
        for thread in os.scandir(f"/proc/{worker.pid}/task"):
            if thread.path not in self._thread_names:
                with contextlib.suppress(OSError):
                    self._thread_names[thread.path] = Path(thread, "comm").read_text(errors="replace")
            name = self._thread_names.get(thread.path, "")
            if name.startswith(_HOUSEKEEPERS) or thread.name == str(worker.identity.thread):
                found.append(thread.path)
        return found


def _between(before: _Totals, now: _Totals, window: float) -> Usage:
    busy, seconds, moved = BUSY_SHARE * window, now.seconds - before.seconds, now.bytes - before.bytes
    if now.main_seconds is None:
        main_seconds, has_main_run = seconds, seconds > busy
    else:
        main_seconds = now.main_seconds - (before.main_seconds or 0)
        has_main_run = main_seconds > 0 or now.main_switches != before.main_switches
    # One long read, or an fsync, is counted only once it ends. Until then its thread wakes for each part.
    is_in_long_call = now.main_state == "D" and has_main_run
    uses_files = moved > BYTES_A_SECOND * window or is_in_long_call
    # On a crowded or throttled machine, a thread can compute with next to no processor time.
    # Its wait in the queue is counted only once it has had a turn.
    has_queued = now.main_queued - before.main_queued > _STARVED_SHARE * window
    is_starved = has_queued or (now.main_state == "R" and not has_main_run)
    return Usage(
        is_computing=seconds > busy or is_starved,
        is_main_busy=main_seconds > busy or is_starved,
        are_others_busy=seconds - main_seconds > busy,
        has_main_run=has_main_run or is_starved,
        uses_files=uses_files,
        touches_files=uses_files or (moved > 0 and sys.platform == "linux"),
    )


def _stat(task: str) -> list[str]:
    """The fields after the name, of which the first is the state."""
    return Path(task, "stat").read_text(errors="replace").rpartition(")")[2].split()


def _seconds(task: str) -> float:
    fields = _stat(task)
    return (int(fields[11]) + int(fields[12])) / 100  # Linux always gives these in hundredths


def _queued_seconds(task: str) -> float:
    try:
        return int(Path(task, "schedstat").read_text().split()[1]) / 1e9
    except FileNotFoundError:  # a kernel that does not count
        return 0


def _bytes(task: str) -> int:
    """What has been read and written: also from the page cache, through pipes, and through a mapping."""
    mapped = int(_stat(task)[9]) * _PAGE_BYTES
    try:
        _, read, _, written, *_ = Path(task, "io").read_text().split()
    except (PermissionError, FileNotFoundError):  # another user's, or a kernel that does not count
        return mapped
    return int(read) + int(written) + mapped


@dataclass
class Activity:
    """One process's work and rest, together with those of the processes under it."""

    rested: float = 0.0  # since it last worked
    _pause: float = 0.0  # the longest rest that has ended since it last surely worked
    _resumed_for: float = 0.0  # from the end of that pause to its latest work

    def add_rest(self, seconds: float) -> None:
        self.rested += seconds

    def add_work(self, seconds: float, is_sure: bool) -> None:
        """`is_sure` says that the job's own code did it: the main thread computed, or issued a call."""
        if is_sure:
            self._pause = self._resumed_for = 0
        elif self.rested > self._pause:
            self._pause, self._resumed_for = self.rested, seconds
        else:
            self._resumed_for += self.rested + seconds
        self.rested = 0

    def is_working(self, longest_wait: float) -> bool:
        """Whether it has worked during the later part of a wait that has lasted this long."""
        is_recent = not self.rested or self.rested < min(longest_wait / 2, RECENT_SECONDS)
        return is_recent and not self._has_only_stirred(longest_wait)

    def _has_only_stirred(self, longest_wait: float) -> bool:
        """Whether its latest work was brief, and came after it had stood still for most of the wait until then.

        At a timeout, a thread of torch's writes a dump on every rank, also on one that has stalled. The wait
        then goes on until the watchdog aborts, so the time after that work must not count in its favour.
        """
        waited_by_then = longest_wait - self.rested
        is_brief = self._resumed_for < min(self._pause, RECENT_SECONDS)
        return is_brief and self._pause > waited_by_then / 2


def traffic(but_for_ports: Collection[int]) -> dict[int, int]:
    """The bytes sent and received, by each socket's inode. Empty where the system does not tell."""
    found: dict[int, int] = {}
    if sys.platform == "linux":
        for family in (socket.AF_INET, socket.AF_INET6):
            with contextlib.suppress(OSError, struct.error):
                for message in _describe_sockets(family):
                    if not any(port in but_for_ports for port in _PORTS.unpack_from(message)):
                        inode, carried = _inode_and_bytes(message)
                        found[inode] = carried
    return found


def inodes_of(pid: int) -> Iterator[int]:
    with contextlib.suppress(OSError):
        for entry in os.scandir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if (target := os.readlink(entry.path)).startswith("socket:["):
                    yield int(target[len("socket:[") : -1])


def _describe_sockets(family: int) -> Iterator[bytes]:
    if sys.platform != "linux":
        return
    request = struct.pack(
        "=BBBxI48x", family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), 1 << _ESTABLISHED
    )
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        kernel.send(
            _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 1, 0) + request
        )
        while reply := kernel.recv(2**16):
            while reply:
                length, kind, *_ = _HEADER.unpack_from(reply)
                if kind != _SOCK_DIAG_BY_FAMILY:  # the end, or an error
                    return
                yield reply[_HEADER.size : length]
                reply = reply[_aligned(length) :]


def _inode_and_bytes(message: bytes) -> tuple[int, int]:
    [inode], offset = struct.unpack_from("=I", message, _INODE_OFFSET), _ATTRIBUTES_OFFSET
    while offset < len(message):
        length, kind = struct.unpack_from("=HH", message, offset)
        if kind == _INET_DIAG_INFO:
            return inode, sum(struct.unpack_from("=QQ", message, offset + 4 + _BYTES_ACKED_OFFSET))
        offset += max(_aligned(length), 4)
    return inode, 0


def _aligned(length: int) -> int:
    return (length + 3) // 4 * 4
