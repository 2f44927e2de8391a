"""Real cells, and a project's own tests, through the two-line noxfile."""

import os
import shutil
import sys

from environments import CHECKOUT, LAB, programs
from harness import execute

from diagdist.report import grid, loading

CELLS = """
include:
  - {os: ubuntu-24.04, python: 3.9, torch: 1.9.0, source: pypi}
  - {os: ubuntu-24.04, python: 3.11, torch: 2.3.1, source: conda}
  - {os: ubuntu-24.04, python: 3.12, torch: 2.4.1, source: conda}
  - {os: ubuntu-24.04, python: 3.11, torch: 2.13, source: pypi}
expect: {torch: 1.9.0, cause: tcp-init-agent-port}
"""


def distributed(folder, *cells):
    path = os.pathsep.join(
        str(programs(f"python-{version}", f"python={version}")) for version in ("3.9", "3.11")
    )
    variables = {"PATH": f"{path}:{os.environ['PATH']}", "DIAGDIST_TORCH_SOURCE": "pypi"}
    run = execute(
        sys.executable,
        "-m",
        "nox",
        "-s",
        "distributed",
        "--",
        *cells,
        cwd=folder,
        variables=variables,
        patience=3600,
    )
    print(run.out, run.err)
    return run


def test_four_cells_agree_with_the_measurements():
    folder = LAB / "matrix"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "noxfile.py").write_text("from diagdist.matrix import add_nox_sessions\nadd_nox_sessions()\n")
    (folder / "matrix.yaml").write_text(CELLS)
    assert distributed(folder).code == 0
    cells = loading.load([folder / "diagdist-reports"]).cells
    found = {
        grid.torch_of(cell): {result.id for result in cell.results if result.is_problem} for cell in cells
    }
    assert found == {
        "1.9.0": {"launch.tcp-agent-port", "launch.restart-static", "signals.sigterm"},
        "2.3.1": {"launch.tcp-other-port", "launch.restart-c10d"},
        "2.4.1": {"launch.tcp-other-port"},
        "2.13.0": {"launch.tcp-other-port", "launch.restart-static", "launch.restart-c10d"},
    }
    assert "Installing" not in distributed(folder, "ubuntu-24.04-py3.12-torch2.4.1").out


def test_the_example_project_runs_its_own_tests(tmp_path):
    shutil.copytree(CHECKOUT / "example", tmp_path / "project")
    run = distributed(tmp_path / "project", "ubuntu-24.04-py3.11-torch2.13.0")
    assert (run.code, " passed" in run.out) == (0, True)
