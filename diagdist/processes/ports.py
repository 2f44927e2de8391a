"""Ports on this machine."""

import contextlib
import errno
import random
import socket
import sys

# Below the ephemeral range, so that no outgoing connection takes the port before a rank binds it.
OWN_RANGE = range(20000, 29000)


def bind_error(port: int) -> OSError | None:
    """Why a store could not listen on this port, on either IPv4 or IPv6."""
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            with socket.socket(family) as probe:
                if sys.platform != "win32":
                    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # as torch does
                probe.bind(("", port))
        except OSError as error:
            if error.errno in (errno.EADDRINUSE, errno.EACCES) or isinstance(error, PermissionError):
                return error
    return None


class Ports:
    """Hands out free ports, none of them twice."""

    def __init__(self) -> None:
        self._unused = random.SystemRandom().sample(OWN_RANGE, 2000)

    def take(self) -> int:
        with contextlib.suppress(IndexError):
            while bind_error(port := self._unused.pop()):
                pass
            return port
        raise OSError(f"no free port from {OWN_RANGE.start} to {OWN_RANGE.stop - 1}")
