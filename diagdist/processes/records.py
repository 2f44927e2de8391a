"""Switch the agent on for a command, and read what it has recorded (see agent/record.py)."""

import json
import os
import re
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diagdist.agent import record, startup
from diagdist.agent.record import (
    Call,
    Counters,
    Failures,
    History,
    Identity,
    Progress,
    Raised,
    Standing,
    Status,
)

SITE = Path(record.__file__).with_name("site")  # its sitecustomize.py starts the agent
HISTORY_SECONDS = 3  # for the ranks to save their histories when asked
_NAME = re.compile(r"(\d+)\.(?:identity|exit(-?\d+))")


def with_agent(variables: Mapping[str, str], folder: Path, parts: Iterable[str]) -> dict[str, str]:
    """The variables under which every Python process of a command records into `folder`."""
    path = os.pathsep.join(filter(None, [str(SITE), variables.get("PYTHONPATH")]))
    return {**variables, "PYTHONPATH": path, startup.VARIABLE: f"{os.getpid()} {','.join(parts)} {folder}"}


@dataclass(frozen=True)
class Exit:
    code: int
    at: float


@dataclass(frozen=True)
class Records:
    """A folder of records. A section that is missing, or is just being written, is read as None."""

    folder: Path

    def list(self) -> dict[int, Exit | None]:
        """The processes that have a record, each with its exit if its parent has seen that."""
        found: dict[int, Exit | None] = {}
        for name in os.listdir(self.folder):
            if match := _NAME.fullmatch(name):
                pid = int(match[1])
                found.setdefault(pid, None)
                if match[2]:
                    found[pid] = Exit(int(match[2]), (self.folder / name).stat().st_mtime)
        return found

    def identity(self, pid: int) -> Identity | None:
        data = self._load(pid, Identity.SECTION)
        return Identity(**data) if data else None

    def progress(self, pid: int) -> Progress | None:
        data = self._load(pid, Progress.SECTION)
        return Progress(**data) if data else None

    def counters(self, pid: int) -> Counters | None:
        if data := self._load(pid, Counters.SECTION):
            return Counters(**{**data, "status": data["status"] and Status(**data["status"])})
        return None

    def failures(self, pid: int) -> Failures | None:
        if data := self._load(pid, Failures.SECTION):
            return Failures(**{**data, "errors": [Raised(**error) for error in data["errors"]]})
        return None

    def history(self, pid: int) -> History | None:
        if data := self._load(pid, History.SECTION):
            messages = [Call(**message) for message in data["messages"]]
            return History(**{**data, "messages": messages, "call": data["call"] and Call(**data["call"])})
        return None

    def standing(self, pid: int) -> Standing | None:
        data = self._load(pid, Standing.SECTION)
        return Standing(**data) if data else None

    def text(self, pid: int, section: str) -> str:
        """What faulthandler has written."""
        try:
            data = self.path(pid, section).read_bytes()
        except OSError:
            return ""
        return data.replace(b"\0", b"").decode(errors="replace").replace("\r\n", "\n").strip()

    def path(self, pid: int, section: str) -> Path:
        return Path(record.path_of(str(self.folder), pid, section))

    def remove(self, pid: int) -> None:
        for path in self.folder.glob(f"{pid}.*"):
            path.unlink(missing_ok=True)

    def ask(self, request: record.Request) -> int:
        """Returns the request's number, or 0 if it could not be made."""
        try:
            return request.ask(str(self.folder))
        except OSError:
            return 0

    def _load(self, pid: int, section: str) -> Any:
        data = record.load(str(self.folder), pid, section)
        return json.loads(data) if data else None


def current_histories(records: Records, pids: Collection[int]) -> dict[int, History]:
    """Ask these ranks for their histories. One that is still making calls gives none."""
    if not pids:
        return {}
    records.ask(record.Request.HISTORY)
    deadline, found = time.monotonic() + HISTORY_SECONDS, dict[int, History]()
    while len(found) < len(pids) and time.monotonic() < deadline:
        time.sleep(record.TICK_SECONDS + 0.1)
        for pid in pids:
            history, counters = records.history(pid), records.counters(pid)
            if history and counters and history.issued == counters.issued:
                found[pid] = history
    return found
