"""Fixes as commands for POSIX shells, PowerShell and cmd."""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from diagdist.model.report import Fix
from diagdist.report.sanitize import plain

HOOK_ADVICE = "`diagdist doctor --out DIR` writes the hook. Load it in the shell that starts the job:"
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


@dataclass(frozen=True)
class Shell:
    name: str
    script: str
    comment: str
    separator: str
    assign: Callable[[str, str], str]
    unset: Callable[[str], str]
    load: Callable[[str], str]  # run a script in the current shell
    first_on_python_path: Callable[[str], str]  # given the script's own folder


def _powershell_text(text: str) -> str:
    return "'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", text) + "'"  # it takes curly quotes too


def _powershell_python_path(folder: str) -> str:
    # $PSScriptRoot is empty when the file is run as commands.
    own = f"$(if ($PSScriptRoot) {{ $PSScriptRoot }} else {{ {_powershell_text(folder)} }})"
    entries = f"(@({own}, $env:PYTHONPATH) | Where-Object {{ $_ }})"
    return f"$env:PYTHONPATH = {entries} -join [IO.Path]::PathSeparator"


def _cmd_assign(name: str, value: str) -> str:
    # cmd has no quoting that holds both at a prompt and in a script.
    return f"rem Set {name} by hand" if re.search('["%!]', value) else f'set "{name}={value}"'


POSIX = Shell(
    "sh",
    "apply.sh",
    "#",
    "; ",
    lambda name, value: f"export {name}={shlex.quote(value)}",
    lambda name: f"unset {name}",
    lambda path: f". {shlex.quote(path)}",
    lambda folder: f'export PYTHONPATH={shlex.quote(folder)}"${{PYTHONPATH:+:$PYTHONPATH}}"',
)
POWERSHELL = Shell(
    "PowerShell",
    "apply.ps1",
    "#",
    "; ",
    lambda name, value: f"$env:{name} = {_powershell_text(value)}",
    lambda name: f"$env:{name} = $null",
    # The default execution policy of Windows 10 and 11 refuses every script, but not its text as commands.
    lambda path: f"Get-Content -Raw -Encoding UTF8 -LiteralPath {_powershell_text(path)} | Invoke-Expression",
    _powershell_python_path,
)
CMD = Shell(
    "cmd",
    "apply.cmd",
    "rem",
    " & ",
    _cmd_assign,
    lambda name: f'set "{name}="',
    lambda path: f'call "{path}"',
    lambda _: (
        'if defined PYTHONPATH set "PYTHONPATH=%~dp0.;%PYTHONPATH%"\nif not defined PYTHONPATH set "PYTHONPATH=%~dp0."'
    ),
)
ALL = (POSIX, POWERSHELL, CMD)


def of(system: str) -> tuple[Shell, ...]:
    """The shells that a user of this operating system may be in."""
    return (POWERSHELL, CMD) if system.lower().startswith("windows") else (POSIX,)


def to_paste(fix: Fix, shell: Shell) -> str:
    if fix.hook:
        return shell.load(("/" if shell is POSIX else "\\").join(("DIR", "fixes", shell.script)))
    return shell.separator.join(_assignments(fix, shell))


def script(fixes: Sequence[Fix], shell: Shell, folder: str) -> str:
    lines = [
        f"{shell.comment} Fixes that diagdist verified on this machine, for the shell that loads this file."
    ]
    for fix in fixes:
        lines += _assignments(fix, shell)
        if fix.hook:
            lines.append(shell.first_on_python_path(folder))
    text = "\n".join(lines) + "\n"
    return "".join(f"@{line}\r\n" for line in text.splitlines()) if shell is CMD else text


def _assignments(fix: Fix, shell: Shell) -> list[str]:
    """A report from elsewhere may hold anything: what could not be one variable is left out."""
    return [
        shell.unset(name) if value is None else shell.assign(name, value)
        for name, value in fix.variables.items()
        if _NAME.fullmatch(name) and (value is None or (value == plain(value) and "\n" not in value))
    ]
