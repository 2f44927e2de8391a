"""Temporary files, shared memory, resource limits, and the kernel's room for new connections."""

import contextlib
import errno
import shutil
import socket
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from diagdist.model.report import Result
from diagdist.probes.check import Check, Context, passed, skipped, verdict
from diagdist.report.wording import counted

MB = 2**20
ENOUGH_SHARED_MEMORY = 256 * MB
ENOUGH_LOCKED_MEMORY = 1024 * MB
# A job of two ranks has about ten sockets, and gloo adds one for each pair of ranks.
NEEDED_PORTS, ENOUGH_PORTS = 12, 64
_SETTINGS = Path("/proc/sys/net")
_FEWEST_FILES = 24
_FULL = 0.98


@dataclass(frozen=True)
class Limit:
    source: str  # a name in the resource module, or a cgroup file
    label: str
    enough: int  # below this, even a small job is at risk
    cause: str
    unit: int = 1


LIMITS = (
    Limit("RLIMIT_NOFILE", "open files (ulimit -n)", 256, "fd-limit"),
    Limit("RLIMIT_AS", "address space (ulimit -v)", 4096 * MB, "memory-limit", MB),
    Limit("RLIMIT_DATA", "data segment (ulimit -d)", 2048 * MB, "memory-limit", MB),
    Limit("memory.max", "memory (cgroup)", 1536 * MB, "memory-limit", MB),
    Limit("RLIMIT_NPROC", "processes (ulimit -u)", 256, "process-limit"),
    Limit("pids.max", "processes (cgroup)", 256, "process-limit"),
    Limit("RLIMIT_STACK", "stack (ulimit -s)", MB, "resource-limit", MB),
    Limit("RLIMIT_FSIZE", "file size (ulimit -f)", 64 * MB, "resource-limit", MB),
    Limit("RLIMIT_CPU", "processor seconds (ulimit -t)", 600, "resource-limit"),
)
MEMLOCK = Limit("RLIMIT_MEMLOCK", "locked memory (ulimit -l)", ENOUGH_LOCKED_MEMORY, "nccl-ib-memlock", MB)


def read_limits() -> dict[Limit, int]:
    """The limits that are set and that matter on this machine."""
    if sys.platform == "win32":
        return {}
    import resource

    found = {}
    for limit in (*LIMITS, MEMLOCK) if any(Path("/sys/class/infiniband").glob("*")) else LIMITS:
        value = (
            resource.getrlimit(getattr(resource, limit.source))[0]
            if limit.source.isupper()
            else _cgroup(limit)
        )
        if value is not None and 0 <= value != resource.RLIM_INFINITY:
            found[limit] = value
    return found


def _cgroup(limit: Limit) -> int | None:
    """The tightest value from this process's cgroup (v2) up to the root."""
    try:
        own = Path("/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip())
        files = [folder / limit.source for folder in (own, *own.parents)]
        values = [file.read_text().strip() for file in files if file.exists()]
    except OSError:
        return None
    return min((int(value) for value in values if value.isdigit()), default=None)


def is_constrained() -> bool:
    """Whether checks must take turns. Each process has the limit on open files to itself."""
    shared = {limit: value for limit, value in read_limits().items() if limit is not MEMLOCK}
    return any(value < limit.enough and limit.source != "RLIMIT_NOFILE" for limit, value in shared.items())


def has_too_few_files(limits: Result) -> bool:
    """With so few, a store cannot accept a connection, and hangs."""
    return limits.limits.get("RLIMIT_NOFILE", _FEWEST_FILES) < _FEWEST_FILES


def _size(value: int) -> str:
    return f"{value // MB} MB" if value >= MB else f"{value // 1024} KB"


def judge_limits(limits: Mapping[Limit, int]) -> Result:
    shown = {limit: _size(value) if limit.unit == MB else str(value) for limit, value in limits.items()}
    details = {limit.label: text for limit, text in shown.items()}
    if tight := [limit for limit, value in limits.items() if value < limit.enough]:
        summary = "; ".join(f"the limit on {limit.label} is only {shown[limit]}" for limit in tight)
        return verdict(
            "warn",
            summary,
            tight[0].cause,
            details=details,
            limits={limit.source: limits[limit] for limit in tight},
        )
    return passed("no resource limit is tight", details=details)


async def _limits(context: Context) -> Result:
    return skipped("Windows has no ulimits") if sys.platform == "win32" else judge_limits(read_limits())


def _try_writing(folder: str | Path, size: int) -> None:
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(bytes(size))


async def _tempdir(context: Context) -> Result:
    try:
        _try_writing(context.runner.supervisor.scratch(), 64 * 1024)
    except OSError as error:
        return verdict("fail", f"cannot write a temporary file: {error}", "tempdir-unusable")
    return passed("temporary files can be written")


async def _shared_memory(context: Context) -> Result:
    if sys.platform != "linux":
        return skipped("only Linux keeps shared memory in /dev/shm")
    try:
        free = shutil.disk_usage("/dev/shm").free
        _try_writing("/dev/shm", 4096)
    except OSError as error:
        if error.errno == errno.EFBIG:
            return skipped("the limit on file size forbids the test")
        return verdict("warn", f"cannot write to /dev/shm: {error.strerror}", "dataloader-shm-sigbus")
    if free < ENOUGH_SHARED_MEMORY:
        return verdict("warn", f"/dev/shm has only {free // MB} MB free", "dataloader-shm-sigbus")
    return passed(f"/dev/shm has {free // MB} MB free")


def _free_ports() -> tuple[int, OSError | None]:
    """How many ports the kernel hands out, up to enough, and why it refused the next."""
    with contextlib.ExitStack() as held:
        for count in range(ENOUGH_PORTS):
            try:
                held.enter_context(socket.socket()).bind(("", 0))
            except OSError as error:
                return count, error
    return ENOUGH_PORTS, None


def _setting(name: str) -> list[int]:
    try:
        return [int(word) for word in (_SETTINGS / name).read_text().split()]
    except (OSError, ValueError):
        return []


def judge_table(used: int, size: int) -> Result | None:
    if size and used >= _FULL * size:
        summary = (
            f"the kernel tracks {used} connections, and nf_conntrack_max is {size}, so it drops new ones"
        )
        return verdict("warn", summary, "network-resource-exhausted")
    return None


async def _connections(context: Context) -> Result:
    free, error = _free_ports()
    if error and error.errno in (errno.EADDRINUSE, errno.EADDRNOTAVAIL, errno.EAGAIN):
        bounds = _setting("ipv4/ip_local_port_range")
        where = f" in ip_local_port_range, {bounds[0]} to {bounds[-1]}" if bounds else ""
        summary = f"the kernel has only {counted(free, 'free port')}{where}"
        return verdict("fail" if free < NEEDED_PORTS else "warn", summary, "ports-exhausted")
    if error and error.errno in (errno.ENOBUFS, errno.ENOMEM, errno.ENFILE):
        return verdict(
            "fail", f"the kernel refuses a new socket: {error.strerror}", "network-resource-exhausted"
        )
    if error:
        return skipped(f"only {counted(free, 'socket')} could be opened: {error.strerror}")
    used, size = _setting("netfilter/nf_conntrack_count"), _setting("netfilter/nf_conntrack_max")
    return judge_table(sum(used), sum(size)) or passed(f"{ENOUGH_PORTS} ports are free")


CHECKS = (
    Check("host.limits", "Limits on files, memory, processes, stack and processor time", _limits),
    Check("host.tempdir", "Temporary files can be written", _tempdir, after=("host.limits",)),
    Check("host.shared-memory", "/dev/shm can be written and has 256 MB free", _shared_memory),
    Check("host.connections", "The kernel has ports and room for new connections", _connections),
)
