"""Run a cell's installers and scripts under a deadline, and leave nothing behind."""

import asyncio
import codecs
import shutil
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from diagdist.processes.outcome import read_log
from diagdist.processes.runner import Finished
from diagdist.processes.supervisor import Job, Supervisor

SHELLS = ("sh", "bash", "pwsh", "cmd")
SYSTEM_SHELL = "cmd" if sys.platform == "win32" else "sh"

_CMD_STOP = "@if %errorlevel% neq 0 exit %errorlevel%\n"
_PWSH_START = "$ErrorActionPreference = 'Stop'\n$PSNativeCommandUseErrorActionPreference = $true\n"
_PWSH_END = "\nexit $LASTEXITCODE\n"
Say = Callable[[str], None]
# Called again and again while a command runs, and once after. It gets True just before the deadline ends one.
Observer = Callable[[Job, bool], None]
POLL_SECONDS = 0.05


def command_for(text: str, shell: str, folder: Path, variables: Mapping[str, str]) -> list[str]:
    """The command that runs `text` in `shell`. Any script that it needs is written to `folder`."""
    # Left to itself, Windows would find WSL's bash before the one on PATH.
    program = shutil.which(shell, path=variables.get("PATH")) or shell
    if shell == "cmd":
        return [program, "/d", "/c", str(_write_batch_files(text, folder))]
    if shell == "pwsh":
        script = folder / "script.ps1"
        script.write_text(_PWSH_START + text + _PWSH_END, encoding="utf-8")
        return [program, "-NoProfile", "-NonInteractive", "-ExecutionPolicy", "Bypass", "-File", str(script)]
    script = folder / "script.sh"
    script.write_text(text + "\n", encoding="utf-8", newline="\n")
    flags = ["-e", "-o", "pipefail"] if shell == "bash" else ["-e"]
    return [program, *flags, script.as_posix()]


def _write_batch_files(text: str, folder: Path) -> Path:
    """Write a file for each line, and return the one that calls them in turn.

    A line that starts a .bat or .cmd file never returns to the file that it is in. Putting `call` in front
    of the line would cure that too, but would expand its % and ^ a second time.
    """
    calls = []
    for number, line in enumerate(filter(str.strip, text.splitlines())):
        (folder / f"line{number}.cmd").write_text(f"@{line.strip()}\n{_CMD_STOP}")
        calls.append(f'@call "%~dp0line{number}.cmd"\n{_CMD_STOP}')
    script = folder / "script.cmd"
    script.write_text("".join(calls))
    return script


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
            words = command_for(command.text, command.shell, job.folder, variables)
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
