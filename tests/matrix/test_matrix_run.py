"""`nox -s distributed` in another project, with an index on loopback. Its torch is empty; the lab's are real."""

import shutil
import socket
import sys

import pytest
from harness import QUICK_VENV, diagdist, execute, posix_only, variant
from servers import add_indexes, add_wheel, only_from, serving_folder

from diagdist.matrix import plan, rules, sources, values
from diagdist.matrix.expectations import Expectations
from diagdist.matrix.plan import Checks
from diagdist.model.report import Environment, Report, Result
from diagdist.report import grid, loading

PYTHON = "{}.{}".format(*sys.version_info)
OS = {"linux-aarch64": "ubuntu-24.04-arm", "macos-arm64": "macos-15", "macos-x86_64": "macos-15-intel"}.get(
    values.this_platform(), "ubuntu-24.04"
)
pytestmark = posix_only


@pytest.fixture
def nox(tmp_path):
    (tmp_path / "noxfile.py").write_text("from diagdist.matrix import add_nox_sessions\nadd_nox_sessions()\n")
    add_indexes(tmp_path / "index")
    with serving_folder(tmp_path / "index") as url:

        def nox(matrix, *arguments, source=f"{url}/cpu", with_new_pip=False):
            (tmp_path / "matrix.yaml").write_text(matrix)
            variables = {sources.VARIABLE: source, **only_from(f"{url}/pypi")}
            if not with_new_pip:
                variables |= QUICK_VENV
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


@pytest.mark.torch
def test_cells_install_once_run_the_tests_and_meet_their_expectations(nox, tmp_path):
    test = "python -c 'import diagdist, mine, torch; print(\"::error::from a test\")'"
    matrix = (
        f"os: {OS}\npython: {PYTHON}\ntorch: [3.1.0, 3.0]\nexpect: {{cause: torch-shadowed}}\n"
        f"install: mine\ntest: |\n  {test}\n"
    )
    first = nox(matrix, with_new_pip=True)
    assert (first.code, states(tmp_path)) == (1, {"3.1.0": "NOT RUN", "3.0.1": "expected"}), first.out
    assert sources.VARIABLE in first.out
    assert "\n: :error::from a test" in first.out
    second = nox(matrix.replace("3.1.0, ", ""), f"{OS}-py{PYTHON}-torch3.0")
    assert (second.code, "Installing" in second.out, states(tmp_path)) == (0, False, {"3.0.1": "expected"})
    third = nox(matrix.replace("3.1.0, ", "").replace(test, "exit 3"))
    assert (third.code, states(tmp_path)) == (1, {"3.0.1": "FAIL"})


@pytest.mark.parametrize(
    ("torch", "release", "torchvision"),
    [("3.0", "3.0.1", "0.31.1"), variant("nightly", "3.1.0.dev20261201", "0.32.0.dev20261201")],
)
@pytest.mark.torch
def test_setup_env_and_a_dependency_on_torchvision(nox, torch, release, torchvision, tmp_path):
    shutil.rmtree(tmp_path / "index/cpu")
    add_indexes(tmp_path / "index", release, torchvision)
    matrix = f"""
        os: {OS}
        python: {PYTHON}
        torch: {torch}
        checks: none
        shell: bash
        env: {{GREETING: hello, EMPTY: ""}}
        setup: echo vision-user >"$GREETING.txt"
        install: -r hello.txt
        test: '[[ $GREETING == hello && ${{EMPTY-unset}} == "" ]]'
    """
    run = nox(matrix)
    [cell] = loading.load([tmp_path / "diagdist-reports"]).cells
    assert (run.code, [result.id for result in cell.results]) == (0, ["matrix.test", "matrix.ranks"]), run.out
    assert cell.environment.packages["torchvision"] == f"{torchvision}+cpu"
    broken = nox(matrix.replace("echo vision-user", "false | true"))
    assert (broken.code, states(tmp_path)) == (1, {release: "NOT RUN"})
    assert "the setup command `false | true" in broken.out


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
        ([Result(id="a.b", status="fail", summary="", cause="port-in-use")], "expected"),
        (
            [
                Result(id="a.b", status="fail", summary="", cause="port-in-use"),
                Result(id="a.c", status="fail", summary=""),
            ],
            "FAIL",
        ),
        ([Result(id="a.b", status="error", summary="", cause="port-in-use")], "FAIL"),
        ([Result(id="a.b", status="pass", summary="")], "fixed"),
        (
            [
                Result(id="a.b", status="pass", summary=""),
                Result(id="a.c", status="skip", summary="", due_to="a.d"),
            ],
            "ok",
        ),
        ([Result(id="a.b", status="skip", summary="")], "NOT RUN"),
    ],
)
def test_expectations(results, state):
    matrix = plan.Matrix(expect=[rules.Rule("", {"torch": (">=2.4",)}, cause="port-in-use")])
    report = Report(schema=1, environment=Environment("", "", None), results=tuple(results))
    expectations = Expectations(matrix, plan.Cell(OS, "3.12", "nightly"), "2.17.0.dev20261201+cpu")
    assert grid.state(expectations.judge(report)) == state


def test_a_cause_has_not_gone_if_its_check_may_not_have_run():
    matrix = plan.Matrix(expect=[rules.Rule("", {}, cause="libuv-not-built")], checks=Checks("none"))
    report = Report(
        schema=1,
        environment=Environment("", "", None),
        results=(Result(id="matrix.test", status="pass", summary=""),),
    )
    assert grid.state(Expectations(matrix, plan.Cell(OS, "3.12", "latest"), "2.9.0").judge(report)) == "ok"


@pytest.mark.torch
@pytest.mark.variant
def test_each_cell_gets_its_package_and_may_be_allowed_to_fail(nox, tmp_path):
    add_wheel(tmp_path / "index/pypi", "numpy", "1.26.4")
    test = "python -c \"import importlib.metadata as m; assert m.version('numpy') == '1.26.4'\""
    matrix = f'os: {OS}\npython: {PYTHON}\ntorch: 3.0\nchecks: none\npackages: {{numpy: ["1.26", "99"]}}\n'
    run = nox(matrix + f"allow-failure: [{{packages: {{numpy: 99}}}}]\ntest: |\n  {test}\n")
    assert (run.code, "only with numpy 99" in run.out, "1 allowed to fail, 1 with warnings" in run.out) == (
        0,
        True,
        True,
    ), run.out


@pytest.mark.torch
def test_matrix_run_needs_no_nox_and_lists_every_package(tmp_path):
    add_indexes(tmp_path / "index")
    (tmp_path / "matrix.yaml").write_text(
        f"os: {OS}\npython: {PYTHON}\ntorch: 3.0\nchecks: none\ninstall: mine"
    )
    with serving_folder(tmp_path / "index") as url:
        variables = {sources.VARIABLE: f"{url}/cpu", **only_from(f"{url}/pypi"), **QUICK_VENV}
        run = diagdist("matrix", "run", cwd=tmp_path, variables=variables)
    [bundle] = (tmp_path / "diagdist-reports").glob("*torch*")
    assert loading.read(bundle).environment.torch == "3.0.1+cpu", run
    assert {"mine==99.0", "torch==3.0.1+cpu"} < set((bundle / "repro/requirements.txt").read_text().split())
    assert diagdist("matrix", "run", "other", cwd=tmp_path).refused("no cell other")
