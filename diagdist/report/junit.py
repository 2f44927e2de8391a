"""The report as JUnit XML. A warning is a passing test with output."""

from dataclasses import replace
from xml.etree import ElementTree

from diagdist.model.report import Report, Result
from diagdist.report import grid
from diagdist.report.findings import evidence_text
from diagdist.report.sanitize import one_line, plain

_TAGS = {"fail": "failure", "error": "error", "skip": "skipped"}
_COUNTS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def render(report: Report) -> str:
    root = ElementTree.Element("testsuites", name="diagdist")
    root.extend(map(_suite, map(_red_if_not_run, report.cells) if report.cells else [report]))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def _red_if_not_run(cell: Report) -> Report:
    is_untested = grid.state(cell) == "NOT RUN" and not cell.count("fail")
    return (
        replace(
            cell,
            results=(*cell.results, Result(id="matrix.cell", status="fail", summary="nothing was tested")),
        )
        if is_untested
        else cell
    )


def _suite(report: Report) -> ElementTree.Element:
    name, expected = (report.cell.id, report.cell.expected) if report.cell else (report.command, ())
    seconds, results = (
        report.seconds,
        [
            replace(r, status="skip", summary=f"expected failure: {r.summary}") if r.id in expected else r
            for r in report.results
        ],
    )
    suite = ElementTree.Element(
        "testsuite", name=one_line(name), tests=str(len(results)), time=f"{seconds:.2f}"
    )
    for result in results:
        names = {"classname": one_line(f"{name}.{result.family}"), "name": one_line(result.name)}
        case = ElementTree.SubElement(suite, "testcase", names, time=f"{result.seconds:.2f}")
        fixes = [f"Fix ({_tried(fix.verified)}): {fix.text}" for fix in result.fixes]
        story = plain(
            "\n".join([f"{result.status}: {result.summary}", *fixes, evidence_text(result)]).strip()
        )
        if tag := _TAGS.get(result.status):
            kind = {"type": one_line(result.cause)} if result.cause else {}
            ElementTree.SubElement(case, tag, kind, message=one_line(result.summary)).text = story
        else:
            ElementTree.SubElement(case, "system-out").text = story
    for attribute, tag in _COUNTS.items():
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    return suite


def _tried(verified: bool | None) -> str:
    return {True: "verified", False: "did not help", None: "not tried"}[verified]
