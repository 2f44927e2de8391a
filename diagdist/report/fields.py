"""A finding as labelled fields. The terminal, Markdown and HTML all show these, so they cannot disagree."""

import textwrap
import time
from collections.abc import Iterator, Sequence

from diagdist.model import stacks
from diagdist.model.report import Excerpt, Fix, RankState, Report, Result
from diagdist.report import boundary, grid, shells
from diagdist.report.blocks import Calls, Field, Paragraph, Verbatim, link, paragraph, prose, quote
from diagdist.report.findings import Finding, Step, log_line, place, seen_text, telling_evidence, who
from diagdist.report.sanitize import one_line
from diagdist.report.wording import abbreviate, counted

_STATES_OF_A_CHECK, _STATES_OF_A_JOB = 4, 6
_FRAMES_OF_A_CHECK, _FRAMES_OF_A_JOB = 3, 6
_OUTPUT_LINES = 6
_YEAR_2000 = 946_684_800  # an earlier time only gives an order
_QUOTED_DETAILS = (
    ("Chain", "first exception"),
    ("Chain", "last exception"),
    ("NCCL", "last warning"),
    ("NCCL", "last error"),
    ("Memory", "GPU memory"),
)


def of_finding(finding: Finding, best: Sequence[Fix], system: str) -> list[Field]:
    """`best` are the report's best fixes, and `system` is the one on which they would be applied."""
    fields = _of_job(finding) if finding.root.is_about_a_job else _of_check(finding, best, system)
    return [field for field in fields if field.parts]


def of_group(group: grid.Group, report: Report) -> list[Field]:
    """The fields of one problem across the cells of a grid."""
    root = group.finding.root
    fields = [
        Field("Where", [prose(boundary.describe(group, report), "strong")]),
        Field("Cells", [quote(group.cells_text)]),
        Field("Seen", [quote(seen_text(root))]),
    ]
    if root.family == "matrix":
        fields += [_calls(root), Field("Stacks", _stacks(root))]
    if group.accepts_any_error:
        fields.append(Field("Accepted", [prose("Its rule accepts any error. Name this one with `error:`.")]))
    if group.broken_tests:
        fields.append(Field("Also hit", [quote(abbreviate(group.broken_tests))]))
    if step := next((step for step in group.finding.steps if step.works), None):
        fields.append(Field("Fix", [prose(_step_text(step, f"in {group.cell_ids[0]}"))]))
    fields.append(Field("Bisect", list(map(Verbatim, boundary.bisect_commands(group, report)))))
    fields.append(Field("Reduce", list(map(Verbatim, boundary.reduce_commands(group)))))
    return [field for field in fields if field.parts]


def of_search(result: Result) -> list[Field]:
    """What `bisect` found, and how."""
    details = result.details
    fields = [
        Field(name.capitalize(), [quote(details[name])])
        for name in ("tested", "tried", "skipped")
        if name in details
    ]
    if "changes" in details:
        fields.append(Field("Changes", [paragraph(link(details["changes"]))]))
    if "reproduce" in details:
        fields.append(Field("Repro", [prose("In a new environment:"), Verbatim(details["reproduce"])]))
    return fields


def _of_check(finding: Finding, best: Sequence[Fix], system: str) -> Iterator[Field]:
    root = finding.root
    yield Field("Seen", [quote(seen_text(root))])
    if root.variables:
        settings = " ".join(f"{name}={value}" for name, value in root.variables.items())
        yield Field("Setting", [quote(settings, "strong")])
    yield _why(finding)
    yield from _evidence(finding)
    if finding.also_hit:
        yield Field("Also hit", [quote(", ".join(finding.also_hit))])
    if finding.blocked:
        names = abbreviate([result.id for result in finding.blocked], 3)
        text = f"{counted(len(finding.blocked), 'check')} ({names}); run the doctor again after the fix"
        yield Field("Blocked", [prose(text)])
    for step in finding.steps:
        yield _tried_fix(step, step.fix in best, shells.of(system))
    if (result := finding.reproduced_by) and result.reproducer and result.reproducer.reproduced is not None:
        how = "fails in the same way" if result.reproducer.reproduced else "did not fail in the same way"
        yield Field("Repro", [prose(f"repro/{result.id}.py was run, and {how}")])
    if not finding.cause and root.family != "matrix":
        whom = "diagdist" if root.status == "error" else "PyTorch, or to whoever runs this machine"
        yield Field("Next", [prose(f"Report it to {whom}: `--out DIR` writes a report.zip to attach.")])
    yield _more(finding)


def _of_job(finding: Finding) -> Iterator[Field]:
    """Who, where and what to do come first. The evidence follows."""
    root = finding.root
    if ranks := who(root):
        yield Field("Who", [quote(ranks, "strong")])
    yield Field("Where", _where(root))
    if not root.sentences:  # it is an error's own message, without which the advice makes no sense
        yield Field("Seen", [quote(root.summary)])
    yield Field("Launch", [quote(root.details["launch"])] if "launch" in root.details else [])
    for label, name in _QUOTED_DETAILS:
        yield Field(label, [quote(f"{name}: {root.details[name]}")] if name in root.details else [])
    yield Field("Next", [prose(step.fix.text) for step in finding.steps[:1]])
    yield Field("When", _when(root))
    yield Field("Seen", [quote(f"{text[:1].upper()}{text[1:]}.") for text in root.sentences if text != "..."])
    yield _calls(root)
    yield Field("Stacks", _stacks(root))
    yield _why(finding)
    if finding.blocked:
        others = [prose(f"- {other.cause}: {other.summary}") for other in finding.blocked]
        yield Field("Or", [prose("The evidence does not decide. It could be:"), *others])
    for step in finding.steps[1:]:
        yield Field("Also try", [prose(step.fix.text)])
    if any(step.fix.is_setting for step in finding.steps):
        advice = f"`diagdist run --fix {root.cause} -- COMMAND` applies the first setting above."
        yield Field("", [prose(advice)])
    yield _more(finding)
    for label, is_unrelated in (("Followed", False), ("Also", True)):
        later = [other for other in finding.broke if other.may_be_unrelated == is_unrelated]
        yield Field(label, [quote(_follower_text(other, root), "faint") for other in later])


def _where(result: Result) -> list[Paragraph | Verbatim]:
    """The line of code at fault, and the line of the log that shows it."""
    parts: list[Paragraph | Verbatim] = []
    if site := result.site:
        parts.append(quote(stacks.describe(site), "strong"))
        excerpt = result.context or Excerpt(site.line, (site.code,) if site.code else ())
        width = len(str(excerpt.first_line + len(excerpt.lines)))
        lines = []
        for number, code in enumerate(excerpt.lines, excerpt.first_line):
            mark = ">" if number == site.line else " "
            lines.append(f"{mark} {number:>{width}}  {code}".rstrip())
        if lines:
            parts.append(Verbatim("\n".join(lines)))
    if line := log_line(result):
        parts.append(quote(f"{line} shows it" if site else line))
    return parts


def _when(result: Result) -> list[Paragraph]:
    """In UTC, since a report is the same wherever it is shown."""
    if not (result.at and _YEAR_2000 < result.at < 10 * _YEAR_2000):
        return [prose(f"after a wait of {result.hung_after:.0f} s")] if result.hung_after else []
    moment = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(result.at))
    if result.hung_after:
        return [prose(f"{moment}, when the wait began. It had lasted {result.hung_after:.0f} s.")]
    return [prose(moment)]


def _calls(result: Result) -> Field:
    return Field("Calls", [Calls(result.timelines, result.first_difference)] if result.timelines else [])


def _why(finding: Finding) -> Field:
    explanation = finding.cause.explanation if finding.cause else ""
    return Field("Why", [prose(explanation)] if explanation else [])


def _more(finding: Finding) -> Field:
    return Field(
        "More", [paragraph(link(finding.cause.link))] if finding.cause and finding.cause.link else []
    )


def _follower_text(other: Result, root: Result) -> str:
    where = place(other, beside=root)
    gist = f"{textwrap.shorten(one_line(other.summary), 80, placeholder=' ...')} [{other.cause}]"
    return f"{where}: {gist}" if where else gist


def _stacks(result: Result) -> list[Paragraph | Verbatim]:
    parts: list[Paragraph | Verbatim] = []
    for names, state in telling_evidence(result)[:_STATES_OF_A_JOB]:
        parts.append(quote(f"{names}: {state.stage}" if state.stage else f"{names}:"))
        parts += _frames(stacks.telling_frames(state.frames, _FRAMES_OF_A_JOB))
    return parts


def _frames(stack: stacks.Stack) -> list[Paragraph | Verbatim]:
    return [Verbatim("\n".join(map(stacks.describe, stack)))] if stack else []


def _evidence(finding: Finding) -> Iterator[Field]:
    result = finding.witness
    if result.family == "host" and finding.cause:
        return  # no torch ran, and the summary has said it all
    states = _worth_showing(telling_evidence(result))
    parts: list[Paragraph | Verbatim] = []
    for names, state in states[:_STATES_OF_A_CHECK]:
        text = (
            f"{names}, {state.stage}" if result is finding.root else f"{names} of {result.id}, {state.stage}"
        )
        is_in_summary = result is finding.root and not parts
        if state.error and not is_in_summary:
            text += f": {one_line(state.error, 240)}"
        parts += [quote(text), *_frames(state.frames[:_FRAMES_OF_A_CHECK])]
    yield Field("Evidence", parts)
    if not finding.cause and not any(state.error for _, state in states):
        lines = [line for line in result.log.splitlines() if line.strip()][-_OUTPUT_LINES:]
        yield Field("Output", [quote(one_line(line, 200), "faint") for line in lines])


def _worth_showing(states: list[tuple[str, RankState]]) -> list[tuple[str, RankState]]:
    ranks = [(names, state) for names, state in states if state.rank is not None]
    is_anyone_stuck = any(state.stack and not state.error for _, state in ranks)
    if states and states[0][1].error and not is_anyone_stuck:
        return states[:1]  # the others only noticed that it was gone
    return ranks or states


def _tried_fix(step: Step, is_best: bool, user_shells: Sequence[shells.Shell]) -> Field:
    parts: list[Paragraph | Verbatim] = [
        prose(_step_text(step, f"on {step.host}" if step.host else "here"), "strong" if is_best else "none")
    ]
    if step.did_not_help and not step.works:
        return Field("No help", parts)
    if step.fix.hook:
        parts.append(prose(shells.HOOK_ADVICE))
    if step.fix.is_setting:
        parts += [Verbatim(shells.to_paste(step.fix, shell), shell=shell) for shell in user_shells]
    if is_best:
        return Field("Fix", parts)
    return Field("Works" if step.works else "Next", parts)


def _step_text(step: Step, where: str) -> str:
    trials = []
    if step.helped:
        trials.append(f"verified {where} for {', '.join(step.helped)}")
    if step.did_not_help:
        trials.append(f"tried, and did not help {', '.join(step.did_not_help)}")
    return f"{step.fix.text.removesuffix('.')} ({'; '.join(trials) or 'not tried'})"
