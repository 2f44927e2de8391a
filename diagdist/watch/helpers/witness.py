"""Stands beside the job, in its process group and with its command line, and says which signals have come.

It was born with all signals blocked. Each line on standard input is "?" or the command's process id. If that
input ends while the command runs, diagdist has been killed, and the command is then killed as it would be alone.
"""

import contextlib
import os
import signal
import sys


def _follows_out_of_group(command: int) -> bool:
    """If the command has left our process group, as `timeout` does, the group's signals no longer reach it."""
    with contextlib.suppress(OSError):
        if sys.platform != "win32" and command and os.getpgrp() not in (os.getpgid(command), os.getpid()):
            os.setpgid(0, 0)
            return True
    return False


def main(folder: str, limit: float, path: list[str]) -> None:
    command = 0
    with contextlib.suppress(OSError):
        for line in sys.stdin:
            if line != "?\n":
                command = int(line)
            elif sys.platform != "win32":
                seen = bytes(signal.sigwait([number]) for number in signal.sigpending())
                os.write(1, b"\0" if _follows_out_of_group(command) else seen + b"\0")
    sys.path[:] = path
    from diagdist.watch import leftovers

    leftovers.take_over(command, folder, limit)
