"""The report as JSON."""

import dataclasses
import json

from diagdist.report.model import Report


def render(report: Report) -> str:
    return json.dumps(dataclasses.asdict(report), indent=2) + "\n"
