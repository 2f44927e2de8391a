"""The two lines around a printed report, by which `explain` knows it when it turns up in a log."""

import json
import re
from dataclasses import asdict, dataclass

from diagdist.model.report import Report
from diagdist.report import json_format
from diagdist.report.findings import findings
from diagdist.report.sanitize import one_line

BEGIN = "--- diagdist report"
END = "--- end of diagdist report"
WAIT_ENDED = "that wait has ended"  # `run` takes its last report back with these words
_MAX_CULPRITS = 32
_SUMMARY_CHARACTERS = 200
_END_LINE = re.compile(rf"{END}(?:: (\{{.{{0,2000}}\}}))?")


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """A report's first failure."""

    command: str
    cause: str
    culprits: tuple[int, ...] = ()
    host: str | None = None
    action: str | None = None
    seen: str = ""


def verdict_of(report: Report, with_summary: bool = True) -> Verdict | None:
    failures = (found.root for found in findings(report) if found.root.status == "fail")
    root = next((result for result in failures if result.cause), None)
    if root is None or root.cause is None:
        return None
    return Verdict(
        command=report.command,
        cause=root.cause,
        culprits=root.culprits[:_MAX_CULPRITS],
        host=root.host,
        action=root.action,
        seen=one_line(root.summary, _SUMMARY_CHARACTERS) if with_summary else "",
    )


def end_line(report: Report, with_summary: bool) -> str:
    verdict = verdict_of(report, with_summary)
    if verdict is None:
        return END
    return f"{END}: {json.dumps({name: value for name, value in asdict(verdict).items() if value})}"


def read_verdict(line: str) -> Verdict | None:
    """What an end line holds. A line that was cut or changed holds nothing."""
    found = _END_LINE.search(line)
    if not found or not found[1]:
        return None
    try:
        verdict: Verdict = json_format.build(Verdict, json.loads(found[1]), "the verdict")
    except (ValueError, RecursionError):
        return None
    return verdict
