"""The tests of a cell, run in this environment."""

from diagdist.model.report import Environment, Report, Result
from diagdist.report import grid, terminal

PYTEST = "python -m pytest -p no:cacheprovider"
HEALTHY = Report(
    schema=1,
    environment=Environment("Linux", "3.12.0", None),
    results=(Result(id="store.tcp", status="pass", summary=""),),
)


def failures(report):
    return {result.test: result for result in report.results if result.test}


def shown(*reports):
    return " ".join(" ".join(line.plain for line in terminal.render(grid.merge(reports))).split())
