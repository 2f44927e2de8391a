"""Run a cell's installers and scripts under a deadline, and leave nothing behind."""

import asyncio
import codecs
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from diagdist.matrix import scripts
from diagdist.processes.journal import read_log
from diagdist.processes.runner import Finished
from diagdist.processes.supervisor import Job, Supervisor

Say = Callable[[str], None]
# Called again and again while a command runs, and once after. It gets True just before the deadline ends one.
Observer = Callable[[Job, bool], None]
POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Script:
    """The user's own lines, for a shell."""

    text: str
    shell: str


async def run(
    command: Sequence[str | Path] | Script,
    variables: Mapping[str, str],
    seconds: float,
    say: Say | None = None,
    observe: Observer | None = None,
) -> Finished:
    """Run a command to its end or its deadline. `say` gets the output as it comes, in whole lines."""
    with Supervisor() as supervisor, supervisor.job() as job:
        if isinstance(command, Script):
            words = scripts.command_for(command.text, command.shell, job.folder, variables)
        else:
            words = [str(word) for word in command]
        try:
            # A longer TMPDIR could take the sockets of the user's data loaders over the limit on a path.
            child = job.start("command", words, variables, keep_tmpdir=isinstance(command, Script))
        except OSError as error:
            return Finished(127, f"{words[0]}: {error.strerror}")
        deadline, pending = time.monotonic() + seconds, ""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        with job.log("command").open("rb") as log:
            while True:
                exit_code = child.poll()
                is_over = exit_code is not None or time.monotonic() > deadline
                if say:
                    lines, newline, pending = (pending + decoder.decode(log.read())).rpartition("\n")
                    if text := lines + (newline + pending if is_over else ""):
                        say(text.rstrip("\n"))
                if observe:
                    observe(job, is_over and exit_code is None)
                if is_over:
                    return Finished(exit_code, read_log(job.log("command")))
                await asyncio.sleep(POLL_SECONDS)
