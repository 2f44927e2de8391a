"""Windows Job Objects: the system ends a job's processes when its handle closes, however we die."""

import ctypes
import sys
import time
from ctypes import wintypes

assert sys.platform == "win32"

# No window means a console of its own, so the Ctrl-C that torchrun sends its workers cannot reach us.
OWN_CONSOLE = 0x08000000
# Until it is in the job: a virtual environment's python.exe starts the real one at once.
SUSPENDED = 0x00000004

_KILL_ON_CLOSE, _DIE_ON_UNHANDLED_EXCEPTION = 0x2000, 0x400
_PROCESS_ID_LIST, _EXTENDED_LIMITS = 3, 9
_ASSIGN_AND_RESUME = 0x0100 | 0x0001 | 0x0800

_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateJobObjectW.restype = _kernel.OpenProcess.restype = wintypes.HANDLE


class _BasicLimits(ctypes.Structure):
    _fields_ = (
        ("time_limits", ctypes.c_int64 * 2),
        ("flags", wintypes.DWORD),
        ("working_set", ctypes.c_size_t * 2),
        ("process_limit", wintypes.DWORD),
        ("affinity", ctypes.c_size_t),
        ("classes", wintypes.DWORD * 2),
    )


class _Limits(ctypes.Structure):
    _fields_ = (("basic", _BasicLimits), ("io", ctypes.c_uint64 * 6), ("memory", ctypes.c_size_t * 4))


class _ProcessIds(ctypes.Structure):
    _fields_ = (("assigned", wintypes.DWORD), ("listed", wintypes.DWORD), ("ids", ctypes.c_size_t * 4096))


def _checked(result: int) -> int:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


class JobObject:
    def __init__(self) -> None:
        self._handle = wintypes.HANDLE(_checked(_kernel.CreateJobObjectW(None, None)))
        limits = _Limits(_BasicLimits(flags=_KILL_ON_CLOSE | _DIE_ON_UNHANDLED_EXCEPTION))
        size = ctypes.sizeof(limits)
        _checked(_kernel.SetInformationJobObject(self._handle, _EXTENDED_LIMITS, ctypes.byref(limits), size))

    def admit(self, pid: int) -> None:
        """Take in a process that was started SUSPENDED, and let it run."""
        process = wintypes.HANDLE(_checked(_kernel.OpenProcess(_ASSIGN_AND_RESUME, False, pid)))
        try:
            _checked(_kernel.AssignProcessToJobObject(self._handle, process))
            ctypes.WinDLL("ntdll").NtResumeProcess(process)
        finally:
            _kernel.CloseHandle(process)

    def pids(self) -> list[int]:
        found = _ProcessIds()
        size = ctypes.sizeof(found)
        _kernel.QueryInformationJobObject(self._handle, _PROCESS_ID_LIST, ctypes.byref(found), size, None)
        return list(found.ids[: found.listed])

    def end(self) -> None:
        if not self._handle:
            return
        _kernel.TerminateJobObject(self._handle, 1)
        deadline = time.monotonic() + 5
        while self.pids() and time.monotonic() < deadline:
            time.sleep(0.02)
        _kernel.CloseHandle(self._handle)
        self._handle = wintypes.HANDLE()
