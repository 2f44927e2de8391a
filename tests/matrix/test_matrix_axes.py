"""Ranges, axes under `env` and `packages`, one cell's own settings, and `allow-failure`."""

import pytest
from harness import diagdist

from diagdist.errors import UsageError
from diagdist.matrix import plan
from diagdist.model.report import Environment, Report, Result
from diagdist.report import boundary, grid, terminal

START = 'os: ubuntu-24.04\npython: "3.11"\n'


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "matrix.yaml").write_text(START + text)
        return plan.load(tmp_path / "matrix.yaml")

    return load


def ids(matrix):
    return [cell.id.removeprefix("ubuntu-24.04-py3.11-torch") for cell in matrix.cells]


def test_a_range_stands_for_the_newest_release_of_each_series(load):
    assert ids(load('torch: [">=2.4,<=2.6", "2.6"]')) == ["2.4.1", "2.5.1", "2.6.0"]
    assert ids(load('torch: ">2.3,<2.5.1"')) == ["2.4.1", "2.5.0"]


def test_only_a_list_changes_the_id(load):
    matrix = load(
        'torch: "2.6"\nenv: {A: ["0", "x y"], B: "1"}\npackages: {NumPy: ["1.26", "2"], scipy: ">=1"}'
    )
    assert ids(matrix)[:2] == ["2.6.0-a-0-numpy-1.26", "2.6.0-a-0-numpy-2"]
    assert (len(set(ids(matrix))), matrix.cells[3].env) == (4, {"A": "x y", "B": "1"})
    assert matrix.cells[0].packages == {"numpy": "numpy==1.26.*", "scipy": "scipy>=1"}


def test_a_cell_has_settings_of_its_own_and_rules_know_the_axes(load):
    matrix = load(
        'torch: ["2.6", nightly]\nenv: {A: ["0", "1"]}\ntest: usual\nallow-failure: [{torch: nightly}]\n'
        'exclude: [{env: {A: "1"}}]\n'
        'include: [{os: ubuntu-24.04, python: "3.11", torch: "2.7", env: {A: "2"}, test: own, checks: none}]'
    )
    assert [(name, cell.may_fail) for name, cell in zip(ids(matrix), matrix.cells, strict=True)] == [
        ("2.6.0-a-0", False),
        ("-nightly-a-0", True),
        ("2.7.1-a-2", False),
    ]
    assert [matrix.for_cell(cell).test for cell in matrix.cells] == [["usual"], ["usual"], ["own"]]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('torch: ">=90"', "line 3: no torch release"),
        ('torch: "2.6"\npackages: {numpy: [new]}', "line 4: 'new' is not a version"),
        ('torch: "2.6"\npackages: {torch: "2"}', "line 4: torch has an axis of its own"),
        ('torch: "2.6"\nenv: {A: []}', "line 4: the list for A is empty"),
        ('torch: "2.6"\nallow-failure: [{tourch: nightly}]', "line 4: .* did you mean torch"),
        ('torch: "2.6"\nenv: {' + ", ".join(f"A{n}: [0, 1]" for n in range(60)) + "}", "combinations"),
    ],
)
def test_a_mistake_is_named(load, text, words):
    with pytest.raises(UsageError, match=words):
        load(text)


def ran(matrix, fails):
    def report(cell):
        result = Result(id="launch.static", status="fail" if fails(cell) else "pass", summary="it ran")
        return Report(
            schema=1, environment=Environment("Linux", "3.11", cell.torch), results=(result,), cell=cell.label
        )

    return grid.merge(map(report, matrix.cells))


def test_the_grid_says_which_axis_a_failure_follows(load):
    matrix = load('torch: ["2.5", "2.6"]\nenv: {A: ["0", "1"]}\npackages: {numpy: ["1.26", "2"]}')
    merged = ran(matrix, lambda cell: cell.torch == "2.6.0" and cell.id.endswith("numpy-2"))
    assert (
        boundary.describe(grid.groups(merged)[0], merged)
        == "passes on 2.5.1, fails from 2.6.0, only with numpy 2"
    )


def test_the_grid_claims_only_what_it_ran(load):
    merged = ran(load('torch: ["2.5", "2.8"]'), lambda cell: cell.torch == "2.8.0")
    shown = " ".join(" ".join(line.plain for line in terminal.render(merged)).split())
    assert "passes on 2.5.1, fails on 2.8.0; 3 releases between 2.5.1 and 2.8.0 not tested" in shown
    assert "diagdist bisect --good 2.5.1 --bad 2.8.0 --python 3.11 --check launch.static" in shown


def test_a_failure_that_is_allowed_is_shown_and_is_not_red(load):
    matrix = load('torch: ["2.5", "2.6"]\nallow-failure: [{torch: "2.6"}]')
    merged = ran(matrix, lambda cell: cell.torch == "2.6.0")
    assert (merged.exit_code(), [grid.state(cell) for cell in merged.cells]) == (0, ["ok", "allowed"])
    assert any("(allowed)" in line.plain for line in terminal.render(merged))
    assert ran(matrix, lambda cell: True).exit_code() == 1


def test_expect_accepts_a_cause_from_the_projects_own_file(tmp_path):
    (tmp_path / "ours.yaml").write_text(
        "- {id: shard-missing, title: T, explanation: E, signatures: [no shard], fixes: [{text: Wait.}]}"
    )
    matrix = START + 'torch: "2.6"\nexpect: {cause: shard-missing}\n'
    (tmp_path / "matrix.yaml").write_text(matrix)
    assert diagdist("matrix", "plan", cwd=tmp_path).refused("shard-missing")
    (tmp_path / "matrix.yaml").write_text(matrix + "causes: ours.yaml")
    assert diagdist("matrix", "plan", cwd=tmp_path).code == 0


def test_a_rule_picks_a_packages_versions_by_a_range(load):
    matrix = load('torch: "2.6"\npackages: {numpy: ["1.26", "2"]}\nexclude: {packages: {numpy: "<2"}}')
    assert ids(matrix) == ["2.6.0-numpy-2"]
