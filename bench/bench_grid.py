"""Merging 256 cells against merging 25, without the start-up time that would flatter the ratio."""

from dataclasses import replace
from pathlib import Path

from timing import compare

from diagdist.model.report import Cell
from diagdist.report import bundle, loading, markdown
from diagdist.report.redaction import redact

SAVED = Path(__file__).parents[1] / "tests/data/report-schema-1.json"


def measure(folder):
    report = loading.read(SAVED)

    def merging(count):
        for number in range(count):
            torch = f"2.{number // 4}.0"
            cell = Cell(f"cell-{number}", "windows-latest", f"3.1{number % 4}", torch)
            bundle.write(
                folder / f"{count}/{cell.id}",
                replace(report, cell=cell, environment=replace(report.environment, torch=torch)),
                {},
            )
        return lambda: markdown.render(redact(loading.load([folder / str(count)])))

    yield compare("merging 256 cells / 25 cells", merging(256), merging(25), 5, at_most=15)
