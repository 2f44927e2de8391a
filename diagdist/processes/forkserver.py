"""Start processes by forking one that has already imported torch (Linux only)."""

import asyncio
import json
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from diagdist.processes.clock import Clock
from diagdist.processes.supervisor import Job


@dataclass
class Forked:
    """A child of the fork server, which writes its exit code to a file."""

    exit_file: Path
    server: "subprocess.Popen[bytes]"

    def poll(self) -> int | None:
        try:
            return int(self.exit_file.read_text())
        except (OSError, ValueError):
            return self.server.poll()


class ForkServer:
    def __init__(self, job: Job, entry: Sequence[str], variables: Mapping[str, str]) -> None:
        self._ready = job.folder / "ready"
        self._process = job.start("server", entry, variables, stdin=subprocess.PIPE)
        self._variables = dict(variables)
        self._clock = Clock(job.members)

    async def is_ready(self, seconds: float) -> bool:
        """Wait for the import, for `seconds` in all: whatever keeps it, fresh processes will show."""
        while not self._ready.exists() and self._process.poll() is None and self._clock.elapsed() < seconds:
            await asyncio.sleep(0.02)
        return self._ready.exists() and self._process.poll() is None

    def start(self, job: Job, name: str, arguments: Sequence[str], variables: Mapping[str, str]) -> Forked:
        request = job.folder / f"{name}.request"
        # Only the differences: the interpreter's wrapper or start-up code may have set variables of its own.
        changed = {n: v for n, v in job.environment(variables).items() if self._variables.get(n) != v}
        unset = list(self._variables.keys() - job.environment(variables).keys())
        body = {"arguments": arguments, "set": changed, "unset": unset, "log": str(job.log(name))}
        request.write_text(json.dumps(body))
        assert self._process.stdin
        try:
            # Only the path goes down the pipe, which therefore never fills.
            self._process.stdin.write(json.dumps(str(request)).encode() + b"\n")
            self._process.stdin.flush()
        except BrokenPipeError:
            self._process.kill()
        return Forked(request.with_suffix(".exit"), self._process)
