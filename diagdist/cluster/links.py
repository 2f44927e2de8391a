"""Reach the master by its name and port, then dial a neighbour as gloo and NCCL do, and time the link."""

import asyncio
import contextlib
import socket
import struct
import time
from collections.abc import Callable

from diagdist.cluster import transport
from diagdist.cluster.transport import Channel, Link, Lost
from diagdist.launch_config import LaunchConfig
from diagdist.model.report import Result
from diagdist.probes.host.addresses import holder

CONNECT_SECONDS, BANNER_SECONDS = 4, 6
NAME_SECONDS = 20  # in Kubernetes a pod's name appears some time after the pod
DEFERENCE_SECONDS = 3  # node 0 may be on this same machine
_MEANINGS = {
    "refused": "nothing listens there, or a firewall rejects the port. Was node 0 started, with this port?",
    "dropped": "no answer at all. A firewall drops the port, or the machine is down.",
    "unroutable": "there is no route to it, no machine has that address, or a firewall prohibits it.",
}
_GREETING = b"diagdist link 1\n"
STALL_SECONDS = 5
MAX_BLOCK, ENOUGH_SECONDS = 2**22, 1.0
LARGE_STALL, ANY_STALL = "large packets are lost", "stalled"


async def find_master(config: LaunchConfig, deadline: float) -> tuple[list[str], Result]:
    deadline = min(deadline, time.monotonic() + NAME_SECONDS)
    while isinstance(found := await transport.resolve(config.host, max(deadline - time.monotonic(), 1)), str):
        if time.monotonic() + 1 >= deadline:
            return [], Result(
                id="cluster.master-name",
                status="fail",
                summary=f"{config.host} does not resolve: {found}",
                cause="master-unreachable",
            )
        await asyncio.sleep(1)
    return found[:4], Result(
        id="cluster.master-name",
        status="pass",
        summary=f"{config.host} is {found[0] if found[0] != config.host else 'an address'}",
    )


def is_own(address: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.bind((address, 0))
    except OSError:
        return False
    return True


async def reach(
    config: LaunchConfig, addresses: list[str], deadline: float, host_hub: Callable[[socket.socket], None]
) -> Channel | Result:
    """Connect to the hub. A node that could be the master listens too, and may well connect to itself."""
    began, own = time.monotonic(), [address for address in addresses if is_own(address)]
    is_first = config.rank == 0 or config.says_is_host or (config.rank is None and bool(own))
    may_host = is_first or not all(map(transport.is_loopback, own))
    outcomes: list[str] = []
    while True:
        if may_host and (is_first or time.monotonic() - began > DEFERENCE_SECONDS):
            try:
                host_hub(transport.listen(config.port))
                may_host = False
            except PermissionError:
                return _failure(f"this user may not listen on port {config.port}", "port-in-use")
            except OSError:
                pass  # another node on this machine may be the hub
        attempts = [
            await _greeted(address, config.port) for address in addresses[: 1 if not outcomes else None]
        ]
        channels = [attempt for attempt in attempts if isinstance(attempt, Channel)]
        for spare in channels[1:]:
            spare.close()
        if channels:
            return channels[0]
        outcomes.append(min(map(str, attempts), key=["foreign", "closed", *_MEANINGS].index))
        if outcomes[-1] == "foreign" and (own or outcomes[-2:-1] == ["foreign"]):
            who = holder(config.port) if own else "another program"
            return _failure(f"{config.endpoint} is held by {who}", "port-in-use")
        if time.monotonic() >= deadline:
            return _unreached(config, addresses, outcomes[-1])
        await asyncio.sleep(0.3)


async def _greeted(address: str, port: int) -> Channel | str:
    if isinstance(connection := await transport.connect(address, port, CONNECT_SECONDS), str):
        return connection
    channel, outcome = Channel(connection), "foreign"
    try:
        if await channel.line(100, BANNER_SECONDS) == transport.BANNER.strip():
            return channel
    except transport.Closed:
        outcome = "closed"
    except Lost:
        pass
    channel.close()
    return outcome


def _unreached(config: LaunchConfig, addresses: list[str], outcome: str) -> Result:
    if outcome not in _MEANINGS:
        return _failure(f"{config.endpoint} accepts connections, but is not a diagdist doctor", "port-in-use")
    summary = f"{config.endpoint} is {outcome}: {_MEANINGS[outcome]}"
    if all(map(transport.is_loopback, addresses)):
        summary += " It is a loopback address, which leads to node 0 only on node 0's own machine."
    return _failure(summary, "master-unreachable")


def _failure(summary: str, cause: str) -> Result:
    return Result(id="cluster.master-port", status="fail", summary=summary, cause=cause)


async def answer(connection: socket.socket) -> None:
    """Acknowledge each block, which is a length and that many bytes."""
    loop = asyncio.get_running_loop()
    with connection, contextlib.suppress(OSError, asyncio.TimeoutError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await loop.sock_sendall(connection, _GREETING)
        while (size := struct.unpack("!I", await _exactly(connection, 4, 60))[0]) <= MAX_BLOCK:
            await _exactly(connection, size, 60)
            await loop.sock_sendall(connection, b"!")


async def _exactly(connection: socket.socket, size: int, seconds: float) -> bytearray:
    data = bytearray()
    while len(data) < size:
        if not (
            piece := await asyncio.wait_for(
                asyncio.get_running_loop().sock_recv(connection, size - len(data)), seconds
            )
        ):
            raise ConnectionResetError
        data += piece
    return data


async def _block(
    connection: socket.socket, size: int, seconds: float, in_small_packets: bool = False
) -> float:
    data, began = struct.pack("!I", size) + bytes(size), time.perf_counter()
    sending = (
        transport.send_small(connection, data)
        if in_small_packets
        else asyncio.get_running_loop().sock_sendall(connection, data)
    )
    await asyncio.wait_for(sending, seconds)
    await _exactly(connection, 1, seconds)
    return time.perf_counter() - began


async def dial(to: int, address: str, port: int) -> Link:
    if isinstance(connection := await transport.connect(address, port, CONNECT_SECONDS), str):
        return Link(to, address, connection)
    with connection:
        try:
            if await _exactly(connection, len(_GREETING), STALL_SECONDS) != _GREETING:
                return Link(to, address, "refused")  # some other program, perhaps on another machine
            latency = min([await _block(connection, 0, STALL_SECONDS) for _ in range(10)])
        except (OSError, asyncio.TimeoutError):
            return Link(to, address, ANY_STALL)
        size, took, best = 2**15, 0.0, 0.0
        try:
            for number in range(
                12
            ):  # the best of several, so that a busy moment is not taken for a slow link
                took = await _block(connection, size, STALL_SECONDS + 8 * took)
                best = max(best, size / took if size > 2**17 or took > ENOUGH_SECONDS / 4 else 0)
                size = min(2 * size, MAX_BLOCK)
                if took > ENOUGH_SECONDS / 4 and number > 2:
                    break
        except (OSError, asyncio.TimeoutError):
            return Link(
                to, address, LARGE_STALL if await _small_packets_pass(address, port) else ANY_STALL, latency
            )
    return Link(to, address, "", latency, best)


async def _small_packets_pass(address: str, port: int) -> bool:
    if isinstance(connection := await transport.connect(address, port, CONNECT_SECONDS), str):
        return False
    with connection, contextlib.suppress(OSError, asyncio.TimeoutError):
        await _exactly(connection, len(_GREETING), STALL_SECONDS)
        return bool(await _block(connection, 2**16, STALL_SECONDS, in_small_packets=True))
    return False
