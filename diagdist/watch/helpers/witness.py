"""Stands beside the job, in its process group and with its command line, and says which signals have come.

It was born with all signals blocked. Each line on standard input is "?" or the command's process id. If that
input ends while the command runs, diagdist has been killed, and the command is then killed as it would be alone.
"""

import contextlib
import os
import signal
import sys


def main(folder: str, limit: float, path: list[str]) -> None:
    command = 0
    with contextlib.suppress(OSError):
        for line in sys.stdin:
            if line != "?\n":
                command = int(line)
            elif sys.platform != "win32":
                os.write(1, bytes(signal.sigwait([number]) for number in signal.sigpending()) + b"\0")
    sys.path[:] = path
    from diagdist.watch import leftovers

    leftovers.take_over(command, folder, limit)
