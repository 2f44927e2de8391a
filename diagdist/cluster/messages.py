"""What the nodes tell each other. Each message is checked against its class as it arrives."""

from dataclasses import dataclass, field

from diagdist.report.model import Environment, Report, Result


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
