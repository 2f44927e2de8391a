"""`nox -s distributed` in another project, with an index on loopback. Its torch is empty; the lab's are real."""

import os
import socket
import sys

import pytest
from harness import execute, posix_only
from servers import add_wheel, serving_folder

from diagdist.matrix import plan, rules, sources, values
from diagdist.matrix.run import judged
from diagdist.report import grid, loading
from diagdist.report.model import Environment, Report, Result

PYTHON = "{}.{}".format(*sys.version_info)
OS = {"linux-aarch64": "ubuntu-24.04-arm", "macos-arm64": "macos-15", "macos-x86_64": "macos-15-intel"}.get(
    values.this_platform(), "ubuntu-24.04"
)
pytestmark = posix_only


@pytest.fixture
def nox(tmp_path):
    (tmp_path / "noxfile.py").write_text("from diagdist.matrix import add_nox_sessions\nadd_nox_sessions()\n")
    for name in ("numpy", "packaging", "psutil", "pyyaml", "rich", "mine"):
        add_wheel(tmp_path / "index", name, "99.0")
    add_wheel(tmp_path / "index", "torch", "3.0.1+cpu")
    with serving_folder(tmp_path / "index") as url:

        def nox(matrix, *arguments, source=url):
            (tmp_path / "matrix.yaml").write_text(matrix)
            variables = {
                sources.VARIABLE: source,
                "PIP_INDEX_URL": url,
                "PIP_CONFIG_FILE": os.devnull,
                "PIP_FIND_LINKS": "",
            }
            return execute(
                sys.executable,
                "-m",
                "nox",
                "-s",
                *(arguments or ["distributed"]),
                cwd=tmp_path,
                variables=variables,
            )

        yield nox


def states(folder):
    return {
        grid.torch_of(cell): grid.state(cell) for cell in loading.load([folder / "diagdist-reports"]).cells
    }


def test_cells_install_once_run_the_tests_and_meet_their_expectations(nox, tmp_path):
    test = "python -c 'import diagdist, mine, torch; print(\"::error::from a test\")'"
    matrix = (
        f"os: {OS}\npython: {PYTHON}\ntorch: [3.1.0, 3.0]\nexpect: {{cause: torch-shadowed}}\n"
        f"install: mine\ntest: |\n  {test}\n"
    )
    first = nox(matrix)
    assert (first.code, states(tmp_path)) == (1, {"3.1.0": "NOT RUN", "3.0.1": "expected"}), first.out
    assert sources.VARIABLE in first.out
    assert "\n: :error::from a test" in first.out
    second = nox(matrix.replace("3.1.0, ", ""), f"{OS}-py{PYTHON}-torch3.0")
    assert (second.code, "Installing" in second.out, states(tmp_path)) == (0, False, {"3.0.1": "expected"})
    third = nox(matrix.replace("3.1.0, ", "").replace(test, "exit 3"))
    assert (third.code, states(tmp_path)) == (1, {"3.0.1": "FAIL"})


def test_an_unreachable_source_gives_one_message(nox):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        run = nox(
            f"os: {OS}\npython: {PYTHON}\ntorch: [3.0, 3.1]",
            source=f"http://me:hunter22@127.0.0.1:{closed.getsockname()[1]}",
        )
    assert (run.code, (run.out + run.err).count(sources.VARIABLE), "hunter22" in run.out + run.err) == (
        1,
        1,
        False,
    )


@pytest.mark.parametrize(
    ("matrix", "words"),
    [("os: windows-latest\npython: 3.12\ntorch: latest", "no cell ran"), ("oss: x", "line 1: unknown key")],
)
def test_a_run_without_a_cell_is_red(nox, matrix, words):
    run = nox(matrix)
    assert (run.code, words in run.err, "Traceback" in run.err) == (1, True, False)


def test_the_default_source_is_the_cpu_index_except_for_gpus():
    cell = plan.Cell(OS, "3.12", "nightly")
    assert [sources.chosen(c, {}) for c in (cell, plan.Cell(OS, "3.12", "latest", gpus=1))] == [
        sources.NIGHTLY_INDEX,
        "pypi",
    ]


@pytest.mark.parametrize(
    ("results", "state"),
    [
        ([Result("a.b", "fail", "", "port-in-use")], "expected"),
        ([Result("a.b", "fail", "", "port-in-use"), Result("a.c", "fail", "")], "FAIL"),
        ([Result("a.b", "error", "", "port-in-use")], "FAIL"),
        ([Result("a.b", "pass", "")], "fixed"),
        ([Result("a.b", "pass", ""), Result("a.c", "skip", "", due_to="a.d")], "ok"),
        ([Result("a.b", "skip", "")], "NOT RUN"),
    ],
)
def test_expectations(results, state):
    matrix = plan.Plan(expect=[rules.Rule("", {"torch": (">=2.4",)}, cause="port-in-use")])
    report = Report(1, Environment("", "", None), tuple(results))
    assert (
        grid.state(judged(report, plan.Cell(OS, "3.12", "nightly"), matrix, "2.17.0.dev20261201+cpu"))
        == state
    )
