"""What the agent writes about its process, and how. diagdist reads it with the same types.

Each section is a file PID.SECTION. It is filled with zeros at the start and then overwritten in place, so a
disk that fills up later changes nothing. It holds a line with a checksum and a length, and then that much JSON.
A reader that meets a write half way sees the wrong checksum, and keeps what it had.
"""

from __future__ import annotations

import enum
import os
from binascii import crc32
from dataclasses import dataclass, field
from json import JSONEncoder
from os import close, getpid, stat, write  # bound now, since a test may patch them
from os import open as open_file
from typing import Any, ClassVar

TICK_SECONDS = 0.5  # between two counts, and so the longest wait for an answer
KEEP_STORE = "keep-store"  # while this file exists, other nodes want to hear of a failure
# faulthandler writes these two sections, as plain text.
CRASH, STACKS = "crash", "stacks"
AUDIT, TRACE = "audit", "trace"  # these grow by lines, and have no space set aside
FACTS = "facts"  # for `reduce`: how a rank was started, and what it has imported
RELEASE = "release"  # lets the ranks exit that `reduce` holds at their end
REPRO_VARIABLE = "REPRO_FOLDER"  # by which the ranks of a reduced script know that they are ranks
RESERVED_KB = {"identity": 8, "failures": 40, "counters": 8, "history": 120, CRASH: 12, STACKS: 16}
_FLAGS = os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0)
_encode = JSONEncoder(default=vars, separators=(",", ":")).encode


class Request(enum.Enum):
    """Each is a file that all agents watch. It asks by growing, as a hole, which takes no space."""

    STATUS = "status-wanted"
    STACKS = "stacks-wanted"
    HISTORY = "history-wanted"
    OVERVIEW = "overview-wanted"  # by `diagdist status`, of the watcher and not of the agents
    NEXT_TEST = "next-test"  # another test has begun, so tell of exchanges again

    def number(self, folder: str) -> int:
        try:
            return stat(f"{folder}{os.sep}{self.value}").st_size
        except OSError:
            return 0

    def ask(self, folder: str) -> int:
        """Returns the number of this request. Raises OSError."""
        number = self.number(folder) + 1
        file = open_file(f"{folder}{os.sep}{self.value}", _FLAGS, 0o600)
        try:
            os.ftruncate(file, number)
        finally:
            close(file)
        return number


@dataclass
class Identity:
    SECTION: ClassVar[str] = "identity"

    began: int = 0  # tells it from an earlier process with the same id
    parent: int = 0
    executable: str = ""
    python: str = ""
    torch: str | None = None
    path: list[str] = field(default_factory=list)  # sys.path
    is_launcher: bool = False
    rank: int | None = None  # in the default process group
    world_size: int | None = None
    claimed_rank: int | None = None  # by its variables
    claimed_size: int | None = None  # WORLD_SIZE, if torchrun has set it
    local_size: int | None = None
    attempt: int | None = None  # how often torchrun has restarted the job
    store_host: str | None = None
    store_port: int | None = None
    is_pytest: bool = False
    test: str = ""  # in a cell, the test that it runs or that has started it
    thread: int | None = None  # the system's id of the agent's thread, if it has one
    takes_signal: bool = False
    stacks_answered: int = 0  # the last request for stacks that it has answered


@dataclass
class Raised:
    time: float
    error: str
    traceback: str
    # "uncaught" ends the process. A "future", a "pool" or a "thread" keeps it, and the job may yet deal with it.
    holder: str
    issued: int | None = None  # the count of the rank's calls at the time

    @property
    def is_held(self) -> bool:
        return self.holder != "uncaught"


@dataclass
class Failures:
    SECTION: ClassVar[str] = "failures"

    errors: list[Raised] = field(default_factory=list)
    ended_at: float | None = None  # when its Python code came to the end
    is_leaving: bool = False  # it has failed, and stays only so that the store does


@dataclass
class Status:
    """What torch's flight recorder has counted. It is read only on request."""

    completed: int  # a sum, which only needs comparing
    is_pending: bool  # more calls have been issued than have ended
    is_recorded: bool  # the recorder covers the backend in use


@dataclass
class Counters:
    SECTION: ClassVar[str] = "counters"

    at: float = 0.0  # by the monotonic clock
    collectives: dict[str, int] = field(default_factory=dict)  # by group and backend
    messages: int = 0  # sends and receives
    uses_gpu: bool = False
    # These two are known for a few seconds after a request for the status.
    status: Status | None = None
    held_since: float | None = None  # the main thread has run no Python code since then
    lingering: list[str] = field(
        default_factory=list
    )  # at exit, the function of each thread that it waits for

    @property
    def issued(self) -> int:
        return sum(self.collectives.values()) + self.messages

    def lead_over(self, other: Counters) -> int:
        """The most collectives that this rank has issued, in a group that both are in, and the other has not."""
        shared = self.collectives.keys() & other.collectives.keys()
        return max((self.collectives[group] - other.collectives[group] for group in shared), default=0)


@dataclass
class Call:
    name: str
    group: str = ""
    stack: list[tuple[str, int, str]] = field(default_factory=list)
    shape: list[int] | None = None
    dtype: str = ""
    is_cuda: bool | None = None
    members: list[int] = field(default_factory=list)  # of the group that new_group() is making
    peer: int | None = None  # of a send or a receive, as are the next two
    count: int = 0
    time: float = 0.0


@dataclass
class History:
    SECTION: ClassVar[str] = "history"

    rank: int
    issued: int  # these two say when it was taken
    completed: int
    uses_gpu: bool
    has_failed: bool
    dumps: list[str]  # the flight recorder's, with zlib and base64
    groups: dict[str, tuple[str, list[int]]]  # each one's description and members
    messages: list[Call]  # the last send and receive with each peer
    roots: list[tuple[float, str, str, int]]  # of the last calls that have one: time, name, group and root
    captures: list[tuple[float, float]]  # the times between which a CUDA graph was captured
    call: Call | None  # the one that the main thread is in
    handling: str  # the exception for which it is in an `except` or a `finally`


@dataclass
class Progress:
    """How far one of diagdist's own workers has got with its scenarios. A launcher has no rank."""

    SECTION: ClassVar[str] = "progress"

    rank: int | None = None
    attempt: int = 0
    changes: int = 0
    stage: str = "starting Python"
    step: int | None = None  # set once it has imported torch and begun a scenario
    values: list[Any] = field(default_factory=list)
    finished: bool = False
    error: str = ""
    traceback: str = ""
    failed_at: float = 0.0


@dataclass
class Standing:
    """Where a rank of one of `reduce`'s runs is."""

    SECTION: ClassVar[str] = "standing"

    state: str  # "still" also while it runs, with no quiet; or "raised", or "finished"
    rank: int = 0
    quiet: float = 0.0  # seconds since it last worked
    work: float = 0.0  # seconds of processor time
    issued: int = 0
    stack: list[tuple[str, int, str]] = field(default_factory=list)
    error: str = ""
    values: str = ""  # that a failed `assert` names
    counts: list[tuple[int, int]] = field(default_factory=list)  # how often each statement has run
    turns: list[tuple[int, int]] = field(default_factory=list)  # the most of each loop


def path_of(folder: str, pid: int, section: str) -> str:
    return f"{folder}{os.sep}{pid}.{section}"


def open_section(folder: str, section: str) -> int:
    return open_file(path_of(folder, getpid(), section), _FLAGS, 0o600)


def reserve(folder: str, section: str) -> None:
    """Set the section's space aside, and wipe what it held."""
    _overwrite(folder, section, bytes(RESERVED_KB[section] * 1024))


def save(folder: str, value: Identity | Failures | Counters | History | Progress | Standing) -> None:
    data = _encode(value).encode()
    _overwrite(folder, value.SECTION, b"%d %d\n%s" % (crc32(data), len(data), data))


def _overwrite(folder: str, section: str, data: bytes) -> None:
    # Opened each time: the job may close a descriptor that we kept, and get its number for a file of its own.
    file = open_section(folder, section)
    try:
        write(file, data)
    finally:
        close(file)


def load(folder: str, pid: int, section: str) -> bytes | None:
    """The section's JSON, or None if it is missing, empty, or being written."""
    try:
        with open(path_of(folder, pid, section), "rb") as file:
            checksum, length = map(int, file.readline(30).split())
            data = file.read(length)
    except (OSError, ValueError):
        return None
    return data if crc32(data) == checksum else None
