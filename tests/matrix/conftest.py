import asyncio
import importlib.metadata
import sys
import textwrap

import pytest
from cells import HEALTHY, PYTEST
from harness import Tracked

from diagdist.matrix import plan, run, suite
from diagdist.matrix.expectations import Expectations
from diagdist.matrix.log import Log

OWN = (
    "{}.{}".format(*sys.version_info),
    next((each.version for each in importlib.metadata.distributions(name="torch")), "0"),
)


@pytest.fixture
def cell(tmp_path, monkeypatch):
    """Run a cell's tests, given the text of test_it.py and some lines of its matrix."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_WORKSPACE", raising=False)

    def cell(tests, matrix="", command=PYTEST, torch="2.9.0", doctor=HEALTHY, own=None, variables=None):
        (tmp_path / "test_it.py").write_text(textwrap.dedent(tests).lstrip())
        (tmp_path / "matrix.yaml").write_text(f"os: ubuntu-24.04\npython: 3.12\ntorch: {torch}\n{matrix}")
        planned = plan.load(tmp_path / "matrix.yaml")
        planned.test = planned.test or [command]
        expectations, tracked = Expectations(planned, planned.cells[0], torch), Tracked(variables)
        outcome = asyncio.run(suite.run(planned, doctor, tracked.variables, expectations, Log()))
        tracked.assert_clean(files=False)
        return run.judged(doctor, outcome, planned, expectations, own or OWN)

    return cell
