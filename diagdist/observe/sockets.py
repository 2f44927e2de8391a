"""How many bytes each TCP socket has carried. Linux only.

A process's own I/O counters leave out recv() and send(), which is how most downloads arrive.
"""

import contextlib
import os
import socket
import struct
import sys
from collections.abc import Collection, Iterator

# From linux/sock_diag.h, inet_diag.h and tcp.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST = 4, 20, 0x301
_ESTABLISHED, _INET_DIAG_INFO = 1, 2
_HEADER = struct.Struct("=IHHII")
_PORTS = struct.Struct("!4xHH")
_INODE_OFFSET, _ATTRIBUTES_OFFSET, _BYTES_ACKED_OFFSET = 68, 72, 120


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
