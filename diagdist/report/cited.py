"""Cut a report down to what its findings cite, since no pattern can recognise all that is private."""

import ast
import contextlib
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from diagdist.model.report import Report, Result
from diagdist.model.stacks import FRAME
from diagdist.report.secrets import SECRET_NAME

COMMAND = "Command"  # its name among the environment's details
LEFT_OUT = "..."
_GAP = "[... left out ...]"
# Of a line, only the part that matches is kept.
_KNOWN = re.compile(
    "|".join(
        (
            FRAME.pattern,
            r"Traceback \(most recent call last\):|(?:Stack|Thread \w+|Current thread \w+) \(most recent call first\):",
            r"Fatal Python error: [\w -]+|terminate called .*|frame #\d+: .*",
            r"\[[EW][\d :.]* ?\w+\.(?:cpp|cc|h|hpp):\d+\] .*",  # torch's native code
            r"[EWI]\d{4} [\d:.]+ \d+ \S*torch/distributed/\S+\] (?!.*(?:\[['\"]|args)).*",  # torchrun
            r"\[gloo\] Rank \d+ .*|(?:\S+:\d+:\d+ (?:\[\d+\] )?)?(?:\S+:\d+ )?NCCL (?:INFO|WARN) .*",
            r"failed \(exitcode: .*|Sending process \d+ closing signal \w+|Received \S+ death signal",
            r"Root Cause \(first observed failure\):|^ +(?:time|host|rank|exitcode) +: [\w.:( )-]+$",
            r"(?:srun|slurmstepd): error: .*|NVRM: Xid .*|exits with return code = -?\d+",
            re.escape(_GAP),
        )
    )
)
_TAG = re.compile(r"\[(?:rank|default)\d+\]: ?")
_EXCEPTION = re.compile(r"(?:\w+\.)*\w*(?:Error|Exception|Interrupt|Exit)\b")
_OF_PYTEST = re.compile(r"[E>] .*|[^\s:]+\.py:\d+:(?: in \S+| \w+)?")
_OF_INSTALLER = re.compile(r"\s*(?:ERROR: |error: |[\u00d7\u2570]).*")
_LISTED_COMMAND = re.compile(
    r"\[(?:'[^'\n]*', )+'[^'\n]*'\](?='? (?:returned non-zero|died with|exits with|timed out))"
)
_REST_OF_COMMAND = re.compile(r"(unrecognized arguments: |Command ')(?!\[)([^\n']*)")
_OUTLIVED = re.compile(r"(and the job went on.*\n  [\w.]*).*")

_SHORT_SETTING = re.compile(r"[\d.,:; +-]{0,9}|\d+|[A-Za-z][a-z_]{0,11}|[A-Z][A-Z_,]{0,15}")
_LONG_SETTINGS = re.compile(
    r"(PATH|PRELOAD|_HOME|_DIR|_FILE|_EXEC|IFNAME|_HCA|_CONF|_DEVICES|_ORDER|_ALGO|_PROTO|_SUBSYS|_LIST|_LOGS|_PLUGIN"
    r"|_ADDR|_ENDPOINT|_COMM_ID|_VERSION|_BACKEND|_AFFINITY|_FAMILY|_CONFIG|WARNINGS|ENCODING)$"
)

_LAUNCHERS = re.compile(
    r"python[\d.]*t?|torchrun|accelerate|launch|deepspeed|srun|mpirun|mpiexec|uv|run|env|timeout|(ba|z)?sh"
)
_LAUNCHERS_VALUES = re.compile(
    r"--?(m|(rdzv.(backend|endpoint)|master.addr|nnodes|nproc.per.node|start.method))"
)
_OPTION = re.compile(r"--[A-Za-z][\w.-]{0,60}|-[a-z][a-z_-]{0,30}|-[A-Z]|--")
_ASSIGNED = re.compile(
    r"(--?[\w.-]{1,60}|[+~]{0,2}[a-z_][a-z\d_./-]{0,80}|[A-Z_][A-Z\d_]{0,60})=([^=].*)", re.DOTALL
)
_PLAIN = re.compile(r"(?i)-?(\d{1,6}0*(\.\d*)?|\.\d+)(e[+-]?\d+)?|true|false|yes|no|on|off|none|\.\.\.")


def only_cited(report: Report, with_output: bool) -> Report:
    """Without the values on the job's command line, the source around a line, and the job's other output."""
    details = report.environment.details
    if COMMAND in details:
        details = {**details, COMMAND: shlex.join(short_command(_words(details[COMMAND])))}
    at_fault = {name for result in report.results for name in result.variables}
    variables = {
        name: value if name in at_fault or _is_setting(name, value) else LEFT_OUT
        for name, value in report.environment.variables.items()
    }
    digest = "\n".join(report.digest)
    results = [replace(result, context=None) for result in report.results]
    if not with_output:
        digest = _OUTLIVED.sub(r"\1", digest)
        results = [replace(result, log=_known_lines(result)) for result in results]
    return replace(
        report,
        environment=replace(report.environment, details=details, variables=variables),
        results=tuple(results),
        cells=tuple(only_cited(cell, with_output) for cell in report.cells),
        digest=tuple(digest.splitlines()),
    )


def _is_setting(name: str, value: str) -> bool:
    """Anybody may give a variable of their own the prefix of torch's."""
    return bool(_SHORT_SETTING.fullmatch(value) or _LONG_SETTINGS.search(name))


def _known_lines(result: Result) -> str:
    if result.id in ("log.skipped", "matrix.groups"):  # diagdist's own lists
        return result.log
    kept: list[str] = []
    for line in result.log.splitlines():
        line = _known_part(line[:4000], result)
        if line != _GAP or kept[-1:] != [_GAP]:
            kept.append(line)
    return "\n".join(kept)


def _known_part(line: str, result: Result) -> str:
    tag = _TAG.match(line)
    start, rest = (tag[0], line[tag.end() :]) if tag else ("", line)
    if found := _KNOWN.search(rest):
        return start + ("  " if found[0].startswith("File") else "") + found[0]
    if found := _EXCEPTION.match(rest):
        # A finding has the errors that matter. Only diagdist's own checks raise no others.
        return start + (found[0] if result.family in ("job", "log", "matrix", "bisect") else rest)
    is_known = (
        _OF_PYTEST.fullmatch(rest)
        if result.test
        else result.id == "matrix.cell" and _OF_INSTALLER.match(rest)
    )
    return line if is_known else _GAP


def without_arguments(text: str) -> str:
    """For an error that quotes a command."""

    def listed(found: re.Match[str]) -> str:
        try:
            return str(short_command(ast.literal_eval(found[0])))
        except (SyntaxError, ValueError):
            return f"['{LEFT_OUT}']"

    def rest(found: re.Match[str]) -> str:
        has_program = found[1].startswith("Command")
        return found[1] + " ".join(
            short_command(["sh"] * (not has_program) + _words(found[2]))[not has_program :]
        )

    return _REST_OF_COMMAND.sub(rest, _LISTED_COMMAND.sub(listed, text))


def short_command(words: Sequence[str]) -> list[str]:
    """The launcher with its flags, the script, the names of the options, and values that are numbers or booleans."""
    shown, has_script = [], False
    for place, word in enumerate(words):
        before, name = words[place - 1] if place else "", re.split(r"[\\/]", word)[-1]
        assigned = _ASSIGNED.fullmatch(word)
        if _OPTION.fullmatch(word) and not _is_secret_option(before):
            shown.append(word)
        elif assigned and not _is_secret_option(before):
            shown.append(f"{assigned[1]}={_value(assigned[1], assigned[2], has_script)}")
        elif before in ("-c", "-ec", "-lc") and shown[-2:][0].endswith("sh"):
            shown.append(" ".join(short_command(_words(word))))
        elif not has_script and (
            place == 0 or _LAUNCHERS.fullmatch(name) or re.fullmatch(r"[\w.-]+\.(py|sh)", name)
        ):
            has_script = name.endswith((".py", ".sh"))
            shown.append(name)
        else:
            shown.append(_value(before, word, has_script))
            has_script |= before == "-m" and not word.startswith("torch.")
    return shown


def secret_values(words: Sequence[str]) -> Iterator[str]:
    """Those of the options whose names look secret."""
    for before, word in zip(["", *words], words, strict=False):
        assigned = _ASSIGNED.fullmatch(word)
        if _is_secret_option(before):
            yield word
        elif assigned and _is_secret_option(f"-{assigned[1]}"):
            yield assigned[2].strip("'\"")
        elif before in ("-c", "-ec", "-lc"):
            yield from secret_values(_words(word))


def command_of(report: Report) -> list[str]:
    return _words(report.environment.details.get(COMMAND, ""))


def _value(option: str, value: str, has_script: bool) -> str:
    is_launchers = not has_script and _LAUNCHERS_VALUES.fullmatch(option)
    return (
        value
        if is_launchers or (_PLAIN.fullmatch(value) and not _is_secret_option(f"-{option}"))
        else LEFT_OUT
    )


def _is_secret_option(word: str) -> bool:
    return (
        word.startswith("-")
        and "=" not in word
        and bool(SECRET_NAME.search(re.sub(r"\W", "_", word.upper())))
    )


def _words(command: str) -> list[str]:
    with contextlib.suppress(ValueError):
        return shlex.split(command)
    return command.split()
