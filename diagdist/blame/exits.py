"""What a process's exit code says about how it ended."""

import signal

from diagdist.model.report import Kind

WINDOWS_CRASH = 0xC0000000  # statuses from here on are unhandled exceptions
_CAUSES = {"SIGKILL": "worker-killed", "SIGXCPU": "resource-limit", "SIGXFSZ": "resource-limit"}
_CRASHES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE")


def signal_name(code: int) -> str:
    """The signal behind a negative exit code."""
    known = {number.value: number.name for number in signal.Signals}
    return known.get(-code, f"signal {-code}")


def kind_of(code: int) -> Kind:
    if code >= WINDOWS_CRASH or signal_name(code) in _CRASHES:
        return "crashed"
    return "killed" if code < 0 else "exited"


def cause_of(code: int) -> str | None:
    """The cause that the code shows by itself. An ordinary exit shows none."""
    return "worker-crashed" if kind_of(code) == "crashed" else _CAUSES.get(signal_name(code))


def is_abort(code: int | None) -> bool:
    """An abort usually follows a message that says more."""
    return code is not None and signal_name(code) == "SIGABRT"
