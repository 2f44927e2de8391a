"""Follow what diagdist's own workers record of their progress, and say how their launch ended."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from diagdist.agent import record
from diagdist.agent.record import History, Progress
from diagdist.processes.records import Records

LOG_BYTES = 100_000


@dataclass
class Record(Progress):
    """One process, with what was learnt of it from outside."""

    pid: int = 0
    stack: str = ""  # at its crash, or when it was given up
    history: History | None = None
    is_computing: bool = False  # when it was given up
    exit_code: int | None = None

    @property
    def name(self) -> str:
        return "launcher" if self.rank is None else f"rank {self.rank}"


class Journal:
    def __init__(self, records: Records) -> None:
        self._source = records
        self._records: dict[int, Record] = {}

    @property
    def pids(self) -> set[int]:
        return set(self._records)

    @property
    def records(self) -> list[Record]:
        """The ranks of the latest attempt in order, then the launchers."""
        attempt = max((each.attempt for each in self._records.values()), default=0)
        current = [each for each in self._records.values() if each.rank is None or each.attempt == attempt]
        return sorted(current, key=lambda each: (each.rank is None, each.rank))

    def refresh(self) -> bool:
        """Take in what is new, and say whether there was anything."""
        has_progressed = False
        for pid in self._source.list():
            progress, known = self._source.progress(pid), self._records.get(pid)
            if progress and not (known and known.changes == progress.changes):
                told = {field.name: getattr(progress, field.name) for field in fields(Progress)}
                self._records[pid] = Record(pid=pid, **told)
                has_progressed = True
        return has_progressed

    def read_crashes(self) -> None:
        for each in self._records.values():
            each.stack = self._source.text(each.pid, record.CRASH)


def read_log(path: Path) -> str:
    """A log's text; of a long one, its start and end."""
    try:
        with path.open("rb") as file:
            data = file.read(LOG_BYTES)
            if (size := path.stat().st_size) > LOG_BYTES:
                file.seek(size - LOG_BYTES // 2)
                # Whole lines only: half a token would escape redaction.
                head, tail = (
                    data[: LOG_BYTES // 2].rpartition(b"\n")[0],
                    file.read(LOG_BYTES).partition(b"\n")[2],
                )
                data = head + b"\n[... %d bytes left out ...]\n" % (size - len(head) - len(tail)) + tail
    except FileNotFoundError:
        return ""
    return data.decode(errors="replace").replace("\r\n", "\n")


@dataclass(frozen=True)
class Outcome:
    world_size: int
    records: tuple[Record, ...]
    exit_codes: tuple[int | None, ...]  # of the processes that we started; None if still running
    output: str
    hung_after: float | None = None
    survivors: tuple[int, ...] = ()  # ranks that outlived their launcher
    seconds: float = 0.0  # from the start of the first process
    step: int = 0

    @property
    def ranks(self) -> list[Record]:
        return [record for record in self.records if record.rank is not None]

    @property
    def all_ranks_ran(self) -> bool:
        return len({record.rank for record in self.ranks}) == len(self.ranks) == self.world_size

    @property
    def returned(self) -> bool:
        """Whether the scenario returned on every rank."""
        return self.all_ranks_ran and all(len(record.values) > self.step for record in self.ranks)

    @property
    def ok(self) -> bool:
        return self.returned and self.hung_after is None and all(code == 0 for code in self.exit_codes)

    @property
    def value(self) -> Any:
        """What the scenario returned on rank 0."""
        return self.ranks[0].values[self.step]

    def at_step(self, step: int) -> "Outcome":
        """One scenario of a shared launch. It is over once every rank has begun the next."""
        outcome = replace(self, step=step)
        if outcome.returned and all((record.step or 0) > step for record in self.ranks):
            # A crash on the way out is nobody's scenario, so it counts against all of them.
            if not self.ok and all(record.finished for record in self.ranks):
                return outcome
            return replace(outcome, exit_codes=(0,), hung_after=None)
        return outcome
