"""The report for a terminal: one line for each area, then each problem with its next step."""

import re
import textwrap
from collections.abc import Iterator, Sequence

from rich.text import Text

from diagdist.report import shells
from diagdist.report.findings import (
    Finding,
    Step,
    best_fixes,
    findings,
    headline,
    system_line,
    tally,
    telling_evidence,
)
from diagdist.report.model import WORST_FIRST, Evidence, Report, Result, Status
from diagdist.report.plain import counted, one_line, plain

LABELS: dict[Status, tuple[str, str]] = {
    "pass": ("ok", "green"),
    "warn": ("WARN", "bold yellow"),
    "fail": ("FAIL", "bold red"),
    "skip": ("skip", "dim"),
    "error": ("ERROR", "bold magenta"),
}
FRAMES_SHOWN = 3
LOG_LINES_SHOWN = 6
_FRAME = re.compile(r'File "(.+)", line (\d+),? in (.+)')


def render(report: Report, width: int = 100) -> list[Text]:
    """Styled lines. They hold no markup, so nothing in a log can act as any."""
    page = _Page(width)
    page.prose(system_line(report), style="bold")
    page.blank()
    families: dict[str, list[Result]] = {}
    for result in report.results:
        families.setdefault(result.family, []).append(result)
    for family, results in families.items():
        _area(page, family, results)
    for finding in findings(report):
        page.blank()
        _finding(page, finding, report)
    page.blank()
    page.prose(f"{headline(report)}: {tally(report)} in {report.seconds:.1f} s.", style="bold")
    return page.lines


class _Page:
    def __init__(self, width: int) -> None:
        self.lines: list[Text] = []
        self._width = max(width, 60)

    def blank(self) -> None:
        self.lines.append(Text())

    def prose(self, text: str, lead: Text | None = None, style: str = "") -> None:
        """Wrapped text, hanging under the end of `lead`."""
        lead = lead or Text()
        room = max(self._width - len(lead), 30)
        for line in textwrap.wrap(one_line(text, 1200), room, break_long_words=False, break_on_hyphens=False):
            self.lines.append(Text.assemble(lead, (line, style)))
            lead = Text(" " * len(lead))

    def verbatim(self, text: str, indent: int, style: str = "") -> None:
        """Never wrapped, so that it can be pasted."""
        self.lines.extend(Text(" " * indent + line, style) for line in plain(text).splitlines())


def _label(status: Status, then: str = "") -> Text:
    word, style = LABELS[status]
    return Text.assemble((f"{word:<6}", style), plain(then))


def _field(name: str) -> Text:
    return Text.assemble("      ", (f"{name:<9}", "bold"))


def _area(page: _Page, family: str, results: Sequence[Result]) -> None:
    worst = min((result.status for result in results), key=WORST_FIRST.index)
    groups: dict[str, list[str]] = {}
    for result in sorted(results, key=lambda result: WORST_FIRST.index(result.status)):
        heading = {"pass": "passed", "fail": "failed", "warn": "warned", "error": "broke", "skip": "blocked"}[
            result.status
        ]
        if result.status != "skip" or result.due_to:
            groups.setdefault(heading, []).append(result.id.partition(".")[2])
    if worst == "pass" and "blocked" in groups:
        worst = "skip"  # an area that was cut short is not "ok"
    parts = [_names(heading, names, alone=len(groups) == 1) for heading, names in groups.items()]
    reasons: dict[str, list[str]] = {}
    for result in results:
        if result.status == "skip" and not result.due_to:
            reasons.setdefault(result.summary, []).append(result.id.partition(".")[2])
    notes = [
        why if why.startswith(f"{', '.join(names)} ") else f"{', '.join(names)} ({why})"
        for why, names in reasons.items()
    ]
    if notes:
        notes = ["not run: " + "; ".join(notes)] if groups or len(notes) > 1 else list(reasons)
    lead = _label(worst, f"{family:<13}")
    for number, line in enumerate(filter(None, ["; ".join(parts), *notes, *_tables(results)])):
        page.prose(line, Text(" " * len(lead)) if number else lead, "dim" if number or not parts else "")


def _names(heading: str, names: list[str], alone: bool) -> str:
    if heading == "passed" and alone:
        return ", ".join(names)
    return f"{len(names)} {heading}" if heading in ("passed", "blocked") else f"{', '.join(names)} {heading}"


def _tables(results: Sequence[Result]) -> Iterator[str]:
    for result in results:
        if result.details and set(result.details.values()) <= {"yes", "no"}:
            for answer, heading in (("yes", "supported"), ("no", "not supported")):
                if names := [name for name, value in result.details.items() if value == answer]:
                    yield f"{heading}: {', '.join(names)}"


def _finding(page: _Page, finding: Finding, report: Report) -> None:
    root = finding.root
    page.prose(finding.title + (f" [{root.cause}]" if root.cause else ""), _label(root.status), "bold")
    page.prose(f"{root.id}: {root.summary}", _field("Seen"))
    if unnamed := [f"{name}={value}" for name, value in root.variables.items() if name not in root.summary]:
        page.prose(" ".join(unnamed), _field("Setting"), "bold")
    if finding.cause and finding.cause.explanation:
        page.prose(finding.cause.explanation, _field("Why"))
    _evidence(page, finding)
    if finding.broke:
        page.prose(", ".join(result.id for result in finding.broke), _field("Also hit"))
    if finding.blocked:
        page.prose(
            f"{counted(len(finding.blocked), 'check')}; run the doctor again after the fix", _field("Blocked")
        )
    best = best_fixes(report)
    for step in finding.steps:
        _step(page, step, step.fix in best, shells.of(report.environment.os))
    if (result := finding.reproduced_by) and result.reproducer and result.reproducer.reproduced is not None:
        how = "fails in the same way" if result.reproducer.reproduced else "did not fail in the same way"
        page.prose(f"repro/{result.id}.py was run, and {how}", _field("Repro"))
    if not finding.cause:
        whom = "diagdist" if root.status == "error" else "PyTorch, or to whoever runs this machine"
        page.prose(f"Report it to {whom}: `--out DIR` writes a report.zip to attach.", _field("Next"))
    elif finding.cause.link:
        page.prose(finding.cause.link, _field("More"))


def _evidence(page: _Page, finding: Finding) -> None:
    result = finding.witness
    states = telling_evidence(result)
    if result.family == "host" and finding.cause:
        return  # no torch ran, and the summary has said it all
    if (
        states
        and states[0][1].error
        and not any(item.stack and not item.error for _, item in states[1:] if item.rank is not None)
    ):
        states = states[:1]  # the others only noticed that it was gone
    elif any(item.rank is not None for _, item in states):
        states = [(who, item) for who, item in states if item.rank is not None]
    for number, (who, item) in enumerate(states[:4]):
        where = f"{who}{'' if result is finding.root else f' of {result.id}'}, {item.stage}"
        said = one_line(item.error).removeprefix("AssertionError: ") in finding.root.summary
        error = "" if said else f": {one_line(item.error, 240)}"
        page.prose(where + error, _field("" if number else "Evidence"))
        page.verbatim("\n".join(_innermost_frames(item)), 17, "dim")
    if not finding.cause and not any(item.error for _, item in states):
        last = [one_line(line, 200) for line in result.log.splitlines() if line.strip()][-LOG_LINES_SHOWN:]
        for number, line in enumerate(last):
            page.prose(line, _field("" if number else "Output"), "dim")


def _innermost_frames(item: Evidence) -> list[str]:
    # A traceback ends with the innermost frame; a dump begins with it, and lists the main thread last.
    main_thread = item.stack.rpartition("most recent call first")[2]
    frames = _FRAME.findall(main_thread)[:: -1 if item.error else 1][:FRAMES_SHOWN]
    return [f"{re.sub(r'^.*-packages.', '', file)}:{line} in {function}" for file, line, function in frames]


def _step(page: _Page, step: Step, is_best: bool, user_shells: Sequence[shells.Shell]) -> None:
    label = "Fix" if is_best else "Works" if step.works else "No help" if step.did_not_help else "Next"
    page.prose(
        f"{step.fix.text.removesuffix('.')} ({step.outcome})", _field(label), "bold" if is_best else ""
    )
    if step.fix.is_setting and label != "No help":
        if step.fix.hook:
            page.prose(shells.HOOK_ADVICE, _field(""))
        for shell in user_shells:
            name = f"{shell.name + ':':<12}" if len(user_shells) > 1 else ""
            page.verbatim(name + shells.to_paste(step.fix, shell), 17, "cyan")
