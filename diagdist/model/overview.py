"""A running job at a glance, as `diagdist status` shows it."""

from dataclasses import dataclass

from diagdist.model.report import Frame

FILE = "overview.json"  # in the job's folder


@dataclass(frozen=True, kw_only=True)
class Row:
    """One process."""

    process: str
    rank: int | None
    host: str
    pid: int
    state: str  # such as computing, compiling, waiting or stuck
    detail: str = ""  # what for
    still_for: float = 0.0  # seconds since it issued a call
    site: Frame | None = None
    calls_a_second: float | None = None
    waiting_share: float | None = None  # of the last minute
    memory: int | None = None  # resident, in bytes


@dataclass(frozen=True, kw_only=True)
class Overview:
    request: int = 0  # the number of the one that it answers
    pid: int = 0  # of `diagdist run`
    command: str = ""
    seconds: float = 0.0
    world_size: int = 0
    restarts: int = 0
    verdict: str = ""  # the cause that has been reported, while it stands
    rows: tuple[Row, ...] = ()
