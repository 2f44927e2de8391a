"""The exchange and the merged report, for 250 simulated nodes against 25."""

import asyncio
import sys
from pathlib import Path

from timing import compare, report

from diagdist.report import json_format, terminal

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
from simulated_nodes import simulate


def measure(folder):
    def exchange(count):
        return asyncio.run(simulate(count, {"torch": "2.4.1", "bandwidth": 1e6}))

    small, large = exchange(25), exchange(250)
    yield compare(
        "exchange of 250 nodes / 25 nodes", lambda: exchange(250), lambda: exchange(25), 7, at_most=15
    )
    yield report(
        "report size of 250 nodes / 25 nodes",
        len(json_format.render(large)) / len(json_format.render(small)),
        at_most=10,
    )
    yield report("lines on the screen for 250 nodes", len(terminal.render(large)), at_most=40)
