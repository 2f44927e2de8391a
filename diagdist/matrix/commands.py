"""Run a cell's installers and tests: under a deadline, leaving nothing behind, and as mere text."""

import asyncio
import codecs
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from diagdist.processes.journal import read_log
from diagdist.processes.runner import Finished
from diagdist.processes.supervisor import Supervisor

Say = Callable[[str], None]


async def run(
    command: Sequence[str | Path] | str, variables: Mapping[str, str], seconds: float, say: Say | None = None
) -> Finished:
    """A string is for the system's shell. `say` gets the output as it comes, in whole lines."""
    with Supervisor() as supervisor, supervisor.job() as job:
        if isinstance(command, str) and sys.platform == "win32":
            script = "".join(
                f"@{line}\n@if %errorlevel% neq 0 exit /b %errorlevel%\n"
                for line in command.splitlines()
                if line.strip()
            )
            (job.folder / "test.cmd").write_text(script)  # cmd's own quoting survives only in a file
            command = ["cmd", "/d", "/c", job.folder / "test.cmd"]
        elif isinstance(command, str):
            command = ["sh", "-ec", command]
        try:
            child = job.start("command", [str(word) for word in command], variables)
        except OSError as error:
            return Finished(127, f"{command[0]}: {error.strerror}")
        deadline, pending = time.monotonic() + seconds, ""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        with job.log("command").open("rb") as log:
            while True:
                is_over = child.poll() is not None or time.monotonic() > deadline
                if say:
                    lines, newline, pending = (pending + decoder.decode(log.read())).rpartition("\n")
                    if text := lines + (newline + pending if is_over else ""):
                        say(text.rstrip("\n"))
                if is_over:
                    return Finished(child.poll(), read_log(job.log("command")))
                await asyncio.sleep(0.05)
