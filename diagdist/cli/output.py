"""Writing to the terminal: the chosen format to stdout, progress to stderr."""

import argparse
import contextlib
import dataclasses
import importlib
import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from rich.console import Console
from rich.live import Live
from rich.text import Text

from diagdist.model.overview import Overview
from diagdist.model.report import Report, Result
from diagdist.report import overview, shells, terminal
from diagdist.report.findings import best_fixes
from diagdist.report.sanitize import escape_workflow_commands, for_log, one_line
from diagdist.report.terminal import label as status_label
from diagdist.report.wording import redaction_notice

if TYPE_CHECKING:
    from diagdist.probes.check import Check

PIPE_WIDTH, MAX_WIDTH = 100, 120
_SHOWN_EARLY = 5
# Imported on demand, to keep the start quick.
_RENDERERS = {
    "json": "diagdist.report.json_format",
    "junit": "diagdist.report.junit",
    "markdown": "diagdist.report.markdown",
    "html": "diagdist.report.html",
}


def _console(stream: TextIO) -> Console:
    # rich's own NO_COLOR keeps bold and dim, which are escape codes too.
    colors = None if os.environ.get("NO_COLOR") else "auto"
    return Console(file=stream, color_system=colors, soft_wrap=True, highlight=False)  # type: ignore[arg-type]


def _print_lines(lines: Iterable[Text], stream: TextIO | None = None) -> None:
    console = _console(stream or sys.stdout)
    if console.is_terminal:
        console.print(Text("\n").join(lines))
    else:
        with contextlib.suppress(BrokenPipeError):
            text = "".join(f"{escape_workflow_commands(line.plain)}\n" for line in lines)
            print(text, end="", file=stream, flush=True)


def write(document: str) -> None:
    """As UTF-8, whatever the code page: the document says so, or is pasted where that is expected."""
    if os.environ.get("GITHUB_ACTIONS"):
        document = escape_workflow_commands(document)
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.flush()
        sys.stdout.buffer.write(document.encode())
        sys.stdout.flush()


def note(message: str) -> None:
    if sys.stderr:
        with contextlib.suppress(OSError):
            print(for_log(message), file=sys.stderr)


def shareable(report: Report, arguments: argparse.Namespace) -> Report:
    from diagdist.report.redaction import redact

    return report if arguments.no_redact else redact(report, with_output=arguments.with_output)


def _for_terminal(report: Report, arguments: argparse.Namespace) -> Report:
    from diagdist.report.redaction import without_secrets

    return report if arguments.no_redact else without_secrets(report)


def prepare(folder: Path | None) -> None:
    if folder:
        from diagdist.report import bundle

        bundle.prepare(folder)


def save(
    report: Report,
    arguments: argparse.Namespace,
    is_quiet: bool = False,
    own: Mapping[str, str] | None = None,
) -> None:
    """Write the bundle, if --out asked for one, and say what to do with it. `own` are files to keep out of the zip."""
    if not (folder := arguments.out):
        return
    from diagdist.fixes.applying import folder_contents
    from diagdist.report import bundle

    fixes = folder_contents(best_fixes(report), folder / "fixes")
    bundle.write(folder, shared := shareable(report, arguments), fixes, report, own)
    if is_quiet:
        return
    note(f"\nPaste {folder / 'report.md'} into an issue, or attach {folder / 'report.zip'}.")
    note(redaction_notice(shared.redactions))
    for shell in shells.of(report.environment.os) if fixes else ():
        note(
            f"To apply the verified fixes in {shell.name}: {shell.load(str(folder.absolute() / 'fixes' / shell.script))}"
        )


def show(report: Report, arguments: argparse.Namespace) -> None:
    if arguments.format == "text":
        report = _for_terminal(report, arguments)
        if sys.stdout.isatty():
            _print_lines(terminal.render(report, min(Console().width, MAX_WIDTH)))
        else:
            _print_lines(terminal.marked(report, terminal.render(report, PIPE_WIDTH)))
    else:
        write(importlib.import_module(_RENDERERS[arguments.format]).render(shareable(report, arguments)))


def show_beside_job(report: Report, arguments: argparse.Namespace) -> None:
    """Standard output belongs to the job."""
    report = _for_terminal(report, arguments)
    lines = [Text("diagdist run:", "bold"), *terminal.render(report, PIPE_WIDTH)]
    if sys.stderr:
        with contextlib.suppress(OSError):
            _print_lines([Text(), *terminal.marked(report, lines, is_brief=sys.stderr.isatty())], sys.stderr)


def list_checks(checks: "Sequence[Check]", format_name: str) -> None:
    if format_name == "json":
        write(json.dumps([{"id": c.id, "title": c.title, "tier": c.tier} for c in checks], indent=2) + "\n")
        return
    notes = {"default": "", "full": " (--full)", "named": " (only with --only)"}
    _print_lines(Text.assemble((f"{c.id:<25}", "bold"), c.title, (notes[c.tier], "dim")) for c in checks)


class LiveProgress(contextlib.ExitStack):
    """On a terminal's stderr, what has been found so far and what is running. Elsewhere, only the long waits."""

    def __init__(self) -> None:
        super().__init__()
        self._running: list[str] = []
        self._done, self._wait = 0, ""
        self._found: dict[str, Result] = {}
        self._live: Live | None = None
        if sys.stderr.isatty():
            live = Live(
                console=_console(sys.stderr), transient=True, auto_refresh=False, redirect_stdout=False
            )
            self._live = self.enter_context(live)

    def started(self, label: str) -> None:
        self._running.append(label)
        self._draw()

    def finished(self, label: str) -> None:
        self._running.remove(label)
        self._done += 1
        self._wait = ""
        self._draw()

    def waiting(self, why: str) -> None:
        self._wait = why
        if self._live:
            self._draw()
        else:
            note(f"diagdist: {why}")

    def found(self, problem: Result) -> None:
        self._found.setdefault(problem.cause or problem.summary, problem)
        self._draw()

    def _draw(self) -> None:
        if not self._live:
            return
        lines = [
            Text.assemble(status_label(result.status), one_line(f"{result.id}: {result.summary}"))
            for result in list(self._found.values())[:_SHOWN_EARLY]
        ]
        running = one_line(", ".join(self._running))
        lines.append(Text.assemble((f"{self._done} done", "bold"), "; ", self._wait or f"running {running}"))
        for line in lines:
            line.truncate(self._live.console.width - 1)
        with contextlib.suppress(OSError):
            self._live.update(Text("\n").join(lines), refresh=True)


class LiveOverview(contextlib.ExitStack):
    """On a terminal, each overview takes the place of the last. Elsewhere they follow one another."""

    def __init__(self, format_name: str, is_repeated: bool) -> None:
        super().__init__()
        self._format, self._live = format_name, None
        if is_repeated and format_name == "text" and sys.stdout.isatty():
            self._live = self.enter_context(Live(console=_console(sys.stdout), auto_refresh=False))

    def show(self, jobs: Sequence[Overview]) -> None:
        if self._format == "json":
            print(json.dumps([dataclasses.asdict(job) for job in jobs]), flush=True)
            return
        width = min(Console().width, MAX_WIDTH) if sys.stdout.isatty() else PIPE_WIDTH
        lines = [line for job in jobs for line in (Text(), *overview.render(job, width))][1:]
        if self._live and lines:
            self._live.update(Text("\n").join(lines), refresh=True)
        elif lines:
            _print_lines(lines)
