"""What the nodes tell each other, as size-limited lines of JSON over TCP, with heartbeats, in packets small
enough for any path. Each message is checked against its class as it arrives.
"""

import asyncio
import contextlib
import dataclasses
import errno
import json
import socket
import sys
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from diagdist.model.report import Environment, Report, Result
from diagdist.report import json_format

T = TypeVar("T")

# The listener speaks first, so that nothing is ever sent to a live job's store.
BANNER = b"diagdist exchange 1\n"
MAX_BYTES, MAX_HELLO_BYTES = 2**21, 2**12
HEARTBEAT_SECONDS, SILENCE_SECONDS = 2, 30
SMALL_PACKET = 1000
_NO_MERGING = getattr(socket, "MSG_EOR", 0) if sys.platform == "linux" else 0


class Lost(Exception):
    """The other side has gone, or does not speak this protocol."""


class Closed(Lost):
    """The other side has closed the connection in good order."""


def listen(port: int) -> socket.socket:
    try:
        listener = socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=1024)
    except (ValueError, OSError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise
        listener = socket.create_server(("", port), backlog=1024)
    listener.setblocking(False)
    return listener


async def serve(listener: socket.socket, handle: Callable[[socket.socket], Awaitable[None]]) -> None:
    """Until cancelled. Each connection has a task of its own, so a silent one holds up no other."""
    tasks: set[asyncio.Future[None]] = set()
    try:
        while True:
            try:
                task = asyncio.ensure_future(
                    handle((await asyncio.get_running_loop().sock_accept(listener))[0])
                )
                tasks.add(task)
                task.add_done_callback(tasks.discard)
            except OSError:  # out of descriptors, or a connection that was reset at once
                await asyncio.sleep(0.1)
    finally:
        listener.close()
        for unfinished in tasks:
            unfinished.cancel()


async def connect(address: str, port: int, seconds: float) -> socket.socket | str:
    """A socket, or in one word why there is none."""
    connection = None
    try:
        connection = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        connection.setblocking(False)
        await asyncio.wait_for(asyncio.get_running_loop().sock_connect(connection, (address, port)), seconds)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if connection.getsockname() == connection.getpeername():
            raise ConnectionRefusedError  # on loopback, a closed port can connect to itself
        return connection
    except BaseException as error:
        if connection:
            connection.close()
        if isinstance(error, asyncio.TimeoutError | TimeoutError):
            return "dropped"
        if isinstance(error, OSError):
            return "refused" if isinstance(error, ConnectionError) else "unroutable"
        raise


async def resolve(name: str, seconds: float) -> list[str] | str:
    """The addresses, or why there are none. In a thread that cannot keep the process alive."""
    answers: list[list[str] | str] = []

    def look_up() -> None:
        try:
            answers.append(
                list(
                    dict.fromkeys(
                        str(found[4][0]) for found in socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)
                    )
                )
            )
        except (OSError, ValueError) as error:
            answers.append(getattr(error, "strerror", None) or str(error))

    threading.Thread(target=look_up, daemon=True).start()
    deadline = asyncio.get_running_loop().time() + seconds
    while not answers and asyncio.get_running_loop().time() < deadline:
        await asyncio.sleep(0.01)
    return answers[0] if answers else "the resolver does not answer"


def plain_address(address: str) -> str:
    return address.removeprefix("::ffff:")


def is_loopback(address: str) -> bool:
    return plain_address(address).startswith("127.") or address == "::1"


async def send_small(connection: socket.socket, data: bytes) -> None:
    """A path that drops large packets is one of the faults to be found, so it must not stop us."""
    done = 0
    while done < len(data):
        try:
            done += connection.send(data[done : done + SMALL_PACKET], _NO_MERGING)
        except BlockingIOError:
            await asyncio.sleep(0.005)


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.connection, self._unread = connection, b""
        self._sending = asyncio.Lock()
        self._heart: asyncio.Task[None] | None = None
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def start_heartbeat(self) -> None:
        async def beat() -> None:
            with contextlib.suppress(Lost):
                while True:
                    await asyncio.sleep(HEARTBEAT_SECONDS)
                    await self.send_bytes(b"\n")

        self._heart = asyncio.create_task(beat())

    async def send_bytes(self, data: bytes) -> None:
        async with self._sending:
            try:
                await asyncio.wait_for(send_small(self.connection, data), SILENCE_SECONDS)
            except (OSError, asyncio.TimeoutError):
                raise Lost("its connection broke") from None

    async def send(self, message: Any) -> None:
        await self.send_bytes(encode(message))

    async def line(self, limit: int, seconds: float = SILENCE_SECONDS) -> bytes:
        while b"\n" not in (unread := self._unread.lstrip(b"\n")):
            if len(unread) > limit:
                raise Lost("it sent more than the limit")
            try:
                data = await asyncio.wait_for(
                    asyncio.get_running_loop().sock_recv(self.connection, 2**16), seconds
                )
            except asyncio.TimeoutError:
                raise Lost(f"it was silent for {seconds:.0f} s") from None
            except (OSError, ValueError):
                data = b""
            if not data:
                raise Closed("it closed the connection")
            self._unread = unread + data
        line, _, self._unread = unread.partition(b"\n")
        if len(line) > limit:
            raise Lost("it sent more than the limit")
        return line

    async def receive(self, kind: type[T], limit: int = MAX_BYTES) -> T:
        try:
            message: T = json_format.build(kind, json.loads(await self.line(limit)), "the message")
        except (ValueError, RecursionError):
            raise Lost("it sent something that is not part of this exchange") from None
        return message

    def has_closed(self) -> bool:
        """For a peer that has nothing to send but heartbeats."""
        try:
            while data := self.connection.recv(2**12):
                if data.strip():
                    break
        except BlockingIOError:
            return False
        except OSError:
            pass
        return True

    def close(self) -> None:
        if self._heart:
            self._heart.cancel()
        self.connection.close()


def encode(message: Any) -> bytes:
    return json.dumps(dataclasses.asdict(message)).encode() + b"\n"


@dataclass(frozen=True)
class Hello:
    job: str
    host: str
    address: str  # this node's end of its connection to the master
    rank: int | None
    nnodes: str
    backend: str
    owns_master: bool


@dataclass(frozen=True)
class Target:
    """A neighbour, to be dialled."""

    number: int
    port: int
    addresses: tuple[str, ...]
    name: str


@dataclass(frozen=True)
class Request:
    """One of a fixed set of steps, with data for it. A node builds every command from its own flags."""

    step: str
    address: str = ""
    targets: tuple[Target, ...] = ()
    nodes: int = 0
    world_size: int = 0
    backend: str = "gloo"
    fixes: tuple[str, ...] = ()
    is_hurried: bool = False
    report: Report | None = None
    is_writer: bool = False


@dataclass(frozen=True)
class Description:
    environment: Environment
    problems: tuple[Result, ...]
    nproc: int = 1
    gpus: int = 0
    has_nccl: bool = False
    advertised: str = ""  # the address that gloo would hand out
    interface: str = ""  # the one that leads to the master
    mtu: int = 0
    port: int = 0
    name: str = ""  # the one that c10d rendezvous would hand out
    hosts_rendezvous: bool = False


@dataclass(frozen=True)
class Time:
    now: float


@dataclass(frozen=True)
class Link:
    to: int
    address: str
    problem: str = ""  # refused, dropped, unroutable, or one of the two stalls
    latency: float = 0.0
    bandwidth: float = 0.0


@dataclass(frozen=True)
class Dialled:
    links: tuple[Link, ...]
    bad_names: tuple[str, ...] = ()


@dataclass(frozen=True)
class Launched:
    failure: Result | None = None
    was_stopped: bool = False
    seconds: float = 0.0  # of the large all-reduce


@dataclass
class Node:
    """What the hub knows of one node."""

    hello: Hello
    address: str
    description: Description = field(default_factory=lambda: Description(Environment("", "", None), ()))
    clock_offset: float = 0.0
    dialled: Dialled = Dialled(())

    @property
    def name(self) -> str:
        return self.hello.host if self.hello.rank is None else f"node {self.hello.rank} ({self.hello.host})"
