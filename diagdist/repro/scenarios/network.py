"""Sockets and name look-ups, without torch."""

import contextlib
import os
import socket
import time


def loopback(rank: int, world_size: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as server:
        client = socket.create_connection(server.getsockname(), timeout=5)
        with client, server.accept()[0] as peer:
            client.sendall(b"!")
            assert peer.recv(1) == b"!"


def own_addresses(name: str) -> object:
    """The addresses of `name` that belong to this machine. Sends nothing to the others."""
    try:
        found = socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        return {"error": getattr(error, "strerror", None) or str(error)}
    own = set()
    for family, _, _, _, address in found:
        try:
            with socket.socket(family) as probe:
                probe.bind(address)
            own.add(address[0])
        except OSError:
            pass
    return {"own": sorted(own), "all": sorted({entry[4][0] for entry in found})}


def own_names(rank: int, world_size: int) -> object:
    """c10d rendezvous sends the agent to localhost, and the workers to getfqdn()."""
    began, resolved = time.monotonic(), {}
    for name in ["localhost", os.environ.get("PET_LOCAL_ADDR") or socket.getfqdn()]:
        found = own_addresses(name)
        assert isinstance(found, dict)
        assert "error" not in found, f"this machine's name {name!r} does not resolve: {found['error']}"
        assert found["own"], (
            f"this machine's name {name!r} resolves to {found['all'][0]}, which it does not have"
        )
        resolved[name] = found["own"][0]
    return {"names": resolved, "seconds": time.monotonic() - began}


def reverse_lookup(rank: int, world_size: int) -> object:
    """c10d looks up each peer's name for its logs, in the IPv6 form of the address."""
    began = time.monotonic()
    for address in ["127.0.0.1", "::ffff:127.0.0.1"]:
        with contextlib.suppress(OSError):  # a quick failure is harmless
            socket.getnameinfo((address, 0), socket.NI_NUMERICSERV)
    return time.monotonic() - began


def look_up(rank: int, world_size: int) -> object:
    return {name: own_addresses(name) for name in os.environ["NAMES"].split("\t")}
